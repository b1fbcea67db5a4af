"""Registration of models, and migration of a collection between them without mixing their vectors."""

from collections.abc import Mapping

from sqlalchemy import Connection, delete, exists, func, or_, select, update

from segsearch.core.types import Analysis, ModelInfo, WorkingCopy
from segsearch.db.database import Database, build_upsert, set_statement_timeout
from segsearch.db.repositories.analyses import classify_regions, encode_analysis, insert_analyses
from segsearch.db.repositories.collections import (
    IS_DELETED,
    Collection,
    iter_version_ranges,
    lock_collection,
    select_keys_missing_from,
    update_collection,
)
from segsearch.db.repositories.custom_concepts import select_current_revisions, select_model_revisions
from segsearch.db.tables import (
    analyses,
    collections,
    custom_concepts,
    feature_choices,
    images,
    models,
    trees,
    working_copies,
)


def upsert_model(connection: Connection, model: ModelInfo) -> None:
    """Insert `model`, or update its name if its directory has moved."""
    statement = build_upsert(connection, models, lambda new: {"name": new.name})
    row = {"id": model.id, "name": model.name, "concepts": model.concepts, "scenery": model.scenery}
    connection.execute(statement, row | {"dimensions": model.dimensions})


class ModelRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def set_model_if_empty(self, model: ModelInfo) -> bool:
        """Activate `model` if no images or custom concepts are stored. Return whether it is active."""
        with self._database.begin_write() as connection:
            statement = select(collections.c.model).where(~IS_DELETED).with_for_update()
            active_model_ids = connection.scalars(statement).all()
            has_rows = [exists().where(t.c.collection == collections.c.id) for t in (images, custom_concepts)]
            has_data = select(collections.c.id).where(~IS_DELETED, or_(*has_rows)).limit(1)
            if model.id not in active_model_ids and connection.scalar(has_data):
                return False
            upsert_model(connection, model)
            if model.id not in active_model_ids:
                connection.execute(update(collections).values(model=model.id))
        return True

    @set_statement_timeout()
    def count_pending_images(self, collection: Collection, model: ModelInfo) -> int:
        pending = select_keys_missing_from(analyses, collection, model).subquery()
        with self._database.connect() as connection:
            return connection.execute(select(func.count()).select_from(pending)).scalar_one()

    @set_statement_timeout()
    def get_pending_images(
        self, collection: Collection, model: ModelInfo, after_key: int, limit: int
    ) -> dict[int, WorkingCopy]:
        """Return up to `limit` working copies after `after_key` that `model` has not analysed, by key."""
        with self._database.connect() as connection:
            rows = connection.execute(
                select_keys_missing_from(analyses, collection, model)
                .add_columns(working_copies.c.jpeg, images.c.width, images.c.height)
                .join(working_copies)
                .where(images.c.key > after_key)
                .order_by(images.c.key)
                .limit(limit)
            )
            return {key: WorkingCopy(*columns) for key, *columns in rows}

    def add_analyses(self, collection: Collection, model: ModelInfo, by_key: Mapping[int, Analysis]) -> None:
        """Store the analyses of `model` alongside the active model's, skipping deleted images."""
        rows_by_key = {key: encode_analysis(analysis) for key, analysis in by_key.items()}
        with self._database.begin_write(collection.id) as connection:
            lock_collection(connection, collection)
            upsert_model(connection, model)
            pending = select_keys_missing_from(analyses, collection, model)
            keys = connection.scalars(pending.where(images.c.key.in_(by_key))).all()
            classify_regions(connection, collection, [rows_by_key[key] for key in keys])
            insert_analyses(connection, collection, {key: rows_by_key[key] for key in keys})

    @set_statement_timeout()
    def switch_model(self, collection: Collection, model: ModelInfo) -> bool:
        """Activate `model`, or return False if an image or custom concept is still pending for it."""
        with self._database.begin_write(collection.id) as connection:
            lock_collection(connection, collection)
            if connection.scalar(select_keys_missing_from(analyses, collection, model).limit(1)) is not None:
                return False
            revisions = select_model_revisions(connection, collection, model)
            if revisions != select_current_revisions(connection, collection):
                return False
            upsert_model(connection, model)
            update_collection(connection, collection, model=model.id)
            # OpenCV signatures depend on the previous model's label maps.
            condition = feature_choices.c.collection == collection.id
            connection.execute(update(feature_choices).where(condition).values(filled=0, serves=False))
        return True

    @set_statement_timeout()
    def delete_other_model_data(self, collection: Collection) -> None:
        """Delete the data of inactive models, in short transactions that do not block adds for long."""
        # Run at least one batch at version 0, to delete the tree of a collection that never had an image.
        for start, end in iter_version_ranges(0, collection.version + 1, 2000):
            with self._database.begin_write(collection.id) as connection:
                lock_collection(connection, collection)
                in_range = analyses.c.key.between(start + 1, end)
                for table, *extra_conditions in (analyses, in_range), (trees,), (custom_concepts,):
                    conditions = table.c.collection == collection.id, table.c.model != collection.model.id
                    connection.execute(delete(table).where(*conditions, *extra_conditions))

    def delete_unused_models(self) -> None:
        """Delete the models that no collection uses, so that a later reindex to one may have new weights."""
        with self._database.begin_write() as connection:
            connection.execute(delete(models).where(models.c.id.not_in(select(collections.c.model))))
