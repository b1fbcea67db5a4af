"""Per-collection counts of how often each concept was offered and confirmed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import select

from segsearch.db.database import Database, build_upsert
from segsearch.db.repositories.collections import Collection, lock_collection
from segsearch.db.tables import concept_statistics


class ConceptCounts(NamedTuple):
    offered: int = 0
    confirmed: int = 0


class ConceptStatisticsRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_counts(self, collection: Collection) -> dict[str, ConceptCounts]:
        statement = select(*concept_statistics.c["concept", "offered", "confirmed"])
        with self._database.connect() as connection:
            rows = connection.execute(statement.where(concept_statistics.c.collection == collection.id))
            return {concept: ConceptCounts(*counts) for concept, *counts in rows}

    def increment_counts(self, collection: Collection, increments: Mapping[str, ConceptCounts]) -> None:
        rows = [
            {"collection": collection.id, "concept": concept, "offered": offered, "confirmed": confirmed}
            for concept, (offered, confirmed) in increments.items()
        ]
        with self._database.begin_write(collection.id) as connection:
            lock_collection(connection, collection)
            if rows:
                connection.execute(build_upsert(connection, concept_statistics, _add_counts), rows)


def _add_counts(new_row: Any) -> dict[str, Any]:
    return {name: concept_statistics.c[name] + new_row[name] for name in ("offered", "confirmed")}
