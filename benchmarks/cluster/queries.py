"""Benchmark queries with their exact ten nearest neighbours, computed by exhaustive search."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.scale.baselines import compute_recall
from benchmarks.scale.serving import prepare_search
from benchmarks.scale.synthesis import Query, sample_queries
from benchmarks.scale.texts import list_text_queries, search_texts_exactly
from segsearch.core.region_vectors import UNIVERSAL_CONCEPTS, WHOLE_IMAGE_KEY, RegionVectors
from segsearch.core.types import Analysis
from segsearch.core.vectors import intersect_keys, quantise_vector
from segsearch.index.distance import find_nearest_regions
from segsearch.schemas import SearchOptions
from segsearch.services.container import Services
from segsearch.vision.registry import DEFAULT_MODEL

FILTER_FRACTIONS = 0.5, 0.1, 0.03, None
"""Fractions of images that pass the metadata filter. None excludes the top co-occurring concept instead."""


@dataclass(frozen=True)
class GroundTruthQuery:
    analysis: Analysis | None
    """None for a text query."""
    options: SearchOptions
    expected_keys: list[int]


def sample_ground_truth_queries(
    held_out: Sequence[Analysis], regions_by_concept: dict[str, RegionVectors], query_count: int
) -> dict[str, list[GroundTruthQuery]]:
    mixed, rare = sample_queries(held_out, regions_by_concept, query_count)
    filtered = (
        _compute_ground_truth(regions_by_concept, query, FILTER_FRACTIONS[n % len(FILTER_FRACTIONS)])
        for n, query in enumerate(mixed)
    )
    return {
        "rare": [_compute_ground_truth(regions_by_concept, query, 1) for query in rare],
        "filtered": [query for query in filtered if query.expected_keys],
        "mixed": [_compute_ground_truth(regions_by_concept, query, 1) for query in mixed],
    } | {
        name: [
            GroundTruthQuery(None, *pair)
            for pair in zip(
                queries, search_texts_exactly(regions_by_concept, DEFAULT_MODEL, queries), strict=True
            )
        ]
        for name, queries in list_text_queries(DEFAULT_MODEL).items()
    }


def measure_queries(
    services: Services, queries_by_type: dict[str, list[GroundTruthQuery]]
) -> dict[str, float]:
    """Return recall, and confirm latency without the gateway's HTTP. `recall_at_10` is the worst type's."""
    recalls, latency_metrics = {}, {}
    for query_type, queries in queries_by_type.items():
        query_recalls, latencies_ms = [], []
        for query in queries:
            search, start = prepare_search(services, query.analysis, query.options), time.perf_counter()
            page = search()
            latencies_ms.append((time.perf_counter() - start) * 1000)
            query_recalls.append(
                compute_recall([result.record.key for result in page.results], query.expected_keys)
            )
        recalls[f"recall_at_10_{query_type}"] = round(float(np.mean(query_recalls)), 4)
        for percentile in 50, 95:
            latency_metrics[f"p{percentile}_ms_{query_type}"] = round(
                float(np.percentile(latencies_ms, percentile)), 1
            )
    return {"recall_at_10": min(recalls.values()), **recalls, **latency_metrics}


def _compute_ground_truth(
    regions_by_concept: dict[str, RegionVectors], query: Query, fraction: float | None
) -> GroundTruthQuery:
    keys, exclude, conditions = intersect_keys(regions_by_concept, query.concepts), [], {}
    if fraction is None:
        other_concepts = sorted(regions_by_concept.keys() - {*UNIVERSAL_CONCEPTS, *query.concepts})
        exclude = [max(other_concepts, key=lambda other: np.isin(keys, regions_by_concept[other].keys).sum())]
        keys = np.setdiff1d(keys, regions_by_concept[exclude[0]].keys)
    elif fraction < 1:
        max_key = int(fraction * len(regions_by_concept[WHOLE_IMAGE_KEY].keys))
        keys, conditions = keys[keys <= max_key], {"number": {"lte": max_key}}
    vectors = {region.concept: quantise_vector(region.vector) for region in reversed(query.analysis.regions)}
    distances = sum(
        find_nearest_regions(regions_by_concept[c], keys, vectors[c])["distance"] for c in query.concepts
    )
    options = SearchOptions(
        concepts=query.concepts, exclude=exclude, filter=conditions, strict=True, limit=10
    )
    return GroundTruthQuery(query.analysis, options, keys[np.argsort(distances, kind="stable")[:10]].tolist())
