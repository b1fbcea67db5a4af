"""Creation, lookup and deletion of collections."""

import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlalchemy import Row, bindparam, delete, exc, insert, select, tuple_, update

from segsearch.core.types import ModelInfo
from segsearch.db.database import Database
from segsearch.db.repositories.collections import (
    DEFAULT_COLLECTION,
    DELETED_NAME_PREFIX,
    IS_DELETED,
    Collection,
    update_collection,
)
from segsearch.db.repositories.models import upsert_model
from segsearch.db.tables import api_keys, collections, images, models, schema, trees, version_tokens
from segsearch.errors import Conflict, InvalidRequest, NotFound, Unavailable
from segsearch.schemas.collections import NAME_PATTERN

PURGE_BATCH_SIZE = 100
"""Images per transaction, about 7 MB. Other tables have small rows, and use 50 times as many."""
PURGE_PAUSE_SECONDS = 0.02
"""Lets other writers take SQLite's lock between batches."""
PURGE_TIMEOUT_SECONDS = 5.0
"""How long `delete` purges before it leaves the rest to a background task."""
_CHILD_TABLES = [t for t in schema.sorted_tables if any(k.references(collections) for k in t.foreign_keys)]

_SELECT_ALL = (
    select(
        *collections.c["id", "name", "version", "taught"],
        trees.c.id.label("tree"),
        version_tokens.c.token,
        *models.c["id", "name", "concepts", "scenery", "dimensions", "weights_sha256"],
    )
    .select_from(collections.join(models))
    .outerjoin(trees, (trees.c.collection == collections.c.id) & (trees.c.model == models.c.id))
    .outerjoin(
        version_tokens,
        (version_tokens.c.collection == collections.c.id)
        & (version_tokens.c.version == collections.c.version),
    )
    .where(~IS_DELETED)
)
_SELECT_BY_NAME = _SELECT_ALL.where(collections.c.name == bindparam("name"))


def _to_collection(row: Row[*tuple[Any, ...]]) -> Collection:
    collection_id, name, version, taught, tree, token, *model_columns = row
    model_id, model_name, concepts, scenery, dimensions, weights_sha256 = model_columns
    model = ModelInfo(model_name, model_id, tuple(concepts), tuple(scenery), dimensions, weights_sha256)
    return Collection(collection_id, name, model, version, tree, taught, token or "")


class CollectionRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.has_unfinished_delete = False

    def list_all(self) -> list[Collection]:
        with self._database.connect() as connection:
            return list(map(_to_collection, connection.execute(_SELECT_ALL.order_by(collections.c.name))))

    def get(self, name: str) -> Collection:
        if re.fullmatch(NAME_PATTERN, name):
            with self._database.connect() as connection:
                if row := connection.execute(_SELECT_BY_NAME, {"name": name}).first():
                    return _to_collection(row)
        raise NotFound(f"There is no collection {name!r}. Create it first.")

    def create(self, name: str, model: ModelInfo | None = None) -> Collection:
        """Create an empty collection. `model` defaults to the default collection's model."""
        if not re.fullmatch(NAME_PATTERN, name):
            raise InvalidRequest(
                f"Collection name {name!r} must be 1 to 64 letters, digits, dots, dashes or underscores."
            )
        model = model or self.get(DEFAULT_COLLECTION).model
        collection = Collection(secrets.token_hex(8), name, model, 0, None)
        try:
            with self._database.begin_write() as connection:
                upsert_model(connection, model)
                row = {"id": collection.id, "name": name, "model": model.id}
                connection.execute(insert(collections).values(**row, version=0, shape={}, taught={}))
        except exc.IntegrityError:
            raise Conflict(f"Collection {name!r} already exists.") from None
        return collection

    def delete(self, name: str) -> None:
        """Delete a collection and revoke the API keys restricted to it, atomically. Then purge its rows."""
        if name == DEFAULT_COLLECTION:
            raise InvalidRequest("The default collection cannot be deleted. Delete its images instead.")
        collection = self.get(name)
        with self._database.begin_write(collection.id) as connection:
            update_collection(connection, collection, name=DELETED_NAME_PREFIX + collection.id)
            connection.execute(update(api_keys).where(api_keys.c.collection == name).values(revoked=True))
        deadline = time.monotonic() + PURGE_TIMEOUT_SECONDS
        self.has_unfinished_delete = True
        with suppress(Unavailable):  # The delete is committed, and the purge resumes later.
            self.purge_deleted(should_stop=lambda: time.monotonic() > deadline)

    def purge_deleted(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Delete the rows of deleted collections in batches, while no reader makes SQLite's WAL grow."""
        with self._database.connect() as connection:
            collection_ids = connection.scalars(select(collections.c.id).where(IS_DELETED)).all()
        for collection_id in collection_ids:
            while self._purge_batch(collection_id):
                if not self._database.limit_wal_size() or should_stop():
                    return
                time.sleep(PURGE_PAUSE_SECONDS)
            self._database.schedule_erasure()
        self.has_unfinished_delete = False

    def _purge_batch(self, collection_id: str) -> bool:
        """Delete a batch of the collection's rows, or the collection's own row. Return whether any remain."""
        is_collection = collections.c.id == collection_id
        with self._database.begin_write(collection_id) as connection:
            connection.execute(select(collections.c.id).where(is_collection).with_for_update())
            # Deleting the trees first releases their index files.
            for table in trees, *_CHILD_TABLES:
                batch_size = PURGE_BATCH_SIZE * (1 if table is images else 50)
                batch = select(*table.primary_key).where(table.c.collection == collection_id)
                # The newest rows are last in SQLite's file, so it shrinks without moving pages.
                batch = batch.order_by(*(column.desc() for column in table.primary_key)).limit(batch_size)
                in_batch = tuple_(*table.primary_key).in_(batch.correlate(None))
                if connection.execute(delete(table).where(in_batch)).rowcount == batch_size:
                    return True
            connection.execute(delete(collections).where(is_collection))
        return False
