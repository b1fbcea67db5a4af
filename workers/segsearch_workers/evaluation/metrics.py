"""Metrics for rankings, proposed concepts, suggested tags and boxes."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from statistics import fmean, harmonic_mean

import numpy as np
from numpy.typing import NDArray

from segsearch.core.types import Box
from segsearch_workers.datasets.ground_truth import GroundTruth

Relevance = Sequence[bool] | NDArray[np.bool_]
"""Relevance of each result of a query, in rank order."""


@dataclass(frozen=True)
class RankingScores:
    queries: int
    map: float
    precision: float


@dataclass(frozen=True)
class ConceptScores:
    """A fraction is None if its denominator is 0."""

    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class TagScores:
    precision: float
    recall: float
    f1: float


def compute_average_precision(relevance: Relevance, depth: int) -> float:
    """Return the mean precision at the relevant ranks up to `depth`, or 0 if there are none.

    A single relevant result at rank 1 scores 1, so read this together with `compute_precision`.
    """
    ranks = np.flatnonzero(relevance[:depth]) + 1
    return float((np.arange(1, len(ranks) + 1) / ranks).mean()) if len(ranks) else 0.0


def compute_precision(relevance: Relevance, depth: int) -> float:
    """Return the relevant fraction of the first `depth` ranks. A missing result is irrelevant."""
    return int(np.count_nonzero(relevance[:depth])) / depth


def score_rankings(rankings: Sequence[Relevance], depth: int) -> RankingScores | None:
    """Return MAP (Eq. 16) and mean precision at `depth`, or None if `rankings` is empty."""
    if not rankings:
        return None
    return RankingScores(
        len(rankings),
        fmean(compute_average_precision(relevance, depth) for relevance in rankings),
        fmean(compute_precision(relevance, depth) for relevance in rankings),
    )


def score_concepts(predictions: Iterable[tuple[Set[str], GroundTruth]]) -> ConceptScores:
    """Return micro-averaged precision and recall, ignoring concepts that are labelled difficult."""
    true_positives = false_positives = false_negatives = 0
    for predicted, truth in predictions:
        true_positives += len(predicted & truth.prominent)
        false_positives += len(predicted - truth.present)
        false_negatives += len(truth.prominent - predicted)
    return ConceptScores(
        true_positives / (true_positives + false_positives) if true_positives + false_positives else None,
        true_positives / (true_positives + false_negatives) if true_positives + false_negatives else None,
    )


def score_tags(suggestions: Iterable[tuple[Set[str], GroundTruth]]) -> TagScores:
    """Score tags as `score_concepts` does. All scores are 0 without suggestions or true tags."""
    scores = score_concepts(suggestions)
    precision_and_recall = scores.precision or 0.0, scores.recall or 0.0
    return TagScores(*precision_and_recall, float(harmonic_mean(precision_and_recall)))


def compute_box_iou(box: Box, other_box: Box) -> float:
    """Return the intersection over union of two boxes."""
    intersection = compute_intersection_area(box, other_box)
    area_sum = compute_intersection_area(box, box) + compute_intersection_area(other_box, other_box)
    return intersection / max(area_sum - intersection, 1)


def compute_intersection_area(box: Box, other_box: Box) -> int:
    width = min(box[2], other_box[2]) - max(box[0], other_box[0])
    height = min(box[3], other_box[3]) - max(box[1], other_box[1])
    return max(width, 0) * max(height, 0)
