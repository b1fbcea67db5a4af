"""The `IndexStore` for Redis Cluster. A build makes the tree from samples, and streams the images to it."""

import time
import zlib
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY
from segsearch.core.types import OBJECT
from segsearch.core.vectors import ConceptVectors, Keys, Vectors, VectorsByConcept, sample_keys
from segsearch.db.database import CLUSTER_SYNC_LOCK, INDEX_BUILD_LOCK, set_statement_timeout
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.cluster_layouts import ClusterLayout
from segsearch.db.repositories.collections import Collection
from segsearch.db.repositories.trees import assign_new_tree_id
from segsearch.errors import Unavailable
from segsearch.index.base import EXACT_SCAN_THRESHOLD
from segsearch.index.builder import build_collection_tree
from segsearch.index.redis_cluster.index import ClusterIndex, ClusterReader
from segsearch.index.redis_cluster.synchroniser import (
    VERSION_BATCH_SIZE,
    ClusterSynchroniser,
    prepare_layout_write,
    repair_sub_nodes,
    write_new_images,
)
from segsearch.index.redis_cluster.vector_sets import VectorSets
from segsearch.tree.sub_nodes import compute_universal_centroids
from segsearch.tree.types import Tree

OBJECT_SAMPLE_SIZE = 10_000
RETRY_INTERVAL_SECONDS = 1
MAX_ATTEMPTS = 30
"""Attempts to write one batch. They outlast a failover, which would otherwise abort a long build."""


class ClusterIndexStore:
    def __init__(self, repositories: Repositories, url: str) -> None:
        self._repositories = repositories
        self._obsolete_layouts: set[tuple[str, str]] = set()
        self.vector_sets = VectorSets(url)
        self.synchroniser = ClusterSynchroniser(repositories, self.vector_sets)

    @set_statement_timeout()
    def build_index(self, collection: Collection, *, keep_tree: bool = False) -> Collection:
        previous_tree_id = self._repositories.trees.get_latest_id(collection)
        while True:
            with self._try_build_lock(collection.id) as has_lock:
                if has_lock:
                    collection = self._prepare_layout(collection, keep_tree, previous_tree_id)
                    self._populate_layout(collection)
                    return collection
            time.sleep(RETRY_INTERVAL_SECONDS)

    def load_index(self, collection: Collection) -> ClusterIndex | None:
        reader = ClusterReader(self._repositories, self.vector_sets, collection)
        if (sync_state := reader.fetch_sync_state()) is None:
            return None
        layout = sync_state.layout
        return ClusterIndex(
            built_version=layout.version,
            tree_id=layout.id,
            tree=layout.tree,
            built_revisions=layout.taught,
            built_image_count=layout.image_count,
            reader=reader,
        )

    def create_empty_index(self, collection: Collection) -> ClusterIndex:
        return ClusterIndex(reader=ClusterReader(self._repositories, self.vector_sets, collection))

    def delete_stale_indexes(self) -> None:
        """Delete Redis keys one maintenance cycle after they become obsolete, so that searches can finish."""
        layouts = self._repositories.cluster_layouts
        previous_layouts, self._obsolete_layouts = self._obsolete_layouts, layouts.list_obsolete_ids()
        for collection_id, tree_id in previous_layouts & self._obsolete_layouts:
            with (
                self._try_build_lock(collection_id) as has_build_lock,
                self._repositories.database.try_advisory_lock(CLUSTER_SYNC_LOCK) as has_sync_lock,
            ):
                if has_build_lock and has_sync_lock and (sync_state := layouts.get_state(tree_id)):
                    self.vector_sets.delete_sub_nodes(sync_state)
                    layouts.delete(tree_id)

    def start(self) -> None:
        self.synchroniser.start()

    def close(self) -> None:
        self.synchroniser.close()
        self.vector_sets.close()

    def _try_build_lock(self, collection_id: str) -> AbstractContextManager[bool]:
        lock_id = INDEX_BUILD_LOCK << 32 | zlib.crc32(collection_id.encode())
        return self._repositories.database.try_advisory_lock(lock_id)

    def _prepare_layout(
        self, collection: Collection, keep_tree: bool, previous_tree_id: str | None
    ) -> Collection:
        """Return `collection` with the id of the tree to index, after storing that tree and its layout."""
        repositories = self._repositories
        latest_tree_id = repositories.trees.get_latest_id(collection)
        # Also reuse a tree that another service built while this one waited for the lock.
        if latest_tree_id and (keep_tree or latest_tree_id != previous_tree_id):
            collection = replace(collection, tree=latest_tree_id)
            has_layout = repositories.cluster_layouts.get_state(latest_tree_id) is not None
            if not has_layout and (tree := repositories.trees.get(collection)):
                _create_layout(repositories, collection, tree, _load_lazy_vectors(repositories, collection))
            return collection
        vectors_by_concept = _load_lazy_vectors(repositories, collection)
        tree = build_collection_tree(repositories, collection, vectors_by_concept)
        collection = assign_new_tree_id(collection)
        repositories.trees.put(collection, tree)
        _create_layout(repositories, collection, tree, vectors_by_concept)
        return collection

    def _populate_layout(self, collection: Collection) -> None:
        """Resume where any previous builder stopped, and activate the layout once it has caught up."""
        while (written_version := self._write_next_batch(collection)) is not None:
            if written_version >= collection.version:
                latest = self._repositories.collections.get(collection.name)
                if latest.tree != collection.tree or latest.version - written_version <= EXACT_SCAN_THRESHOLD:
                    self._repositories.cluster_layouts.activate_layout(collection, str(collection.tree))
                    return
                collection = latest

    @retry(
        retry=retry_if_exception_type(Unavailable),
        stop=stop_after_attempt(MAX_ATTEMPTS),
        wait=wait_fixed(RETRY_INTERVAL_SECONDS),
        reraise=True,
    )
    def _write_next_batch(self, collection: Collection) -> int | None:
        """Return the version that the layout has reached, or None if it was deleted or discarded."""
        repositories, vector_sets = self._repositories, self.vector_sets
        state = repositories.cluster_layouts.get_state(str(collection.tree))
        if state is None or not prepare_layout_write(repositories, vector_sets, collection, state):
            return None
        repair_sub_nodes(repositories, vector_sets, collection, state, vector_sets.read_versions(state))
        batch = replace(collection, version=min(state.version + VERSION_BATCH_SIZE, collection.version))
        return write_new_images(repositories, vector_sets, batch, state).version


@dataclass(frozen=True, eq=False)
class _LazyVectors:
    """A concept's quantised vectors, read from Postgres on demand."""

    repositories: Repositories
    collection: Collection
    concept: str
    keys: Keys

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.keys), self.collection.model.dimensions

    def __getitem__(self, rows: NDArray[Any], /) -> NDArray[np.int8]:
        regions_by_concept = self.repositories.regions.get_regions_by_keys(
            self.collection, (self.concept,), self.keys[rows]
        )
        return regions_by_concept[self.concept].get_main_vectors().vectors[np.arange(len(rows))]


def _load_lazy_vectors(repositories: Repositories, collection: Collection) -> VectorsByConcept:
    key_chunks = defaultdict(list)
    for concept, keys in repositories.regions.iter_keys_by_concept(collection, after_version=0):
        key_chunks[concept].append(keys)
    keys_by_concept = {concept: np.concatenate(key_chunks.pop(concept)) for concept in sorted(key_chunks)}
    return {
        c: ConceptVectors(keys, _LazyVectors(repositories, collection, c, keys))
        for c, keys in keys_by_concept.items()
    }


def _create_layout(
    repositories: Repositories, collection: Collection, tree: Tree, vectors_by_concept: VectorsByConcept
) -> None:
    image_count = len(vectors_by_concept[WHOLE_IMAGE_KEY].keys) if vectors_by_concept else 0
    universal_centroids = (
        {WHOLE_IMAGE_KEY: compute_universal_centroids(vectors_by_concept[WHOLE_IMAGE_KEY], tree.shape)}
        if vectors_by_concept
        else {}
    )
    if OBJECT in vectors_by_concept:
        universal_centroids[OBJECT] = _compute_object_centroids(
            repositories, collection, tree, vectors_by_concept[OBJECT].keys
        )
    layout = ClusterLayout(
        str(collection.tree), collection.version, image_count, tree, universal_centroids, collection.taught
    )
    repositories.cluster_layouts.create_layout(collection, layout)


def _compute_object_centroids(
    repositories: Repositories, collection: Collection, tree: Tree, keys: Keys
) -> Vectors:
    """Cluster all regions of a sample of `keys`, with `leaf_size` scaled down in proportion."""
    sampled_keys = sample_keys(keys, OBJECT_SAMPLE_SIZE)
    regions = repositories.regions.get_regions_by_keys(collection, (OBJECT,), sampled_keys)[
        OBJECT
    ].get_all_vectors()
    parameters = replace(tree.shape, leaf_size=max(tree.shape.leaf_size * len(sampled_keys) // len(keys), 16))
    return compute_universal_centroids(regions, parameters)
