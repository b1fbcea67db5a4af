"""Candidate regions of a query image, from which the user selects."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from segsearch.core.linear_classifier import LinearClassifier
from segsearch.core.types import OBJECT, Analysis, Box, Region
from segsearch.core.vectors import quantise_vector

MIN_FOCUS_COVERAGE = 0.3
"""A region matches a box if it covers at least this fraction of the focus mask."""
MIN_FRACTION_INSIDE_BOX = 0.6
"""A region also matches a box if at least this fraction of the region is inside the box."""


@dataclass(frozen=True, eq=False)
class Candidate:
    region: Region
    mask: NDArray[np.bool_]


def list_candidates(
    analysis: Analysis, box: Box | None, classifiers: Mapping[str, LinearClassifier]
) -> list[Candidate]:
    """Return the candidates, starting with the focus region or else the most confident concept.

    The first candidate of each concept is its main region.
    """
    detected = find_regions_at_box(analysis, box)
    focused = [Candidate(analysis.focus.region, analysis.focus.mask)] if analysis.focus else []
    taught_candidates = [
        candidate
        for concept, classifier in sorted(classifiers.items())
        for candidate in _relabel_matches(detected, concept, classifier)
        or _relabel_matches(focused, concept, classifier)
    ]
    candidates = [*taught_candidates, *(c for c in detected if not focused or c.region.concept != OBJECT)]
    if focused:
        return [*focused, *candidates]
    confidences = {region.concept: region.confidence for region in get_main_regions(candidates)}
    return sorted(
        candidates,
        key=lambda c: (c.region.concept == OBJECT, -confidences[c.region.concept], c.region.concept),
    )


def find_regions_at_box(analysis: Analysis, box: Box | None) -> list[Candidate]:
    """Return the regions that match `box`, by descending overlap with the focus mask, or all if no box."""
    candidates = [Candidate(region, analysis.labels == n) for n, region in enumerate(analysis.regions, 1)]
    if not (box and analysis.focus):
        return candidates
    focus_mask, box_mask = analysis.focus.mask, _make_box_mask(box, analysis)
    overlapping = (
        c
        for c in candidates
        if c.mask[focus_mask].mean() >= MIN_FOCUS_COVERAGE
        or box_mask[c.mask].mean() >= MIN_FRACTION_INSIDE_BOX
    )
    return sorted(overlapping, key=lambda candidate: -candidate.mask[focus_mask].sum())


def get_main_regions(candidates: Sequence[Candidate]) -> list[Region]:
    regions_by_concept: dict[str, Region] = {}
    for candidate in candidates:
        regions_by_concept.setdefault(candidate.region.concept, candidate.region)
    return list(regions_by_concept.values())


def _relabel_matches(
    candidates: Sequence[Candidate], concept: str, classifier: LinearClassifier
) -> list[Candidate]:
    rows = [quantise_vector(candidate.region.vector) for candidate in candidates]
    vectors = np.array(rows).reshape(-1, classifier.dimensions)
    return [
        replace(candidates[n], region=replace(candidates[n].region, concept=concept, confidence=confidence))
        for n, confidence in sorted(classifier.find_matches(vectors), key=lambda match: -match[1])
    ]


def _make_box_mask(box: Box, analysis: Analysis) -> NDArray[np.bool_]:
    box_mask = np.zeros(analysis.labels.shape, np.bool_)
    x0, y0, x1, y1 = np.multiply(box, box_mask.shape[::-1] * 2) / ((analysis.width, analysis.height) * 2)
    box_mask[math.floor(y0) : math.ceil(y1), math.floor(x0) : math.ceil(x1)] = True
    return box_mask
