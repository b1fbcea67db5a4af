"""Simulated relevance feedback: label the top 10 from ground truth, then score the next page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from segsearch.core.types import OBJECT, Analysis
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.schemas import SearchOptions
from segsearch.services.pagination import Page
from segsearch_workers.datasets.ground_truth import GroundTruth, is_relevant
from segsearch_workers.evaluation.temporary_collection import TemporaryCollection

PAGE_SIZE = 10


@dataclass(frozen=True)
class FeedbackScores:
    """Counts of irrelevant images on the second page, over the queries that have any there."""

    search: str
    queries: int
    before: int
    after: int
    unavoidable: int
    """Result positions for which no relevant image remains."""
    new: int
    """Irrelevant images that feedback adds for the other queries."""


def measure_feedback(
    collection: TemporaryCollection, indexed: Sequence[GroundTruth], queries: Mapping[GroundTruth, Analysis]
) -> list[FeedbackScores]:
    """Score one feedback round for each query. This updates the collection's concept statistics.

    `indexed` has the ground truth of each image in `collection`.
    """
    counts_by_search: dict[str, list[tuple[int, int, int]]] = {}
    for search, query, analysis, concepts in _iter_searches(queries):
        options = SearchOptions(concepts=concepts, limit=2 * PAGE_SIZE)
        relevant_ids = {str(index) for index, truth in enumerate(indexed) if is_relevant(truth, query)}
        counts_by_search.setdefault(search, []).append(
            _run_feedback_round(collection, analysis, options, relevant_ids)
        )
    return [
        FeedbackScores(
            search,
            queries=sum(before > 0 for before, _, _ in counts),
            before=sum(before for before, _, _ in counts),
            after=sum(after for before, after, _ in counts if before),
            unavoidable=sum(unavoidable for _, _, unavoidable in counts),
            new=sum(after for before, after, _ in counts if not before),
        )
        for search, counts in counts_by_search.items()
    ]


def _iter_searches(
    queries: Mapping[GroundTruth, Analysis],
) -> Iterator[tuple[str, GroundTruth, Analysis, list[str]]]:
    """Yield (name, truth, query, concepts). Confirmations are last: they leak labels to selection."""
    for query, analysis in queries.items():
        yield "no confirmation", query, analysis, []
    for query, analysis in queries.items():
        if region := next((r for r in analysis.regions if {r.concept} == query.prominent), None):
            region_query = replace(analysis, regions=(replace(region, concept=OBJECT),))
            yield "one region, unnamed", query, region_query, [OBJECT]
        yield "confirmed concepts", query, analysis, sorted(query.prominent)


def _run_feedback_round(
    collection: TemporaryCollection, query: Analysis, options: SearchOptions, relevant_ids: set[str]
) -> tuple[int, int, int]:
    search = collection.services.search_service
    session_id = search.create_query(DEFAULT_COLLECTION, query).session_id
    initial_ids = _get_image_ids(search.confirm_query(DEFAULT_COLLECTION, session_id, options))
    top_ids, ids_before = set(initial_ids[:PAGE_SIZE]), set(initial_ids[PAGE_SIZE:])
    reranked_ids = _get_image_ids(
        search.apply_feedback(
            DEFAULT_COLLECTION, session_id, sorted(top_ids & relevant_ids), sorted(top_ids - relevant_ids)
        )
    )
    ids_after = set([image_id for image_id in reranked_ids if image_id not in top_ids][:PAGE_SIZE])
    return (
        len(ids_before - relevant_ids),
        len(ids_after - relevant_ids),
        max(len(ids_before) - len(relevant_ids - top_ids), 0),
    )


def _get_image_ids(page: Page) -> list[str]:
    return [result.record.image_id for result in page.results]
