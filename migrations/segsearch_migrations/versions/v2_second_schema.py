"""The schema of release 0.2.0."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

Name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.create_index("ix_photos_collection_sha256", "photos", ["collection", "sha256"])
    op.create_table(
        "deleted_files",
        sa.Column("collection", Name, nullable=False),
        sa.Column("sha256", Name, nullable=False),
        sa.ForeignKeyConstraint(
            ["collection"], ["collections.id"], name="fk_deleted_files_collections", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("collection", "sha256", name="pk_deleted_files"),
    )
    op.add_column("models", sa.Column("weights_sha256", sa.Text()))
    op.create_table(
        "version_tokens",
        sa.Column("collection", Name, nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["collection"], ["collections.id"], name="fk_version_tokens_collections", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("collection", "version", name="pk_version_tokens"),
        sqlite_with_rowid=False,
    )
    statement = "INSERT INTO version_tokens SELECT id, version, :token FROM collections WHERE version > 0"
    op.execute(sa.text(statement).bindparams(token=secrets.token_hex(8)))
