"""Postgres queries for an index that stores no vectors: keys by concept, and vectors by key."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    Executable,
    Table,
    Text,
    any_,
    bindparam,
    cast,
    func,
    select,
    true,
)

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, RegionRow, RegionVectors, group_regions_by_concept
from segsearch.core.types import OBJECT
from segsearch.core.vectors import Combination, Keys
from segsearch.db.database import Database
from segsearch.db.repositories.analyses import SELECT_ADDED, VECTOR_TABLES, select_removed_keys
from segsearch.db.repositories.collections import Collection, iter_version_ranges
from segsearch.db.tables import regions

_VERSION_BATCH_SIZE = 100_000

_added_rows = SELECT_ADDED.subquery()
_SELECT_KEYS_BY_CONCEPT = select(
    _added_rows.c.concept, func.aggregate_strings(cast(_added_rows.c.key, Text), " ")
).group_by(_added_rows.c.concept)
# The driver transfers one string several times faster than a list.
_REQUESTED_KEYS = (
    func.unnest(cast(bindparam("keys", type_=Text), ARRAY(BigInteger))).table_valued("key").render_derived()
)


def _select_by_keys(
    table: Table, columns: Iterable[ColumnElement[Any]], *conditions: ColumnElement[bool]
) -> Executable:
    """Build a lateral join on the requested keys.

    OFFSET 0 forces one index lookup per key. Otherwise Postgres scans a collection that its statistics
    show as new.
    """
    scope_conditions = (table.c[name] == bindparam(name) for name in ("collection", "model"))
    rows = (
        select(*columns)
        .where(*scope_conditions, table.c.key == _REQUESTED_KEYS.c.key, *conditions)
        .offset(0)
        .lateral()
    )
    return select(rows).select_from(_REQUESTED_KEYS.join(rows, true()))


_SELECT_REGIONS, _SELECT_WHOLE_IMAGES = (_select_by_keys(table, columns) for table, columns in VECTOR_TABLES)
_SELECT_NAMED_REGIONS = _select_by_keys(
    *VECTOR_TABLES[0], regions.c.concept == any_(bindparam("concepts", type_=ARRAY(Text)))
)


class RegionRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def iter_keys_by_concept(self, collection: Collection, after_version: int) -> Iterator[tuple[str, Keys]]:
        """Yield (concept, keys) for the images added after `after_version`, in ascending batches."""
        for start, end in iter_version_ranges(after_version, collection.version, _VERSION_BATCH_SIZE):
            with self._database.connect() as connection:
                rows = connection.execute(
                    _SELECT_KEYS_BY_CONCEPT, _build_parameters(collection) | {"after": start, "until": end}
                ).all()
            keys_by_concept = {concept: np.fromstring(keys, np.int64, sep=" ") for concept, keys in rows}
            if key_arrays := [
                keys for concept, keys in keys_by_concept.items() if concept != WHOLE_IMAGE_KEY
            ]:
                keys_by_concept[OBJECT] = np.concatenate(key_arrays)
            for concept, keys in keys_by_concept.items():
                yield concept, np.unique(keys)

    def list_removed_keys(self, collection: Collection, after_version: int) -> list[int]:
        with self._database.connect() as connection:
            return select_removed_keys(connection, collection, after_version)

    def get_regions_by_keys(
        self, collection: Collection, concepts: Combination, keys: Keys
    ) -> dict[str, RegionVectors]:
        """Return the regions of exactly `keys`. A just-deleted image gets a zero vector, and ranks last."""
        key_list = keys.tolist()
        parameters = {"keys": f"{{{','.join(map(str, key_list))}}}", "concepts": list(concepts)}
        statement = (
            _SELECT_WHOLE_IMAGES
            if WHOLE_IMAGE_KEY in concepts
            else _SELECT_REGIONS
            if OBJECT in concepts
            else _SELECT_NAMED_REGIONS
        )
        with self._database.connect() as connection:
            rows: list[RegionRow] = list(
                connection.execute(statement, _build_parameters(collection) | parameters)
            )
        by_concept, zero_vector = group_regions_by_concept(rows), bytes(collection.model.dimensions)
        placeholder_rows = [
            (concept, key, 0, 0.0, concept != OBJECT, zero_vector)
            for concept in concepts
            if concept not in by_concept or len(by_concept[concept].keys) < len(key_list)
            for key in set(key_list) - set(by_concept[concept].keys.tolist() if concept in by_concept else ())
        ]
        return group_regions_by_concept(rows + placeholder_rows) if placeholder_rows else by_concept


def _build_parameters(collection: Collection) -> dict[str, object]:
    return {"collection": collection.id, "model": collection.model.id}
