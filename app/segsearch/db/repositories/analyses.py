"""Stored analyses, read by image for queries and by concept for the index."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image
from sqlalchemy import Connection, Executable, Table, bindparam, insert, literal, select, union_all

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, RegionRow, RegionVectors, group_regions_by_concept
from segsearch.core.types import Analysis, Region, Vector
from segsearch.core.vectors import l2_normalise, quantise_vector
from segsearch.db.database import Database
from segsearch.db.repositories.collections import Collection, check_weights, iter_version_ranges
from segsearch.db.repositories.custom_concepts import RowValues, build_taught_rows
from segsearch.db.tables import IS_TAUGHT, analyses, images, regions, removals, signatures


@dataclass(frozen=True)
class CollectionChanges:
    """The regions added to a collection and the keys removed from it between two versions."""

    added: dict[str, RegionVectors]
    removed: list[int]


def build_signature_rows(
    key_columns: Mapping[str, object], by_name: Mapping[str, Vector]
) -> list[dict[str, Any]]:
    return [
        {**key_columns, "name": name, "vector": quantise_vector(vector).tobytes()}
        for name, vector in by_name.items()
    ]


@dataclass(frozen=True, eq=False)
class AnalysisRows:
    """An analysis encoded for insertion. The rows lack the `collection` and `key` columns."""

    analysis: RowValues
    regions: list[RowValues]
    signatures: list[dict[str, Any]]
    weights_sha256: str | None
    taught_regions: list[RowValues] = field(default_factory=list)


def encode_analysis(analysis: Analysis) -> AnalysisRows:
    model, labels = {"model": analysis.model}, io.BytesIO()
    Image.fromarray(analysis.labels).save(labels, "PNG")
    return AnalysisRows(
        {**model, "vector": quantise_vector(analysis.vector).tobytes(), "labels": labels.getvalue()},
        [
            {
                **model,
                **dict(zip(("x0", "y0", "x1", "y1"), region.box, strict=True)),
                "label": label,
                "concept": region.concept,
                "taught": False,
                "confidence": region.confidence,
                "area": region.area,
                "vector": quantise_vector(region.vector).tobytes(),
            }
            for label, region in enumerate(analysis.regions, 1)
        ],
        build_signature_rows(model, analysis.signatures),
        analysis.weights_sha256,
    )


def classify_regions(connection: Connection, collection: Collection, batch: Sequence[AnalysisRows]) -> None:
    """Set the `taught_regions` of each analysis in `batch`, with the current custom concepts."""
    rows = [
        {**row, "collection": collection.id, "key": index}
        for index, encoded in enumerate(batch)
        for row in encoded.regions
    ]
    for encoded in batch:
        encoded.taught_regions.clear()
    for row in build_taught_rows(connection, rows):
        batch[row["key"]].taught_regions.append(row)


def insert_analyses(
    connection: Connection, collection: Collection, by_key: Mapping[int, AnalysisRows]
) -> None:
    rows_by_table: dict[Table, list[RowValues]] = {analyses: [], regions: [], signatures: []}
    for key, encoded in by_key.items():
        if encoded.weights_sha256:
            check_weights(connection, encoded.analysis["model"], encoded.weights_sha256)
        key_columns = {"collection": collection.id, "key": key}
        rows_by_table[analyses].append({**encoded.analysis, **key_columns})
        rows_by_table[regions] += ({**row, **key_columns} for row in encoded.regions + encoded.taught_regions)
        rows_by_table[signatures] += ({**row, **key_columns} for row in encoded.signatures)
    for table, rows in rows_by_table.items():
        if rows:
            connection.execute(insert(table), rows)


VECTOR_TABLES = (
    (regions, regions.c["concept", "key", "label", "confidence", "taught", "vector"]),
    (
        analyses,
        (
            literal(WHOLE_IMAGE_KEY),
            analyses.c.key,
            literal(0),
            literal(1.0),
            literal(False),
            analyses.c.vector,
        ),
    ),
)
"""The tables that store vectors, each with its columns in `RegionRow` order."""
_SELECT_ADDED_PER_TABLE = [
    select(*columns).where(
        table.c.collection == bindparam("collection"),
        table.c.model == bindparam("model"),
        table.c.key > bindparam("after"),
        table.c.key <= bindparam("until"),
    )
    for table, columns in VECTOR_TABLES
]
SELECT_ADDED = union_all(*_SELECT_ADDED_PER_TABLE)
_SELECT_TAUGHT = _SELECT_ADDED_PER_TABLE[0].where(IS_TAUGHT, regions.c.concept == bindparam("concept"))
_SELECT_BY_KEYS = union_all(
    *(
        select(*columns).where(
            table.c.collection == bindparam("collection"),
            table.c.model == bindparam("model"),
            table.c.key.in_(bindparam("keys", expanding=True)),
        )
        for table, columns in VECTOR_TABLES
    )
)
_SELECT_REMOVED = select(removals.c.key).where(
    removals.c.collection == bindparam("collection"),
    removals.c.version > bindparam("after"),
    removals.c.version <= bindparam("until"),
)
_VERSION_BATCH_SIZE = 10_000


class AnalysisRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, collection: Collection, key: int) -> Analysis | None:
        with self._database.connect() as connection:
            rows = connection.execute(
                select(
                    *images.c["width", "height"], analyses.c.labels, analyses.c.vector.label("whole"), regions
                )
                .select_from(images.join(analyses).outerjoin(regions))
                .where(images.c.collection == collection.id, images.c.key == key)
                .where(analyses.c.model == collection.model.id)
                .order_by(regions.c.label)
            ).all()
        if not rows:
            return None
        image_regions = tuple(
            Region(r.concept, r.confidence, r.area, (r.x0, r.y0, r.x1, r.y1), _dequantise_vector(r.vector))
            for r in rows
            if r.concept is not None and not r.taught
        )
        first_row = rows[0]
        labels = np.asarray(Image.open(io.BytesIO(first_row.labels)))
        return Analysis(
            collection.model.id,
            first_row.width,
            first_row.height,
            image_regions,
            labels,
            _dequantise_vector(first_row.whole),
        )

    def get_changes(self, collection: Collection, after_version: int) -> CollectionChanges:
        """Return the changes after `after_version`, up to `collection.version`."""
        with self._database.connect() as connection:
            added = group_regions_by_concept(_iter_rows(connection, SELECT_ADDED, collection, after_version))
            return CollectionChanges(added, select_removed_keys(connection, collection, after_version))

    def get_taught_regions(
        self, collection: Collection, after_version: int, concept: str
    ) -> dict[str, RegionVectors]:
        """Return the regions of the taught `concept`, in the format of `CollectionChanges.added`."""
        with self._database.connect() as connection:
            return group_regions_by_concept(
                _iter_rows(connection, _SELECT_TAUGHT.params(concept=concept), collection, after_version)
            )

    def get_regions_by_keys(self, collection: Collection, keys: Sequence[int]) -> dict[str, RegionVectors]:
        parameters = {"collection": collection.id, "model": collection.model.id, "keys": keys}
        with self._database.connect() as connection:
            return group_regions_by_concept(connection.execute(_SELECT_BY_KEYS, parameters))


def _iter_rows(
    connection: Connection, statement: Executable, collection: Collection, after_version: int
) -> Iterator[RegionRow]:
    parameters = {"collection": collection.id, "model": collection.model.id}
    # Each custom concept can add a row for every region.
    batch_size = max(_VERSION_BATCH_SIZE // (1 + len(collection.taught)), 1)
    for start, end in iter_version_ranges(after_version, collection.version, batch_size):
        yield from connection.execute(statement, parameters | {"after": start, "until": end}).all()


def select_removed_keys(connection: Connection, collection: Collection, after_version: int) -> list[int]:
    parameters = {"collection": collection.id, "after": after_version, "until": collection.version}
    return list(connection.scalars(_SELECT_REMOVED, parameters))


def _dequantise_vector(data: bytes) -> Vector:
    return l2_normalise(np.frombuffer(data, np.int8))
