"""Evaluation of concept search on a dataset with object or mask labels."""

from collections.abc import Iterator, Sequence, Set
from functools import partial
from itertools import product

from msgspec import Struct, field

from segsearch.errors import InvalidRequest
from segsearch.vision.registry import DEFAULT_MODEL, get_model_info
from segsearch_workers.datasets.ground_truth import (
    PERCENT_INDEXED,
    get_default_split,
    read_labelled_dataset,
    read_optional_masks,
    split_by_fold,
    split_by_queries,
)
from segsearch_workers.evaluation import EvaluationContext
from segsearch_workers.evaluation.analysis_cache import CachedAnalyser
from segsearch_workers.evaluation.experiment import (
    DEPTHS,
    FULL_METHOD,
    WHOLE_IMAGE,
    Experiment,
    run_experiment,
)
from segsearch_workers.evaluation.feedback import FeedbackScores
from segsearch_workers.evaluation.metrics import (
    ConceptScores,
    RankingScores,
    TagScores,
    score_concepts,
    score_rankings,
    score_tags,
)
from segsearch_workers.evaluation.segmentation import SegmentationScores, score_masks
from segsearch_workers.evaluation.tree_metrics import TreeMetrics, compute_tree_metrics

PAPER_PERCENTS = (PERCENT_INDEXED, 70, 60)
"""The index sizes of Table 9, as percentages of the dataset."""


class RetrievalScores(Struct, frozen=True):
    """Scores are None if no query has enough relevant images."""

    method: str
    percent_indexed: int
    depth: int
    all_queries: RankingScores | None
    multi_concept_queries: RankingScores | None = field(name="several_concepts")


class ConceptSearchReport(Struct, frozen=True):
    model: str
    split: str
    index_split: str
    query_count: int = field(name="query_photos")
    indexed_count: int = field(name="indexed_photos")
    concepts: list[str]
    proposals: dict[str, ConceptScores] = field(name="offers")
    tagging: TagScores
    retrieval: list[RetrievalScores]
    error_ratio: float | None = field(name="wrong_photo_ratio")
    """Irrelevant top-10 results of the full method divided by whole-image search's, if it has any."""
    feedback: list[FeedbackScores]
    segmentation: SegmentationScores | None
    tree_metrics: TreeMetrics | None = field(name="organisation")

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(row.method for row in self.retrieval))

    def filter_rows(
        self, method: str, *, percent: int | None = PERCENT_INDEXED, depth: int | None = 10
    ) -> list[RetrievalScores]:
        """Return the retrieval scores of `method`. None for `percent` or `depth` matches every value."""
        return [
            row
            for row in self.retrieval
            if row.method == method and percent in (None, row.percent_indexed) and depth in (None, row.depth)
        ]


def evaluate_concept_search(
    context: EvaluationContext,
    split: str | None = None,
    index_split: str | None = None,
    fold_count: int = 1,
    paper: bool = False,
) -> ConceptSearchReport:
    """Query `index_split` with all of `split`, or else query `split` with `fold_count` of its five folds."""
    model = get_model_info(context.settings.model or DEFAULT_MODEL)
    split = split or get_default_split(context.dataset_directory)
    read_split = partial(
        read_labelled_dataset, context.dataset_directory, vocabulary=model.concepts, limit=context.limit
    )
    dataset = read_split(split)
    if index_split is None:
        query_splits = [split_by_fold(dataset.images, fold) for fold in range(fold_count)]
    elif fold_count > 1:
        raise InvalidRequest("--folds cannot be combined with --index-split, which queries every image.")
    else:
        query_splits = [split_by_queries(dataset.images, read_split(index_split).images)]
    concepts, first_split = dataset.concepts, query_splits[0]
    if not first_split.indexed:
        raise InvalidRequest("Every image is a query, so the index would be empty. Add images.")
    masks = read_optional_masks(context.dataset_directory, split, context.limit)
    analyser, map_with_progress = CachedAnalyser.from_context(context), context.map_with_progress

    images = [*first_split.queries, *first_split.indexed]
    analyses = dict(
        map_with_progress("Analysing", lambda image: (image, analyser.analyse_image(image.path)), images)
    )
    crop_vectors = {}
    if paper:
        scorable = [query for query_split in query_splits for query in query_split.list_scorable_queries()]
        crop_vectors = dict(
            map_with_progress("Cropping", lambda q: (q, analyser.embed_crop(q.path, q.box)), scorable)
        )
    segmentation = score_masks(analyser, masks, partial(map_with_progress, "Masks")) if masks else None

    experiments: dict[int, list[Experiment]] = {
        p: [] for p in (PAPER_PERCENTS if paper else [PERCENT_INDEXED])
    }
    for percent, query_split in context.progress.track(
        list(product(experiments, query_splits)), description="Searching"
    ):
        with_feedback = query_split is first_split and percent == PERCENT_INDEXED
        experiments[percent].append(
            run_experiment(
                model.name,
                query_split.subsample_index(percent),
                analyses,
                crop_vectors,
                paper=paper,
                with_feedback=with_feedback,
            )
        )
    main_experiments = experiments[PERCENT_INDEXED]

    tree_metrics = None
    if paper:
        indexed, queries = (
            [analyses[image] for image in truths] for truths in (first_split.indexed, first_split.queries)
        )
        tree_metrics = compute_tree_metrics(main_experiments[0].tree, indexed, queries, concepts)
    return ConceptSearchReport(
        model=model.name,
        split=split,
        index_split=index_split or split,
        query_count=sum(len(query_split.queries) for query_split in query_splits),
        indexed_count=len(first_split.indexed),
        concepts=sorted(concepts),
        proposals={
            source: _score_proposals(main_experiments, source, concepts)
            for source in main_experiments[0].proposals
        },
        tagging=score_tags(pair for experiment in main_experiments for pair in experiment.tags),
        retrieval=[
            row for percent in experiments for row in _iter_retrieval_scores(experiments[percent], percent)
        ],
        error_ratio=_compute_error_ratio(main_experiments),
        feedback=main_experiments[0].feedback,
        segmentation=segmentation,
        tree_metrics=tree_metrics,
    )


def _score_proposals(experiments: Sequence[Experiment], source: str, concepts: Set[str]) -> ConceptScores:
    return score_concepts(
        (proposed & concepts, truth) for e in experiments for proposed, truth in e.proposals[source]
    )


def _iter_retrieval_scores(experiments: Sequence[Experiment], percent: int) -> Iterator[RetrievalScores]:
    for method in experiments[0].results_by_method:
        results = [result for experiment in experiments for result in experiment.results_by_method[method]]
        all_queries = [result.relevance for result in results]
        multi_concept = [result.relevance for result in results if len(result.query.prominent) > 1]
        for depth in DEPTHS:
            yield RetrievalScores(
                method,
                percent,
                depth,
                score_rankings(all_queries, depth),
                score_rankings(multi_concept, depth),
            )


def _compute_error_ratio(experiments: Sequence[Experiment]) -> float | None:
    full_method_errors, whole_image_errors = (
        sum(
            10 - sum(result.relevance[:10])
            for experiment in experiments
            for result in experiment.results_by_method[method]
        )
        for method in (FULL_METHOD, WHOLE_IMAGE)
    )
    return full_method_errors / whole_image_errors if whole_image_errors else None
