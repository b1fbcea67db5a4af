"""An index with no vectors in memory: Redis Cluster shortlists images, and Postgres has their vectors."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, QuantisedVector
from segsearch.core.vectors import Combination, Keys, l2_normalise
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.cluster_layouts import ClusterSyncState
from segsearch.db.repositories.collections import Collection
from segsearch.errors import Unavailable
from segsearch.index.base import EXACT_SCAN_THRESHOLD, Index, find_revised_concepts, to_bitmap, to_key_array
from segsearch.index.distance import CONFIDENCE_PENALTY, NearestRegions, find_nearest_regions
from segsearch.index.probing import IMAGE_EFFORT, ProbeEffort, ProbeResult, probe_sub_nodes, sort_sub_nodes
from segsearch.index.redis_cluster.synchroniser import check_history
from segsearch.index.redis_cluster.vector_sets import Neighbours, VectorSets, encode_query

MIN_IMAGES_PER_SUB_NODE = 8
"""If a filter leaves at most this many images per sub-node, probing would stop too early, so they are
scanned exhaustively."""
PARTIAL_NODE_THRESHOLD = 8 * EXACT_SCAN_THRESHOLD
"""Above this many images, a combination without a node is searched through nodes that cover it."""
MAX_VECTORS_PER_STEP = 1_000_000
"""The maximum number of vectors that one search step may read from Postgres."""
READ_BATCH_SIZE = 4096
PROBE_TIMEOUT_SECONDS = 10
PROBE_BATCH_SIZE = IMAGE_EFFORT.max_probes_without_improvement + 2
"""The number of sub-nodes queried per round trip. Most image searches need only one round trip."""


@dataclass(eq=False)
class ClusterReader:
    """Access to one collection's vectors and its `ClusterSyncState`, which is updated in the background."""

    repositories: Repositories
    vector_sets: VectorSets
    collection: Collection
    cached_sync_state: ClusterSyncState | None = None
    is_history_checked: bool = False

    def fetch_sync_state(self) -> ClusterSyncState | None:
        self.cached_sync_state = sync_state = self.repositories.cluster_layouts.get_active_state(
            self.collection, self.cached_sync_state
        )
        return sync_state

    def fetch_valid_sync_state(self) -> ClusterSyncState | None:
        """Also check the layout's history on first use, which may precede the synchroniser's check."""
        sync_state = self.fetch_sync_state()
        if sync_state and not self.is_history_checked:
            if check_history(self.repositories, self.vector_sets, self.collection, sync_state) is None:
                return None
            self.is_history_checked = True
        return sync_state


@dataclass(frozen=True, eq=False)
class ClusterIndex(Index):
    reader: ClusterReader = field(kw_only=True)

    def apply_changes(self, repositories: Repositories, collection: Collection) -> Self:
        removed_keys = (
            repositories.regions.list_removed_keys(collection, self.version) if self.version else []
        )
        keys_by_concept = self._merge_key_changes(
            repositories.regions.iter_keys_by_concept(collection, self.version), removed_keys
        )
        for concept in find_revised_concepts(self.taught, collection.taught):
            regions = repositories.analyses.get_taught_regions(collection, 0, concept).get(concept)
            keys_by_concept[concept] = to_bitmap(regions.keys) if regions else BitMap()
        return replace(self, keys_by_concept=keys_by_concept, taught=collection.taught)

    def select_shortlist(
        self,
        concepts: Combination,
        query_vectors: Mapping[str, QuantisedVector],
        allowed_keys: BitMap,
        limit: int,
        effort: ProbeEffort = IMAGE_EFFORT,
    ) -> tuple[Keys, tuple[int, ...]]:
        if (
            not query_vectors
            or len(allowed_keys) <= effort.get_shortlist_size(limit)
            or (sync_state := self.reader.fetch_valid_sync_state()) is None
        ):
            return to_key_array(allowed_keys), ()
        indexed_keys = allowed_keys.copy()
        indexed_keys.remove_range(sync_state.version + 1, 2**32)
        unchanged_concepts = set(concepts) - find_revised_concepts(sync_state.layout.taught, self.taught)
        sub_node_count = len(sync_state.layout.centroids.get(concepts, ()))
        if sub_node_count and len(unchanged_concepts) == len(concepts):
            if len(indexed_keys) <= max(
                min(EXACT_SCAN_THRESHOLD, self.count_images(concepts) // 2),
                MIN_IMAGES_PER_SUB_NODE * sub_node_count,
            ):
                return to_key_array(allowed_keys), ()
            keys, probed_sub_nodes = self._probe_node(
                sync_state, concepts, query_vectors, indexed_keys, limit, effort
            )
        elif len(indexed_keys) > PARTIAL_NODE_THRESHOLD and (
            covering_nodes := _find_covering_nodes(unchanged_concepts, sync_state)
        ):
            results = [
                self._probe_node(
                    sync_state, node, query_vectors, indexed_keys, EXACT_SCAN_THRESHOLD // 2, effort
                )
                for node in covering_nodes
            ]
            keys, probed_sub_nodes = np.unique(np.concatenate([keys for keys, _ in results])), results[0][1]
        else:
            return to_key_array(allowed_keys), ()
        return np.append(keys, to_key_array(allowed_keys - indexed_keys)), probed_sub_nodes

    def compute_distances(
        self,
        concepts: Combination,
        query_vectors: Mapping[str, QuantisedVector],
        keys: Keys,
        confidence_penalty: float = CONFIDENCE_PENALTY,
    ) -> NearestRegions:
        if len(keys) * len(concepts) > MAX_VECTORS_PER_STEP:
            raise Unavailable(
                f"This search would scan {len(keys) * len(concepts):,} vectors exhaustively; the limit is "
                f"{MAX_VECTORS_PER_STEP:,}. Add a query image or a filter, or retry once the index is built."
            )
        columns = []
        for key_batch in np.split(keys, range(READ_BATCH_SIZE, len(keys), READ_BATCH_SIZE)):
            regions_by_concept = self.reader.repositories.regions.get_regions_by_keys(
                self.reader.collection, concepts, key_batch
            )
            columns.append(
                [
                    find_nearest_regions(
                        regions_by_concept[c], key_batch, query_vectors.get(c), confidence_penalty
                    )
                    for c in concepts
                ]
            )
        return np.hstack(columns)

    def _get_image_vectors(self, keys: Keys) -> NDArray[np.int8]:
        return self.reader.repositories.regions.get_regions_by_keys(
            self.reader.collection, (WHOLE_IMAGE_KEY,), keys
        )[WHOLE_IMAGE_KEY].get_vectors(slice(None))

    def _probe_node(
        self,
        sync_state: ClusterSyncState,
        node: Combination,
        query_vectors: Mapping[str, QuantisedVector],
        allowed_keys: BitMap,
        page_size: int,
        effort: ProbeEffort,
    ) -> tuple[Keys, tuple[int, ...]]:
        query = [query_vectors[concept] for concept in node]
        order = sort_sub_nodes(sync_state.layout.centroids[node], l2_normalise(np.array(query)))
        row, sub_node_ids = encode_query(query), sync_state.layout.sub_node_ranges[node]
        # Redis cannot apply the filter, so over-fetch in inverse proportion to the fraction that passes.
        fetch_count = (3 * page_size + 16) * self.count_images(node) // len(allowed_keys)
        deadline = time.monotonic() + PROBE_TIMEOUT_SECONDS

        def query_sub_nodes(indexes: list[int], fetch_count: int) -> list[Neighbours]:
            if time.monotonic() > deadline:
                raise Unavailable(f"Redis Cluster search timed out after {PROBE_TIMEOUT_SECONDS} s.")
            return self.reader.vector_sets.find_nearest(
                sync_state, [sub_node_ids[n] for n in indexes], row, fetch_count
            )

        def iter_probe_results() -> Iterator[ProbeResult]:
            for start in range(0, len(order), PROBE_BATCH_SIZE):
                batch = order[start : start + PROBE_BATCH_SIZE]
                for index, neighbours in zip(batch, query_sub_nodes(batch, fetch_count), strict=True):
                    is_allowed = _mask_allowed_keys(neighbours.keys, allowed_keys)
                    if (
                        len(set(neighbours.keys[is_allowed].tolist())) < page_size
                        and len(neighbours.keys) < neighbours.compared_count
                    ):
                        [neighbours] = query_sub_nodes([index], neighbours.compared_count)
                        is_allowed = _mask_allowed_keys(neighbours.keys, allowed_keys)
                    similarities = np.append(neighbours.similarities[is_allowed], np.float32(-np.inf))
                    yield (
                        index,
                        similarities,
                        np.append(neighbours.keys[is_allowed], -1),
                        neighbours.compared_count,
                    )

        return probe_sub_nodes(iter_probe_results(), page_size, effort)


def _mask_allowed_keys(keys: Keys, allowed_keys: BitMap) -> NDArray[np.bool_]:
    return np.fromiter(map(allowed_keys.__contains__, keys.tolist()), np.bool_, len(keys))


def _find_covering_nodes(concepts: set[str], sync_state: ClusterSyncState) -> list[Combination]:
    """Greedily select a few nodes that are subsets of `concepts` and cover as many of them as possible."""
    eligible_nodes = [set(node) for node in sync_state.layout.centroids if set(node) <= concepts]
    covering_nodes, uncovered_concepts = [], set[str]().union(*eligible_nodes)
    while uncovered_concepts:
        best_node = max(eligible_nodes, key=lambda node: (len(node & uncovered_concepts), len(node)))
        covering_nodes.append(tuple(sorted(best_node)))
        uncovered_concepts -= best_node
    return covering_nodes
