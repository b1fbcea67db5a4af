"""The index of one collection. An `Index` is immutable, so searches need no lock.

Its implementations keep the vectors in memory with FAISS, or in Redis Cluster. Both only shortlist images,
which are then ranked exactly, so scores and pagination do not depend on the implementation.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, QuantisedVector
from segsearch.core.vectors import Combination, Keys
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.index.distance import (
    CONFIDENCE_PENALTY,
    INSTANCE_WEIGHTS,
    NearestRegions,
    RankingWeights,
    compute_score,
)
from segsearch.index.probing import IMAGE_EFFORT, ProbeEffort
from segsearch.tree.types import Tree

EXACT_SCAN_THRESHOLD = 1024
"""If a filter leaves at most this many images of a node, an exact scan is cheaper than probing."""
DELETED_VECTOR_TTL_SECONDS = 24 * 3600
"""The maximum time that a deleted image's vectors stay in an index, so that purges can be batched."""


def to_bitmap(keys: NDArray[np.integer]) -> BitMap:
    return BitMap(array("I", keys.astype(np.uint32).tobytes()))


def find_revised_concepts(old_revisions: Mapping[str, int], new_revisions: Mapping[str, int]) -> set[str]:
    """Return the custom concepts that were created, updated or deleted between the two revision maps."""
    return {concept for concept, _ in old_revisions.items() ^ new_revisions.items()}


def to_key_array(keys: BitMap) -> Keys:
    return np.asarray(keys.to_array()).astype(np.int64)


@dataclass(frozen=True)
class Hit:
    key: int
    score: float
    matches: dict[str, tuple[int, float]]
    """For each requested concept in the image, the label and score of its nearest region."""
    phrase_matches: tuple[tuple[int, float], ...] = ()
    """For each phrase, the label and score of its best region."""


@dataclass(frozen=True)
class Step:
    """One step of a search: the images that contain the concepts of `node`."""

    node: Combination
    sub_nodes: tuple[int, ...]
    """The sub-nodes in probe order. Empty if the images were few enough to scan exhaustively."""
    images: int


@dataclass(frozen=True, eq=False)
class Index(ABC):
    version: int = 0
    version_token: str = ""
    """The collection's token at `version`, which the database must still have for this index to be valid."""
    built_version: int = 0
    """The collection version at which the index was built."""
    built_image_count: int = 0
    tree_id: str | None = None
    tree: Tree | None = None
    keys_by_concept: Mapping[str, BitMap] = field(default_factory=dict)
    """The keys of the images that currently contain each concept."""
    taught: Mapping[str, int] = field(default_factory=dict)
    """The current revision of each custom concept."""
    built_revisions: Mapping[str, int] = field(default_factory=dict)
    """The revision of each custom concept when the index was built."""

    def get_concept_bitmap(self, concept: str) -> BitMap:
        return self.keys_by_concept.get(concept) or BitMap()

    def count_images(self, concepts: Combination) -> int:
        """Return the number of images that contain all of `concepts`."""
        return len(BitMap.intersection(*map(self.get_concept_bitmap, concepts)))

    def find_nearest(
        self,
        concepts: Combination,
        query_vectors: Mapping[str, QuantisedVector],
        allowed_keys: BitMap,
        limit: int,
        weights: RankingWeights = INSTANCE_WEIGHTS,
    ) -> tuple[list[Hit], Step]:
        """Return the `limit` nearest of `allowed_keys`, which must all contain `concepts`. Ties go by key."""
        keys, probed_sub_nodes = self.select_shortlist(concepts, query_vectors, allowed_keys, limit)
        nearest_regions = self.compute_distances(concepts, query_vectors, keys, weights.confidence_penalty)
        distances = nearest_regions["distance"].mean(axis=0)
        if whole_image_weight := weights.whole_image_weight:
            distances += whole_image_weight * (
                self.compute_distances((WHOLE_IMAGE_KEY,), query_vectors, keys)["distance"][0] - distances
            )
        cutoff_index = min(limit, len(keys)) - 1
        candidate_indexes = np.flatnonzero(distances <= np.partition(distances, cutoff_index)[cutoff_index])
        top_indexes = candidate_indexes[np.argsort(distances[candidate_indexes], kind="stable")[:limit]]
        hits = [
            Hit(
                key,
                compute_score(distance),
                {c: (n, compute_score(d)) for c, (n, d) in zip(concepts, matches, strict=True)},
            )
            for key, distance, matches in zip(
                keys[top_indexes].tolist(),
                distances[top_indexes].tolist(),
                nearest_regions.T[top_indexes].tolist(),
                strict=True,
            )
        ]
        return hits, Step(concepts, probed_sub_nodes, len(allowed_keys))

    def find_image_neighbours(
        self, query_vector: QuantisedVector, allowed_keys: BitMap, count: int
    ) -> tuple[Keys, QuantisedVector, tuple[int, ...]]:
        """Return the sorted keys and vectors of the `count` nearest images, and the sub-nodes probed."""
        node, query_vectors = (WHOLE_IMAGE_KEY,), {WHOLE_IMAGE_KEY: query_vector}
        keys, probed_sub_nodes = self.select_shortlist(node, query_vectors, allowed_keys, count)
        if len(keys) > count:
            [distances] = self.compute_distances(node, query_vectors, keys)["distance"]
            keys = keys[np.sort(np.argsort(distances, kind="stable")[:count])]
        return keys, self._get_image_vectors(keys), probed_sub_nodes

    @abstractmethod
    def apply_changes(self, repositories: Repositories, collection: Collection) -> Self:
        """Return a copy with the adds, deletes and custom concept changes up to `collection.version`."""

    @abstractmethod
    def select_shortlist(
        self,
        concepts: Combination,
        query_vectors: Mapping[str, QuantisedVector],
        allowed_keys: BitMap,
        limit: int,
        effort: ProbeEffort = IMAGE_EFFORT,
    ) -> tuple[Keys, tuple[int, ...]]:
        """Return the sorted keys of the images to rank exactly, and the sub-nodes probed."""

    @abstractmethod
    def compute_distances(
        self,
        concepts: Combination,
        query_vectors: Mapping[str, QuantisedVector],
        keys: Keys,
        confidence_penalty: float = CONFIDENCE_PENALTY,
    ) -> NearestRegions:
        """Return the nearest regions, with a row per concept and a column per key."""

    @abstractmethod
    def _get_image_vectors(self, keys: Keys) -> NDArray[np.int8]:
        """Return the quantised whole-image vector of each key."""

    def _merge_key_changes(
        self, added_keys: Iterable[tuple[str, Keys]], removed_keys: list[int]
    ) -> dict[str, BitMap]:
        keys_by_concept = dict(self.keys_by_concept)
        for concept, keys in added_keys:
            keys_by_concept[concept] = keys_by_concept.get(concept, BitMap()) | to_bitmap(keys)
        if removed_bitmap := BitMap(removed_keys):
            keys_by_concept = {
                concept: concept_keys - removed_bitmap for concept, concept_keys in keys_by_concept.items()
            }
        return keys_by_concept


class IndexBuilder(Protocol):
    def build_index(self, collection: Collection, *, keep_tree: bool = False) -> object:
        """Build and store the index of a new tree or, if `keep_tree` is true, of the current tree."""


class IndexStore(IndexBuilder, Protocol):
    """Storage of built indexes. As an `IndexBuilder`, it builds in the calling process."""

    def build_index(self, collection: Collection, *, keep_tree: bool = False) -> Collection:
        """Return `collection` with the id of the tree that was indexed."""

    def load_index(self, collection: Collection) -> Index | None:
        """Return the collection's built index, or None if it has none."""

    def create_empty_index(self, collection: Collection) -> Index:
        """Return an index without images or sub-nodes, for use until the next build."""

    def delete_stale_indexes(self) -> None:
        """Delete the indexes of old trees and deleted collections, unless they are being built."""

    def start(self) -> None:
        """Start any background work that keeps the stored indexes up to date."""

    def close(self) -> None: ...
