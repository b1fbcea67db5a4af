"""The in-process implementation of `Search`."""

from collections.abc import Sequence
from functools import partial

from pyroaring import BitMap

from segsearch.core.metadata import Condition, check_range_type
from segsearch.core.region_vectors import UNIVERSAL_CONCEPTS, WHOLE_IMAGE_KEY
from segsearch.core.types import Region
from segsearch.core.vectors import Combination
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.index.base import Index, to_bitmap
from segsearch.index.cache import IndexCache
from segsearch.search.base import ConceptProposal, NodeSummary, Ranking, RankRequest, TreeSummary
from segsearch.search.diffusion import WholeImageRanker
from segsearch.search.ranking import ImageRanker
from segsearch.tree.inference import find_matching_nodes, rank_supplementary_concepts, select_candidates

MAX_SUGGESTIONS = 8


class LocalSearch:
    def __init__(self, index_cache: IndexCache, repositories: Repositories) -> None:
        self._index_cache = index_cache
        self._repositories = repositories

    def propose_concepts(self, collection: Collection, regions: Sequence[Region]) -> ConceptProposal:
        index = self._index_cache.get_index(collection)
        # The tree may still have nodes for a recently deleted concept.
        nodes = [x for x in find_matching_nodes(index.tree, regions) if all(map(index.get_concept_bitmap, x))]
        concepts = tuple(region.concept for region in select_candidates(index.tree, regions, nodes))
        counts: dict[Combination, int] = {}
        for other_concept in index.keys_by_concept.keys() - UNIVERSAL_CONCEPTS:
            other_keys = index.keys_by_concept[other_concept]
            counts[other_concept,] = len(other_keys)
            for concept in set(concepts) - {other_concept}:
                pair = tuple(sorted((concept, other_concept)))
                counts[pair] = index.get_concept_bitmap(concept).intersection_cardinality(other_keys)
        suggestions = rank_supplementary_concepts(concepts, counts)[:MAX_SUGGESTIONS]
        return ConceptProposal(concepts, tuple(nodes), tuple(suggestions))

    def rank_images(self, collection: Collection, request: RankRequest) -> Ranking:
        filters = [self._find_matching_keys(collection, condition) for condition in request.conditions]
        index = self._index_cache.get_index(collection)
        whole_image_ranker = self._create_whole_image_ranker(collection, index, request)
        return ImageRanker(index, whole_image_ranker, request).rank_images(filters)

    def summarise_tree(self, collection: Collection) -> TreeSummary:
        return _build_tree_summary(self._index_cache.get_index(collection))

    def rebuild_tree(self, collection: Collection) -> TreeSummary:
        return _build_tree_summary(self._index_cache.rebuild_index(collection))

    def check_ready(self) -> None:
        self._index_cache.check_ready()

    def _find_matching_keys(self, collection: Collection, condition: Condition) -> BitMap:
        find_keys = partial(self._repositories.images.find_matching_keys, collection)
        if not (keys := to_bitmap(find_keys(condition))):
            check_range_type(condition, lambda other_condition: len(find_keys(other_condition)) > 0)
        return keys

    def _create_whole_image_ranker(
        self, collection: Collection, index: Index, request: RankRequest
    ) -> WholeImageRanker:
        image_index = index
        if request.signature:
            image_index = self._index_cache.get_signature_index(collection, request.signature)
        if not request.rerank:
            return WholeImageRanker(image_index, request.query_vectors)
        read_signatures = partial(self._repositories.signatures.get_rerank_signatures, collection)
        keys = index.get_concept_bitmap(WHOLE_IMAGE_KEY)
        return WholeImageRanker.with_diffusion(image_index, request, keys, read_signatures)


def _build_tree_summary(index: Index) -> TreeSummary:
    """Summarise the tree with current counts. A concept added since the build is a node with one sub-node."""
    nodes_by_concepts = index.tree.nodes_by_concepts if index.tree else {}
    total_count = len(index.get_concept_bitmap(WHOLE_IMAGE_KEY))
    single_concepts = {(concept,) for concept in index.keys_by_concept if concept not in UNIVERSAL_CONCEPTS}
    nodes = []
    for concepts in sorted(nodes_by_concepts.keys() | single_concepts, key=lambda x: (len(x), x)):
        if image_count := index.count_images(concepts):
            node = nodes_by_concepts.get(concepts)
            ecf = node.ecf if node and len(concepts) > 1 else image_count / total_count
            nodes.append(NodeSummary(concepts, image_count, ecf, max(len(node.centroids), 1) if node else 1))
    return TreeSummary(index.tree.sets if index.tree else (), tuple(nodes))
