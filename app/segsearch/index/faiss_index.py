"""In-memory indexes: the default region index, and the signature indexes of both backends.

Images up to `built_version` are in the sub-nodes' FAISS indexes. Until the next rebuild, newer images are
scanned exhaustively, and deleted images are only removed from `keys_by_concept`.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, QuantisedVector, RegionVectors, concatenate_regions
from segsearch.core.search_methods import PQ_COMPATIBLE_SIGNATURES
from segsearch.core.vectors import Combination, Keys
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.index.base import EXACT_SCAN_THRESHOLD, Index, find_revised_concepts, to_bitmap, to_key_array
from segsearch.index.distance import CONFIDENCE_PENALTY, NearestRegions, find_nearest_regions
from segsearch.index.faiss_partitions import SubNodes, build_sub_nodes
from segsearch.index.probing import IMAGE_EFFORT, ProbeEffort
from segsearch.tree.sub_nodes import compute_universal_centroids
from segsearch.tree.types import TreeParameters


@dataclass(frozen=True, eq=False)
class FaissIndex(Index):
    indexed_regions: Mapping[str, RegionVectors] = field(default_factory=dict)
    nodes: Mapping[Combination, SubNodes] = field(default_factory=dict)
    indexed_keys: Mapping[str, BitMap] = field(default_factory=dict)
    """The keys of the images in `indexed_regions`, by concept."""
    recent_regions: Mapping[str, RegionVectors] = field(default_factory=dict)
    built_time: float = field(default_factory=time.time)
    """The Unix time of the build."""
    has_deleted_vectors: bool = False

    def apply_changes(self, repositories: Repositories, collection: Collection) -> Self:
        changes = repositories.analyses.get_changes(collection, self.version)
        index = self._merge_changes(changes.added, changes.removed)
        # From version 0, `changes` already has the current regions of every custom concept.
        for concept in find_revised_concepts(self.taught, collection.taught) if self.version else ():
            index = index._reload_custom_concept(repositories, collection, concept)
        return replace(index, taught=collection.taught)

    def _merge_changes(self, added_regions: Mapping[str, RegionVectors], removed_keys: list[int]) -> Self:
        added_keys = ((concept, regions.keys) for concept, regions in added_regions.items())
        return replace(
            self,
            recent_regions=concatenate_regions(self.recent_regions, added_regions),
            keys_by_concept=self._merge_key_changes(added_keys, removed_keys),
            has_deleted_vectors=self.has_deleted_vectors or bool(self.version and removed_keys),
        )

    def _reload_custom_concept(
        self, repositories: Repositories, collection: Collection, concept: str
    ) -> Self:
        """Return a copy with the custom `concept` reloaded. It has no sub-nodes until the next rebuild."""
        indexed_regions = repositories.analyses.get_taught_regions(
            replace(collection, version=self.built_version), 0, concept
        )
        recent_regions = repositories.analyses.get_taught_regions(collection, self.built_version, concept)
        concept_keys = BitMap().union(
            BitMap(),
            *(to_bitmap(regions.keys) for regions in (*indexed_regions.values(), *recent_regions.values())),
        )
        return replace(
            self,
            indexed_regions={c: regions for c, regions in self.indexed_regions.items() if c != concept}
            | indexed_regions,
            recent_regions={c: regions for c, regions in self.recent_regions.items() if c != concept}
            | recent_regions,
            keys_by_concept={**self.keys_by_concept, concept: concept_keys},
            nodes={concepts: node for concepts, node in self.nodes.items() if concept not in concepts},
        )

    def select_shortlist(
        self,
        concepts: Combination,
        query_vectors: Mapping[str, QuantisedVector],
        allowed_keys: BitMap,
        limit: int,
        effort: ProbeEffort = IMAGE_EFFORT,
    ) -> tuple[Keys, tuple[int, ...]]:
        if query_vectors and concepts in self.nodes:
            node_keys = BitMap.intersection(*(self.indexed_keys[concept] for concept in concepts))
            if len(allowed_keys) > min(EXACT_SCAN_THRESHOLD, len(node_keys) // 2):
                keys, probed_sub_nodes = self.nodes[concepts].select_shortlist(
                    [query_vectors[c] for c in concepts],
                    node_keys - allowed_keys,
                    self.built_version,
                    limit,
                    effort,
                )
                return np.append(keys, to_key_array(allowed_keys - node_keys)), probed_sub_nodes
        return to_key_array(allowed_keys), ()

    def compute_distances(
        self,
        concepts: Combination,
        query_vectors: Mapping[str, QuantisedVector],
        keys: Keys,
        confidence_penalty: float = CONFIDENCE_PENALTY,
    ) -> NearestRegions:
        return np.hstack(
            [
                [
                    find_nearest_regions(
                        regions_by_concept[c], key_subset, query_vectors.get(c), confidence_penalty
                    )
                    for c in concepts
                ]
                for regions_by_concept, key_subset in self._partition_keys(keys)
            ]
        )

    def _get_image_vectors(self, keys: Keys) -> NDArray[np.int8]:
        return np.vstack(
            [
                regions_by_concept[WHOLE_IMAGE_KEY].get_vectors(
                    regions_by_concept[WHOLE_IMAGE_KEY].get_region_indexes(key_subset)[0]
                )
                for regions_by_concept, key_subset in self._partition_keys(keys)
            ]
        )

    def _partition_keys(self, keys: Keys) -> list[tuple[Mapping[str, RegionVectors], Keys]]:
        indexed_keys, recent_keys = np.split(keys, [keys.searchsorted(self.built_version, "right")])
        return [
            (regions_by_concept, key_subset)
            for regions_by_concept, key_subset in (
                (self.indexed_regions, indexed_keys),
                (self.recent_regions, recent_keys),
            )
            if len(key_subset)
        ]


@dataclass(frozen=True, eq=False)
class SignatureIndex(FaissIndex):
    """Index of one signature per image, in place of its whole-image vector. It has no snapshot file."""

    name: str = field(kw_only=True)

    def apply_changes(self, repositories: Repositories, collection: Collection) -> Self:
        return self._merge_changes(
            repositories.signatures.get_added_signatures(collection, self.name, self.version),
            repositories.regions.list_removed_keys(collection, self.version),
        )

    def rebuild(self, repositories: Repositories, collection: Collection) -> SignatureIndex:
        """Return an index rebuilt at `self.version`, because later images may not have signatures yet."""
        index = SignatureIndex(self.version, self.version_token, self.version, name=self.name)
        regions_by_concept = repositories.signatures.get_added_signatures(
            replace(collection, version=self.version), self.name, 0
        )
        if not (regions := regions_by_concept.get(WHOLE_IMAGE_KEY)):
            return index
        node = build_sub_nodes(
            regions_by_concept,
            (WHOLE_IMAGE_KEY,),
            compute_universal_centroids(regions.get_all_vectors(), TreeParameters()),
            use_scalar_quantiser=self.name not in PQ_COMPATIBLE_SIGNATURES,
        )
        indexed_keys = {WHOLE_IMAGE_KEY: to_bitmap(regions.keys)}
        return replace(
            index,
            built_image_count=len(regions.keys),
            indexed_regions=regions_by_concept,
            nodes={node.concepts: node},
            indexed_keys=indexed_keys,
            keys_by_concept=indexed_keys,
        )
