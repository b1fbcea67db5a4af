"""A collection's state, and the locking and query helpers that the repositories share."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, exists, insert, select, update

from segsearch.core.types import OBJECT, ModelInfo
from segsearch.db.tables import collections, images, models, version_tokens
from segsearch.errors import ModelMismatch, NotFound

DEFAULT_COLLECTION = "default"

DELETED_NAME_PREFIX = "~"
"""A deleted collection is renamed to this and its id, an invalid name, until its rows are purged."""
IS_DELETED = collections.c.name.startswith(DELETED_NAME_PREFIX)


@dataclass(frozen=True)
class Collection:
    """An immutable snapshot of a collection's state."""

    id: str
    """Never reused, even for a new collection with the same name."""
    name: str
    model: ModelInfo
    version: int
    tree: str | None
    """Id of the latest tree."""
    taught: dict[str, int] = field(default_factory=dict)
    """Revision of each taught concept: the collection version at which it last changed."""
    version_token: str = ""
    """Distinguishes `version` from the same number in a history that the database has lost."""

    @property
    def concepts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.model.concepts, *self.taught, OBJECT)))


def iter_version_ranges(after_version: int, until_version: int, batch_size: int) -> Iterator[tuple[int, int]]:
    """Split (`after_version`, `until_version`] into ranges of `batch_size`, to bound rows in memory."""
    for start in range(after_version, until_version, batch_size):
        yield start, min(start + batch_size, until_version)


def match_model(table: Table, collection: Collection, model: ModelInfo | None = None) -> ColumnElement[bool]:
    """Return a condition for the collection's rows of `model`, which defaults to its active model."""
    return (table.c.collection == collection.id) & (table.c.model == (model or collection.model).id)


def select_keys_missing_from(
    table: Table, collection: Collection, model: ModelInfo, *conditions: ColumnElement[bool]
) -> Select[*tuple[Any, ...]]:
    """Select the keys of the images that have no row of `model` in `table`: the input of a backfill."""
    has_row = exists().where(match_model(table, collection, model), table.c.key == images.c.key, *conditions)
    return select(images.c.key).where(images.c.collection == collection.id, ~has_row)


def lock_collection(connection: Connection, collection: Collection) -> int:
    """Lock the collection's row until the transaction ends, and return its current version."""
    statement = select(*collections.c["version", "model"]).where(collections.c.id == collection.id)
    row = connection.execute(statement.where(~IS_DELETED).with_for_update()).first()
    if row is None:
        raise NotFound(f"Collection {collection.name!r} was deleted during the request.")
    if row.model != collection.model.id:
        raise ModelMismatch(f"The model of collection {collection.name!r} changed during the request. Retry.")
    return int(row.version)


def update_collection(connection: Connection, collection: Collection, **values: object) -> None:
    connection.execute(update(collections).where(collections.c.id == collection.id).values(values))
    if "version" in values:
        row = {"collection": collection.id, "version": values["version"], "token": secrets.token_hex(8)}
        connection.execute(insert(version_tokens), row)


def check_weights(connection: Connection, model_id: str, sha256: str) -> None:
    """Record the hash of a model's unpinned weights at first use. Raise `ModelMismatch` for another hash."""
    is_model = models.c.id == model_id
    is_unset = models.c.weights_sha256.is_(None)
    connection.execute(update(models).where(is_model, is_unset).values(weights_sha256=sha256))
    name, stored_hash = connection.execute(select(*models.c["name", "weights_sha256"]).where(is_model)).one()
    if stored_hash != sha256:
        raise ModelMismatch(
            f"The weights of {name} have SHA-256 {sha256}, but the stored vectors were computed with "
            f"{stored_hash}. Use those weights."
        )
