"""Leave-one-out evaluation of whole-image search on category directories, as in Ouni et al. (2021)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray
from sklearn.metrics import confusion_matrix, roc_auc_score, roc_curve
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.svm import LinearSVC

from segsearch.core.search_methods import SIGNATURES, Features
from segsearch.core.types import Analysis, Vector
from segsearch.core.vectors import quantise_vector
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.errors import InvalidRequest
from segsearch.schemas import SearchOptions
from segsearch.services.concept_selection import get_dominant_concepts
from segsearch.services.pagination import Cursor
from segsearch.services.query_planner import QueryVectors, RelevanceFeedback, build_rank_request
from segsearch.services.signatures import import_opencv_backend
from segsearch_workers.datasets.ground_truth import EMPTY_BOX, GroundTruth, sample_evenly
from segsearch_workers.evaluation import EvaluationContext
from segsearch_workers.evaluation.analysis_cache import CachedAnalyser
from segsearch_workers.evaluation.metrics import (
    TagScores,
    compute_average_precision,
    compute_precision,
    score_tags,
)
from segsearch_workers.evaluation.temporary_collection import TemporaryCollection, open_temporary_collection

MAX_QUERIES = 1000
SAMPLE_QUERY_COUNT = 5
SAMPLE_RESULT_COUNT = 8
DEPTHS = (1, 5, *range(10, 101, 10))
SVM_FOLD_COUNT = 5
FALSE_POSITIVE_RATES = (0, *np.geomspace(0.001, 1, 31).round(5).tolist())
"""Points at which each ROC curve is sampled."""


@dataclass(frozen=True)
class SearchVariant:
    """The fields of `POST /search` that the evaluation varies."""

    method: str
    semantic_filter: bool = False
    rerank: bool = True


SEARCH_VARIANTS = [
    SearchVariant(method, semantic_filter, rerank)
    for method, rerank, semantic_filter in product(("whole", *SIGNATURES), (True, False), (False, True))
]


@dataclass(frozen=True)
class MeanScores:
    map: float
    p_at_20: float
    p_at_100: float


class VariantScores(Struct, frozen=True):
    variant: SearchVariant = field(name="way")
    overall: MeanScores
    categories: dict[str, MeanScores]
    precision: list[float]
    """Precision at each of `DEPTHS`."""


@dataclass(frozen=True)
class ClassificationScores:
    categories: list[str]
    accuracy: float
    confusion: list[list[int]]
    """Rows are true categories; columns are predicted categories."""
    auc: list[float]
    roc: list[list[float]]
    """One-vs-rest true positive rate of each category at each of `FALSE_POSITIVE_RATES`."""


@dataclass(frozen=True)
class SampleQuery:
    query: str
    results: dict[str, list[tuple[str, bool]]]
    """For each method, the path and relevance of the top results."""


class WholeImageReport(Struct, frozen=True):
    model: str
    features: Features
    image_count: int = field(name="photos")
    query_count: int = field(name="queries")
    skip_reasons: list[str] = field(name="left_out")
    retrieval: list[VariantScores]
    svm: ClassificationScores
    tagging: TagScores
    """Each image's category is its only tag."""
    samples: list[SampleQuery]


def evaluate_whole_image_search(
    context: EvaluationContext, category_by_path: Mapping[Path, str], features: Features
) -> WholeImageReport:
    if features.non_default_methods:
        import_opencv_backend()
    analyser = CachedAnalyser.from_context(context)
    model_name = analyser.model.info.name

    def try_analyse(path: Path) -> Analysis | str:
        try:
            analysis = analyser.analyse_image(path)
            return replace(
                analysis,
                signatures=analysis.signatures | analyser.compute_signatures(path, analysis, features),
            )
        except (InvalidRequest, OSError) as error:
            return str(error)

    outcomes = context.map_with_progress("Analysing", try_analyse, category_by_path)
    analyses, skip_reasons = _filter_usable_images(
        dict(zip(category_by_path, outcomes, strict=True)), category_by_path
    )
    categories, analysis_list = [category_by_path[path] for path in analyses], list(analyses.values())
    labels, query_indexes = np.array(categories), sample_evenly(range(len(analyses)), MAX_QUERIES)

    tags = {path: [category_by_path[path]] for path in analyses}
    with open_temporary_collection(model_name, analyses, with_tree=False, tags=tags) as collection:
        retrieval = []
        for variant in context.progress.track(SEARCH_VARIANTS, description="Searching"):
            query_scores = [
                score_ranking(
                    labels[rank_other_images(collection, n, analysis_list[n], variant)] == labels[n]
                )
                for n in query_indexes
            ]
            retrieval.append(_summarise_scores(variant, query_scores, [categories[n] for n in query_indexes]))
        truths = {n: frozenset([categories[n]]) for n in query_indexes}
        tagging = score_tags(
            (
                collection.suggest_tags(str(n)),
                GroundTruth(collection.paths[n], true_tags, true_tags, EMPTY_BOX),
            )
            for n, true_tags in truths.items()
        )
        samples = [
            _build_sample_query(collection, n, analysis_list[n], categories)
            for n in sample_evenly(query_indexes, SAMPLE_QUERY_COUNT)
        ]
    svm = cross_validate_svm([analysis.signatures["bosp"] for analysis in analysis_list], categories)
    return WholeImageReport(
        model_name,
        features,
        len(analyses),
        len(query_indexes),
        skip_reasons,
        retrieval,
        svm,
        tagging,
        samples,
    )


def _filter_usable_images(
    outcomes: Mapping[Path, Analysis | str], category_by_path: Mapping[Path, str]
) -> tuple[dict[Path, Analysis], list[str]]:
    readable = {path: analysis for path, analysis in outcomes.items() if isinstance(analysis, Analysis)}
    category_sizes = Counter(category_by_path[path] for path in readable)
    usable = {
        path: analysis for path, analysis in readable.items() if category_sizes[category_by_path[path]] > 1
    }
    if len({category_by_path[path] for path in usable}) < 2:
        raise InvalidRequest("The dataset needs at least 2 categories with 2 readable images each.")
    singleton_reasons = [
        f"{path}: Its category has no other image." for path in readable if path not in usable
    ]
    return usable, [*(reason for reason in outcomes.values() if isinstance(reason, str)), *singleton_reasons]


def _build_sample_query(
    collection: TemporaryCollection, query_index: int, analysis: Analysis, categories: Sequence[str]
) -> SampleQuery:
    results = {
        variant.method: [
            (str(collection.paths[n]), categories[n] == categories[query_index])
            for n in rank_other_images(collection, query_index, analysis, variant)[:SAMPLE_RESULT_COUNT]
        ]
        for variant in SEARCH_VARIANTS
        if variant == SearchVariant(variant.method)
    }
    return SampleQuery(str(collection.paths[query_index]), results)


def rank_other_images(
    temporary_collection: TemporaryCollection, query_index: int, analysis: Analysis, variant: SearchVariant
) -> list[int]:
    """Return the other images' indexes in `POST /search` order, without the slow read of their records."""
    services, options = temporary_collection.services, SearchOptions(**vars(variant))
    collection, feedback = services.repositories.collections.get(DEFAULT_COLLECTION), RelevanceFeedback()
    vectors = QueryVectors(
        image=quantise_vector(analysis.vector),
        signatures={name: quantise_vector(signature) for name, signature in analysis.signatures.items()},
        dominant_concepts=get_dominant_concepts(analysis.regions),
        key=query_index + 1,  # Keys of a new collection start at 1.
    )
    concepts = services.search_service.concept_selector.select_concepts(
        collection, options, vectors, feedback
    )
    cursor, limit = Cursor.from_search(None, concepts, collection), len(temporary_collection.paths)
    signature_name = variant.method if variant.method in SIGNATURES else None
    request = build_rank_request(options, vectors, feedback, cursor, limit, signature_name)
    return [hit.key - 1 for hit in services.search.rank_images(collection, request).hits]


def score_ranking(relevance: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return a full ranking's average precision, followed by its precision at each of `DEPTHS`."""
    average_precision = compute_average_precision(relevance, len(relevance))
    return np.array([average_precision, *(compute_precision(relevance, depth) for depth in DEPTHS)])


def _summarise_scores(
    variant: SearchVariant, query_scores: Sequence[NDArray[np.float64]], categories: Sequence[str]
) -> VariantScores:
    """Average `query_scores` overall and by category. `categories` has one entry for each query."""
    rows, names = np.array(query_scores), np.array(categories)
    scores_by_category = {name: _average_scores(rows[names == name]) for name in dict.fromkeys(categories)}
    return VariantScores(variant, _average_scores(rows), scores_by_category, rows.mean(axis=0)[1:].tolist())


def _average_scores(rows: NDArray[np.float64]) -> MeanScores:
    average_precision, *precision = rows.mean(axis=0).tolist()
    return MeanScores(average_precision, precision[DEPTHS.index(20)], precision[DEPTHS.index(100)])


def cross_validate_svm(signatures: Sequence[Vector], categories: Sequence[str]) -> ClassificationScores:
    """Return cross-validated scores. Every category must have at least two images."""
    names, labels = np.unique(categories, return_inverse=True)
    folds = StratifiedKFold(min(SVM_FOLD_COUNT, *Counter(categories).values()), shuffle=True, random_state=0)
    svm = LinearSVC(C=10, dual=False)
    margins = cross_val_predict(svm, np.array(signatures), labels, cv=folds, method="decision_function")
    if margins.ndim == 1:
        margins = np.stack([-margins, margins], axis=1)
    predicted, auc_scores, curves = margins.argmax(axis=1), [], []
    for index, margin in enumerate(margins.T):
        fpr, tpr, _ = roc_curve(labels == index, margin, drop_intermediate=False)
        auc_scores.append(float(roc_auc_score(labels == index, margin)))
        curves.append(tpr[fpr.searchsorted(FALSE_POSITIVE_RATES, "right") - 1].tolist())
    confusion = confusion_matrix(labels, predicted).tolist()
    return ClassificationScores(
        names.tolist(), float((predicted == labels).mean()), confusion, auc_scores, curves
    )
