"""Custom (taught) concepts, and the `regions` rows that label their matches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, bindparam, delete, insert, select, true

from segsearch.core import serialisation
from segsearch.core.linear_classifier import LinearClassifier
from segsearch.core.types import Box, ModelInfo
from segsearch.db.database import Database
from segsearch.db.repositories.collections import (
    Collection,
    iter_version_ranges,
    lock_collection,
    match_model,
    update_collection,
)
from segsearch.db.tables import IS_TAUGHT, collections, concept_statistics, custom_concepts, regions
from segsearch.errors import Conflict, NotFound

_VERSION_BATCH_SIZE = 5000

RowValues = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Example:
    key: int
    box: Box
    fits: bool
    """False for a negative example."""
    codes: NDArray[np.int8]
    """Quantised vectors of the example's regions, copied so that deleting the image has no effect."""


@dataclass(frozen=True, eq=False)
class CustomConcept:
    concept: str
    examples: Sequence[Example]
    classifier: LinearClassifier


_SELECT_CLASSIFIERS = select(*custom_concepts.c["concept", "recogniser"]).where(
    custom_concepts.c.collection == bindparam("collection"), custom_concepts.c.model == bindparam("model")
)


def _select_classifiers(
    connection: Connection, collection_id: str, model_id: str
) -> dict[str, LinearClassifier]:
    rows = connection.execute(_SELECT_CLASSIFIERS, {"collection": collection_id, "model": model_id})
    return {concept: serialisation.decode(data, LinearClassifier) for concept, data in rows}


def build_taught_rows(connection: Connection, rows: Sequence[RowValues]) -> list[RowValues]:
    """Return the additional `regions` rows for taught concepts that match the new `rows`."""
    if not rows:
        return []
    classifiers = _select_classifiers(connection, rows[0]["collection"], rows[0]["model"])
    return [row for concept in classifiers for row in _relabel_matches(rows, concept, classifiers[concept])]


def _relabel_matches(
    rows: Sequence[RowValues], concept: str, classifier: LinearClassifier
) -> list[RowValues]:
    matches = classifier.find_matches(_stack_vectors([row["vector"] for row in rows], classifier))
    return [{**rows[i], "concept": concept, "taught": True, "confidence": score} for i, score in matches]


def _stack_vectors(vectors: Sequence[bytes], classifier: LinearClassifier) -> NDArray[np.int8]:
    return np.frombuffer(b"".join(vectors), np.int8).reshape(len(vectors), classifier.dimensions)


def select_current_revisions(connection: Connection, collection: Collection) -> dict[str, int]:
    return dict(connection.scalar(select(collections.c.taught).where(collections.c.id == collection.id)))


def select_model_revisions(
    connection: Connection, collection: Collection, model: ModelInfo
) -> dict[str, int]:
    """Return the revision of each custom concept that has been trained for `model`."""
    statement = select(*custom_concepts.c["concept", "revision"])
    return dict(connection.execute(statement.where(match_model(custom_concepts, collection, model))).all())


class CustomConceptRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_classifiers(self, collection: Collection) -> dict[str, LinearClassifier]:
        if not collection.taught:
            return {}
        with self._database.connect() as connection:
            return _select_classifiers(connection, collection.id, collection.model.id)

    def list_examples(self, collection: Collection, concept: str) -> list[Example]:
        condition = match_model(custom_concepts, collection) & (custom_concepts.c.concept == concept)
        with self._database.connect() as connection:
            data = connection.scalar(select(custom_concepts.c.examples).where(condition))
        return serialisation.decode(data, list[Example]) if data else []

    def list_top_regions(self, collection: Collection, concept: str, limit: int) -> list[tuple[int, Box]]:
        """Return the keys and boxes of the `limit` most confident regions of `concept`."""
        statement = select(*regions.c["key", "x0", "y0", "x1", "y1"]).where(
            match_model(regions, collection), IS_TAUGHT, regions.c.concept == concept
        )
        with self._database.connect() as connection:
            rows = connection.execute(statement.order_by(regions.c.confidence.desc()).limit(limit))
            return [(key, (x0, y0, x1, y1)) for key, x0, y0, x1, y1 in rows]

    def list_outdated_concepts(self, collection: Collection, model: ModelInfo) -> list[str]:
        """Return the taught concepts whose current revision has not been trained for `model`."""
        with self._database.connect() as connection:
            revisions = select_model_revisions(connection, collection, model)
        return [name for name, revision in collection.taught.items() if revisions.get(name) != revision]

    def put(self, collection: Collection, model: ModelInfo, custom_concept: CustomConcept) -> None:
        """Store `custom_concept` and label its matching regions. For the active model, add a revision.

        The scan of the stored regions holds no lock, so it does not block adds.
        """
        concept, classifier = custom_concept.concept, custom_concept.classifier
        with self._database.connect() as connection:
            matches = _find_matching_regions(connection, collection, model, classifier, 0, collection.version)
        with self._database.begin_write(collection.id) as connection:
            version = lock_collection(connection, collection)
            taught = select_current_revisions(connection, collection)
            if taught.get(concept) != collection.taught.get(concept):
                raise Conflict(f"Concept {concept!r} changed during the request. Retry.")
            matches += _find_matching_regions(
                connection, collection, model, classifier, collection.version, version
            )
            if model.id == collection.model.id:
                taught[concept] = version + 1
                update_collection(connection, collection, version=version + 1, taught=taught)

            _delete_concept_rows(connection, collection, concept, model)
            row = {"collection": collection.id, "model": model.id, "concept": concept}
            content = {
                "examples": serialisation.encode(custom_concept.examples),
                "recogniser": serialisation.encode(classifier),
            }
            connection.execute(insert(custom_concepts), {**row, **content, "revision": taught[concept]})
            if matches:
                connection.execute(_INSERT_TAUGHT_REGION, [row | match for match in matches])

    def delete(self, collection: Collection, concept: str) -> None:
        with self._database.begin_write(collection.id) as connection:
            version = lock_collection(connection, collection)
            taught = select_current_revisions(connection, collection)
            if taught.pop(concept, None) is None:
                raise NotFound(f"Taught concept {concept!r} does not exist.")
            update_collection(connection, collection, version=version + 1, taught=taught)
            _delete_concept_rows(connection, collection, concept)
            statement = delete(concept_statistics).filter_by(collection=collection.id, concept=concept)
            connection.execute(statement)


_IS_MODEL_REGION = ~regions.c.taught
_TAUGHT_VALUES = {"concept": bindparam("concept"), "confidence": bindparam("confidence"), "taught": true()}
# INSERT ... SELECT skips a region whose image was deleted during the scan.
_INSERT_TAUGHT_REGION = insert(regions).from_select(
    regions.c.keys(),
    select(*(_TAUGHT_VALUES.get(c.name, c) for c in regions.c)).where(
        *(regions.c[name] == bindparam(name) for name in ("collection", "key", "model", "label")),
        _IS_MODEL_REGION,
    ),
)


def _find_matching_regions(
    connection: Connection,
    collection: Collection,
    model: ModelInfo,
    classifier: LinearClassifier,
    after_version: int,
    until_version: int,
) -> list[dict[str, Any]]:
    """Return the key, label and confidence of each matching region in the version range."""
    statement = select(*regions.c["key", "label", "vector"]).where(
        match_model(regions, collection, model), _IS_MODEL_REGION
    )
    matches = []
    for start, end in iter_version_ranges(after_version, until_version, _VERSION_BATCH_SIZE):
        rows = connection.execute(statement.where(regions.c.key.between(start + 1, end))).all()
        vectors = _stack_vectors([row.vector for row in rows], classifier)
        for index, confidence in classifier.find_matches(vectors):
            matches.append({"key": rows[index].key, "label": rows[index].label, "confidence": confidence})
    return matches


def _delete_concept_rows(
    connection: Connection, collection: Collection, concept: str, model: ModelInfo | None = None
) -> None:
    for table, *extra_conditions in (custom_concepts,), (regions, IS_TAUGHT):
        condition = match_model(table, collection, model) if model else table.c.collection == collection.id
        connection.execute(delete(table).where(condition, table.c.concept == concept, *extra_conditions))
