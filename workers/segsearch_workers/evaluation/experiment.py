"""One experiment: build an index, and run every query with each search method of the paper's Table 9."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from segsearch.core.types import Analysis, Vector
from segsearch.core.vectors import Combination, Vectors, VectorsByConcept, concatenate_vectors, intersect_keys
from segsearch.schemas import SearchOptions
from segsearch.tree.sub_nodes import compute_sub_node_centroids, find_nearest_sub_nodes
from segsearch.tree.types import Tree, TreeParameters
from segsearch_workers.datasets.ground_truth import GroundTruth, QuerySplit, is_relevant
from segsearch_workers.evaluation.feedback import FeedbackScores, measure_feedback
from segsearch_workers.evaluation.metrics import Relevance
from segsearch_workers.evaluation.temporary_collection import TemporaryCollection, open_temporary_collection
from segsearch_workers.evaluation.tree_metrics import group_vectors_by_concept

FULL_METHOD = "full method"
WHOLE_IMAGE = "whole image"
DEPTHS = (10, 20, 30, 40, 50, 60)
BASE_OPTIONS = SearchOptions(limit=max(DEPTHS), rerank=False)
"""Reranking is off because the paper's whole-image search ranks by distance alone."""
WHOLE_IMAGE_OPTIONS = BASE_OPTIONS.model_copy(update={"method": "whole"})

SearchFunction = Callable[[Analysis, Combination], list[Path]]
"""Returns the ranked images for a query and its confirmed concepts."""


@dataclass(frozen=True)
class QueryResult:
    query: GroundTruth
    relevance: Relevance


@dataclass(frozen=True)
class Experiment:
    tree: Tree
    results_by_method: dict[str, list[QueryResult]]
    proposals: dict[str, list[tuple[Set[str], GroundTruth]]]
    """Proposed concepts for each query, keyed by their source."""
    tags: Sequence[tuple[Set[str], GroundTruth]]
    """Suggested tags for each query. Indexed images are tagged with their prominent concepts."""
    feedback: list[FeedbackScores]


def run_experiment(
    model_name: str,
    query_split: QuerySplit,
    analyses: Mapping[GroundTruth, Analysis],
    crop_vectors: Mapping[GroundTruth, Vector],
    *,
    paper: bool,
    with_feedback: bool = False,
) -> Experiment:
    """Run all queries of `query_split`. `paper` adds the ablations.

    Only they need `crop_vectors`: the vector of the ground-truth box around each query's prominent objects.
    """
    indexed = {image.path: analyses[image] for image in query_split.indexed}
    truth_by_path = {image.path: image for image in query_split.indexed}
    queries = query_split.list_scorable_queries()
    query_analyses = {query: analyses[query] for query in query_split.queries}

    def run_queries(search: SearchFunction, is_cropped: bool = False) -> list[QueryResult]:
        results = []
        for query in queries:
            analysis = analyses[query]
            if is_cropped:
                analysis = replace(analysis, regions=(), vector=crop_vectors[query])
            paths = search(analysis, tuple(sorted(query.prominent)))
            results.append(QueryResult(query, [is_relevant(truth_by_path[path], query) for path in paths]))
        return results

    tags_by_path = {image.path: sorted(image.prominent) for image in query_split.indexed}
    with open_temporary_collection(model_name, indexed, with_tree=True, tags=tags_by_path) as collection:
        assert collection.tree is not None
        search_confirmed = partial(_search_confirmed, collection)

        def search_whole_image(analysis: Analysis, _: Combination) -> list[Path]:
            return collection.search_images(analysis, WHOLE_IMAGE_OPTIONS)

        results = {FULL_METHOD: run_queries(search_confirmed)}
        if paper:
            with open_temporary_collection(model_name, indexed, with_tree=False) as flat_collection:
                results["no sub-nodes"] = run_queries(partial(_search_confirmed, flat_collection))
            vectors_by_concept = group_vectors_by_concept(indexed.values())
            sub_node_search = NearestSubNodeSearch(collection, vectors_by_concept, collection.tree.shape)
            results["nearest sub-node only"] = run_queries(sub_node_search)
            results["bounding box"] = run_queries(search_whole_image, is_cropped=True)
            results["bounding box, confirmed"] = run_queries(search_confirmed, is_cropped=True)
        results["no confirmation"] = run_queries(
            lambda query, _: collection.search_images(query, BASE_OPTIONS)
        )
        results[WHOLE_IMAGE] = run_queries(search_whole_image)
        proposals = _collect_proposals(collection, query_analyses)
        tags = [(collection.suggest_tags(analysis), query) for query, analysis in query_analyses.items()]
        feedback_queries = {query: analyses[query] for query in queries if with_feedback}
        feedback_scores = measure_feedback(collection, query_split.indexed, feedback_queries)
    return Experiment(collection.tree, results, proposals, tags, feedback_scores)


def _search_confirmed(collection: TemporaryCollection, query: Analysis, concepts: Combination) -> list[Path]:
    return collection.search_images(query, BASE_OPTIONS.model_copy(update={"concepts": concepts}))


def _collect_proposals(
    collection: TemporaryCollection, queries: Mapping[GroundTruth, Analysis]
) -> dict[str, list[tuple[Set[str], GroundTruth]]]:
    proposals = {query: collection.propose_concepts(analysis) for query, analysis in queries.items()}
    return {
        "offered": [(set(proposal.concepts), query) for query, proposal in proposals.items()],
        "segmenter alone": [
            ({r.concept for r in analysis.regions}, query) for query, analysis in queries.items()
        ],
        "surviving nodes alone": [
            (set().union(*proposal.nodes), query) for query, proposal in proposals.items()
        ],
    }


class NearestSubNodeSearch:
    """The paper's steps (g) and (h) exactly: return only images in the query's sub-node.

    A combination that has no node is split as a node would be. Keys are indexes into `collection.paths`.
    """

    def __init__(
        self,
        collection: TemporaryCollection,
        vectors_by_concept: VectorsByConcept,
        parameters: TreeParameters,
    ) -> None:
        self._collection = collection
        self._vectors_by_concept = vectors_by_concept
        self._parameters = parameters
        self._region_count = sum(len(vectors.keys) for vectors in vectors_by_concept.values())
        self._centroids: dict[Combination, Vectors] = {}

    def __call__(self, query: Analysis, concepts: Combination) -> list[Path]:
        collection, vectors_by_concept = self._collection, self._vectors_by_concept
        if not vectors_by_concept.keys() >= set(concepts) or not len(
            keys := intersect_keys(vectors_by_concept, concepts)
        ):
            return _search_confirmed(collection, query, concepts)
        if concepts not in self._centroids:
            self._centroids[concepts] = compute_sub_node_centroids(
                vectors_by_concept, concepts, self._region_count, self._parameters
            )
        region_vectors = {region.concept: region.vector for region in reversed(query.regions)}
        query_vector = np.hstack([region_vectors.get(concept, query.vector) for concept in concepts])
        rows = np.vstack([query_vector, concatenate_vectors(vectors_by_concept, concepts, keys)])
        assignments = find_nearest_sub_nodes(rows, self._centroids[concepts])
        sub_node_paths = {collection.paths[key] for key in keys[assignments[1:] == assignments[0]]}
        ranked_paths = collection.search_images(
            query, SearchOptions(concepts=list(concepts), strict=True, limit=len(keys))
        )
        return [path for path in ranked_paths if path in sub_node_paths][: BASE_OPTIONS.limit]
