"""Synthesis of a large collection and its queries from real analyses.

Each image copies the regions, concepts and confidences of a real one, which preserves co-occurrence. Each
vector is a random mix of three real vectors of its concept, plus noise, so there are no duplicates.
Queries use the regions of held-out real images.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice

import numpy as np
from sqlalchemy import insert

from segsearch.core import metadata
from segsearch.core.region_vectors import (
    UNIVERSAL_CONCEPTS,
    WHOLE_IMAGE_KEY,
    RegionVectors,
    build_region_vectors,
)
from segsearch.core.search_methods import SIGNATURES
from segsearch.core.types import OBJECT, Analysis
from segsearch.core.vectors import Combination, intersect_keys, l2_normalise, quantise_vector
from segsearch.db import tables
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import DEFAULT_COLLECTION, update_collection
from segsearch.index.faiss_partitions import find_constant_axes

NOISE_SCALE = 0.25
ROW_BATCH_SIZE = 20_000


@dataclass(frozen=True)
class Query:
    analysis: Analysis
    concepts: Combination

    def get_vector(self, concept: str) -> np.ndarray:
        region = next(region for region in self.analysis.regions if region.concept == concept)
        return l2_normalise(quantise_vector(region.vector))


def synthesise_regions(analyses: Sequence[Analysis], region_count: int) -> dict[str, RegionVectors]:
    rng = np.random.default_rng(region_count)
    parents = rng.integers(len(analyses), size=2 * region_count)
    parents = parents[
        : np.cumsum(np.array([len(a.regions) for a in analyses])[parents]).searchsorted(region_count) + 1
    ]

    pairs = [(label, region) for a in analyses for label, region in enumerate(a.regions, 1)]
    labels, concepts, confidences, vectors = map(
        np.array, zip(*((n, r.concept, r.confidence, r.vector) for n, r in pairs), strict=True)
    )
    starts = np.cumsum([0, *(len(a.regions) for a in analyses)])
    sources = np.concatenate([np.arange(starts[parent], starts[parent + 1]) for parent in parents])
    keys = np.repeat(np.arange(1, len(parents) + 1), np.diff(starts)[parents])

    constant_axes = find_constant_axes(vectors)
    pool, regions_by_concept = np.empty((len(sources), vectors.shape[1]), np.int8), {}
    for concept in np.unique(concepts[np.unique(sources)]).tolist():
        concept_rows = np.flatnonzero(concepts == concept)
        rows = np.flatnonzero(np.isin(sources, concept_rows))
        pool[rows] = _mix_vectors(
            vectors[concept_rows], concept_rows.searchsorted(sources[rows]), constant_axes, rng
        )
        regions_by_concept[concept] = build_region_vectors(
            pool, keys[rows], labels[sources[rows]], confidences[sources[rows]], rows
        )
    regions_by_concept[OBJECT] = build_region_vectors(
        pool, keys, labels[sources], np.ones(len(keys)), np.arange(len(keys))
    )
    image_vectors, image_rows = (
        _mix_vectors(np.array([a.vector for a in analyses]), parents, constant_axes, rng),
        np.arange(len(parents)),
    )
    regions_by_concept[WHOLE_IMAGE_KEY] = build_region_vectors(
        image_vectors, image_rows + 1, 0 * image_rows, np.ones(len(image_rows)), image_rows
    )
    return regions_by_concept


def _mix_vectors(
    vectors: np.ndarray, base_indexes: np.ndarray, constant_axes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    if len(base_indexes) > ROW_BATCH_SIZE:
        halves = np.array_split(base_indexes, 2)
        return np.concatenate([_mix_vectors(vectors, half, constant_axes, rng) for half in halves])
    weights = rng.dirichlet([2, 1, 1], len(base_indexes)).astype(np.float32)
    indexes = base_indexes, *rng.integers(len(vectors), size=(2, len(base_indexes)))
    mixed = l2_normalise(sum(weights[:, [n]] * vectors[index] for n, index in enumerate(indexes)))
    mixed = l2_normalise(mixed + NOISE_SCALE * l2_normalise(rng.standard_normal(mixed.shape, np.float32)))
    # A model keeps some components constant, and text vectors depend on that.
    mixed += ((vectors[0] - mixed) @ constant_axes) @ constant_axes.T
    return np.rint(mixed * (127 / np.abs(mixed).max(axis=1, keepdims=True))).astype(np.int8)


def sample_queries(
    held_out: Sequence[Analysis], regions_by_concept: dict[str, RegionVectors], query_count: int
) -> tuple[list[Query], list[Query]]:
    """Return queries split evenly over one, two and three concepts, and those for rare combinations."""
    rng = np.random.default_rng(0)
    candidates = [
        Query(analysis, concepts)
        for analysis in held_out
        for level in (1, 2, 3)
        for concepts in combinations(
            sorted({r.concept for r in analysis.regions} & regions_by_concept.keys() - {OBJECT}), level
        )
    ]
    image_counts = {
        concepts: len(intersect_keys(regions_by_concept, concepts))
        for concepts in {query.concepts for query in candidates}
    }
    candidates = [query for query in candidates if image_counts[query.concepts] >= 10]

    mixed = []
    for level in 1, 2, 3:
        level_queries = [query for query in candidates if len(query.concepts) == level]
        # Weight queries so that images are equally likely, however many combinations each has.
        counts_by_image = Counter(id(query.analysis) for query in level_queries)
        weights = np.array([1 / counts_by_image[id(query.analysis)] for query in level_queries])
        mixed += [
            level_queries[n]
            for n in rng.choice(len(level_queries), query_count // 3, p=weights / weights.sum())
        ]
    rng.shuffle(mixed)
    return mixed, sorted(candidates, key=lambda query: image_counts[query.concepts])[: query_count // 3]


def sample_box_queries(held_out: Sequence[Analysis], query_count: int) -> list[Query]:
    """Return queries for one region each, matched against regions of every concept, as a box query is."""
    rng = np.random.default_rng(0)
    pairs = [(analysis, region) for analysis in held_out for region in analysis.regions]
    return [
        Query(replace(analysis, regions=(replace(region, concept=OBJECT),)), (OBJECT,))
        for analysis, region in (pairs[n] for n in rng.choice(len(pairs), query_count))
    ]


def insert_regions(repositories: Repositories, regions_by_concept: dict[str, RegionVectors]) -> None:
    """Bulk-insert the rows that ingest would write, one table at a time. Each image's id is its key."""
    collection, image_keys = (
        repositories.collections.get(DEFAULT_COLLECTION),
        regions_by_concept[WHOLE_IMAGE_KEY].keys.tolist(),
    )
    foreign_keys = {"collection": collection.id, "model": collection.model.id}
    box = {"area": 0.2, "x0": 10, "y0": 10, "x1": 300, "y1": 200, "taught": False}
    all_regions = regions_by_concept[OBJECT]
    concepts, confidences = np.full(len(all_regions.rows), OBJECT, object), np.ones(len(all_regions.rows))
    for concept in regions_by_concept.keys() - UNIVERSAL_CONCEPTS:
        regions = regions_by_concept[concept]
        concepts[regions.rows], confidences[regions.rows] = concept, regions.confidences
    keys = np.repeat(all_regions.keys, np.diff(all_regions.offsets)).tolist()
    image_columns = {"collection": collection.id, "sha256": "0" * 64, "width": 500, "height": 375}
    rows_by_table = {
        tables.images: (
            {**image_columns, "key": k, "image_id": str(k), "metadata": {"shop": k % 7}} for k in image_keys
        ),
        tables.attributes: (
            {"collection": collection.id, "key": key, "name": name, "value": value}
            for key in image_keys
            for name, value in metadata.extract_attributes({"shop": key % 7})
        ),
        tables.analyses: (
            {**foreign_keys, "key": key, "vector": vector.tobytes(), "labels": b""}
            for key, vector in zip(image_keys, regions_by_concept[WHOLE_IMAGE_KEY].pool, strict=True)
        ),
        tables.regions: (
            {
                **foreign_keys,
                **box,
                "key": key,
                "label": label,
                "concept": c,
                "confidence": p,
                "vector": bytes(vector),
            }
            for key, label, c, p, vector in zip(
                keys,
                all_regions.labels.tolist(),
                concepts,
                confidences.tolist(),
                all_regions.pool,
                strict=True,
            )
        ),
    }
    with repositories.database.begin_write() as connection:
        for table, rows in rows_by_table.items():
            while batch := list(islice(rows, ROW_BATCH_SIZE)):
                connection.execute(insert(table), batch)
        update_collection(connection, collection, version=len(image_keys))


def insert_collection(repositories: Repositories, analyses: Sequence[Analysis], image_count: int) -> None:
    """Insert about `image_count` synthetic images, with their signatures."""
    regions_by_concept = synthesise_regions(
        analyses, round(image_count * np.mean([len(analysis.regions) for analysis in analyses]))
    )
    insert_regions(repositories, regions_by_concept)
    _insert_signatures(repositories, analyses, regions_by_concept[WHOLE_IMAGE_KEY].keys)


def _insert_signatures(repositories: Repositories, analyses: Sequence[Analysis], keys: np.ndarray) -> None:
    """Insert signatures for `keys`, each a mix of three real images' signatures."""
    collection, rng = repositories.collections.get(DEFAULT_COLLECTION), np.random.default_rng(0)
    foreign_keys = {"collection": collection.id, "model": collection.model.id}
    vectors = {name: np.array([analysis.signatures[name] for analysis in analyses]) for name in SIGNATURES}
    with repositories.database.begin_write() as connection:
        for batch in np.array_split(keys, len(keys) // ROW_BATCH_SIZE + 1):
            indexes, weights = (
                rng.integers(len(analyses), size=(len(batch), 3)),
                rng.dirichlet([2, 1, 1], len(batch)),
            )
            mixed = {name: np.einsum("np,npd->nd", weights, rows[indexes]) for name, rows in vectors.items()}
            rows = [
                {
                    **foreign_keys,
                    "key": key,
                    "name": name,
                    "vector": quantise_vector(mixed[name][n]).tobytes(),
                }
                for n, key in enumerate(batch.tolist())
                for name in SIGNATURES
            ]
            connection.execute(insert(tables.signatures), rows)
