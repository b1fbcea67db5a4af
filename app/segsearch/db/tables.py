"""The database schema. A change requires a migration; a test checks that the two match."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    column,
)

SCHEMA_REVISION = "2"
"""Revision of the latest migration."""

schema = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(referred_table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)

# The C collation makes Postgres sort by bytes, like SQLite, instead of by the server's locale.
Name = Text().with_variant(Text(collation="C"), "postgresql")


def _make_collection_column() -> Column[str]:
    return Column("collection", ForeignKey("collections.id", ondelete="CASCADE"), primary_key=True)


def _make_image_key_columns() -> tuple[Column[str], Column[int], ForeignKeyConstraint]:
    return (
        Column("collection", Name, primary_key=True),
        Column("key", BigInteger, primary_key=True),
        ForeignKeyConstraint(["collection", "key"], ["photos.collection", "photos.key"], ondelete="CASCADE"),
    )


def _make_analysis_key_columns() -> tuple[Column[str], Column[int], Column[str], ForeignKeyConstraint]:
    return (
        Column("collection", Name, primary_key=True),
        Column("key", BigInteger, primary_key=True),
        Column("model", Name, primary_key=True),
        ForeignKeyConstraint(
            ["collection", "key", "model"],
            ["analyses.collection", "analyses.key", "analyses.model"],
            ondelete="CASCADE",
        ),
    )


models = Table(
    "models",
    schema,
    Column("id", Name, primary_key=True),
    Column("name", Text, nullable=False),
    Column("concepts", JSON, nullable=False),
    Column("scenery", JSON, nullable=False),
    Column("dimensions", Integer, nullable=False),
    Column("weights_sha256", Text),
)

# `version` counts a collection's changes. A writer locks the row until it commits, so versions become visible
# in order and a read of all versions after n misses nothing. `taught` maps each taught concept to the version
# at which it last changed.
collections = Table(
    "collections",
    schema,
    Column("id", Name, primary_key=True),
    Column("name", Name, nullable=False, unique=True),
    Column("model", ForeignKey("models.id"), nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("shape", JSON, nullable=False),
    Column("taught", JSON, nullable=False),
)

# `key` is the version that added the image. Replacing the content of an id assigns a new key.
images = Table(
    "photos",
    schema,
    _make_collection_column(),
    Column("key", BigInteger, primary_key=True),
    Column("image_id", Name, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("width", Integer, nullable=False),
    Column("height", Integer, nullable=False),
    Column("metadata", JSON, nullable=False),
    Column("source", Text),
    Column("stamp", Text),
    UniqueConstraint("collection", "image_id"),
    Index(None, "collection", "sha256"),
)

# SHA-256 of each file whose image a user deleted. `serve DIRECTORY` does not add these files again.
deleted_files = Table(
    "deleted_files", schema, _make_collection_column(), Column("sha256", Name, primary_key=True)
)

# Tombstones of a few bytes each. They are never deleted, so an index of any age can be updated.
removals = Table(
    "removals",
    schema,
    _make_collection_column(),
    Column("version", BigInteger, primary_key=True),
    Column("key", BigInteger, nullable=False),
)

# A random token for each transaction that raised `collections.version`. See `repositories.history`.
version_tokens = Table(
    "version_tokens",
    schema,
    _make_collection_column(),
    Column("version", BigInteger, primary_key=True),
    Column("token", Text, nullable=False),
    sqlite_with_rowid=False,
)

working_copies = Table(
    "working_copies", schema, *_make_image_key_columns(), Column("jpeg", LargeBinary, nullable=False)
)

# Each metadata value of an image, encoded for indexed filtering.
attributes = Table(
    "attributes",
    schema,
    *_make_image_key_columns(),
    Column("name", LargeBinary, primary_key=True),
    Column("value", LargeBinary, primary_key=True),
    Index(None, "collection", "name", "value", "key"),
)

# An image has one analysis, or two during `reindex`. Vectors are int8; `labels` is a PNG.
analyses = Table(
    "analyses",
    schema,
    *_make_image_key_columns(),
    Column("model", Name, primary_key=True),
    Column("vector", LargeBinary, nullable=False),
    Column("labels", LargeBinary, nullable=False),
)

IS_TAUGHT = column("taught").is_(True)
"""SQLite uses a partial index only for queries that repeat its condition exactly."""

# A region that matches a taught concept has an additional row with that concept.
regions = Table(
    "regions",
    schema,
    *_make_analysis_key_columns(),
    Column("label", Integer, primary_key=True),
    Column("concept", Name, primary_key=True),
    Column("taught", Boolean, nullable=False),
    Column("confidence", Double, nullable=False),
    Column("area", Double, nullable=False),
    *(Column(edge, Integer, nullable=False) for edge in ("x0", "y0", "x1", "y1")),
    Column("vector", LargeBinary, nullable=False),
    Index(None, "collection", "concept", "key", sqlite_where=IS_TAUGHT, postgresql_where=IS_TAUGHT),
)

# A taught concept's examples and classifier (`recogniser`). `revision` is as in `collections.taught`.
custom_concepts = Table(
    "lessons",
    schema,
    _make_collection_column(),
    Column("model", Name, primary_key=True),
    Column("concept", Name, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("examples", LargeBinary, nullable=False),
    Column("recogniser", LargeBinary, nullable=False),
)

# How often each concept was offered to users, and how often they confirmed it.
concept_statistics = Table(
    "habits",
    schema,
    _make_collection_column(),
    Column("concept", Name, primary_key=True),
    Column("offered", BigInteger, nullable=False),
    Column("confirmed", BigInteger, nullable=False),
)

# `name` is a method, followed by a `feature_choices` token unless the model computed the signature.
signatures = Table(
    "signatures",
    schema,
    *_make_analysis_key_columns(),
    Column("name", Name, primary_key=True),
    Column("vector", LargeBinary, nullable=False),
    sqlite_with_rowid=False,
)

# A collection without a row uses the default features.
feature_choices = Table(
    "feature_choices",
    schema,
    _make_collection_column(),
    *(Column(name, Text, nullable=False) for name in ("detector", "descriptor", "token")),
    Column("filled", BigInteger, nullable=False),
    Column("serves", Boolean, nullable=False),
)

trees = Table(
    "trees",
    schema,
    _make_collection_column(),
    Column("model", Name, primary_key=True),
    Column("id", Text, nullable=False),
    Column("tree", LargeBinary, nullable=False),
)

# A tree's sub-nodes in Redis Cluster. A row outlives its collection until its Redis keys are deleted.
cluster_layouts = Table(
    "placements",
    schema,
    Column("id", Name, primary_key=True),
    Column("collection", Name, nullable=False),
    Column("model", Name, nullable=False),
    Column("serves", Boolean, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("stamps", LargeBinary, nullable=False),
    Column("layout", LargeBinary, nullable=False),
)

# Revoked keys are kept, so that revoking the last key does not disable authentication.
api_keys = Table(
    "api_keys",
    schema,
    Column("id", Name, primary_key=True),
    Column("sha256", Name, nullable=False, unique=True),
    Column("scope", Text, nullable=False),
    Column("collection", Name),
    Column("rate_limit", Integer, nullable=False),
    Column("revoked", Boolean, nullable=False),
)
