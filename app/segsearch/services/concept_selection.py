"""The subject and concepts of a search that requests none: a heuristic, refined by users' confirmations."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from cachetools import TTLCache, cached

from segsearch.core.types import OBJECT, Analysis, ModelInfo, Region
from segsearch.core.vectors import quantise_vector
from segsearch.db.repositories.collections import Collection
from segsearch.db.repositories.concept_statistics import ConceptCounts, ConceptStatisticsRepository
from segsearch.errors import SegsearchError
from segsearch.schemas import SearchOptions
from segsearch.services.candidate_regions import Candidate, get_main_regions
from segsearch.services.query_planner import PERSON, QueryVectors, RelevanceFeedback

MAX_SELECTED_CONCEPTS = 3
CENTRALITY_SIGMA = 0.2
"""The standard deviation of the Gaussian that weights a region's area, as a fraction of the image size."""
SCENERY_SALIENCY, PERSON_SALIENCY = 0.1, 0.5
"""Saliency relative to other objects. A person is often only the hand that holds the subject."""
MIN_NAMED_FRACTION = 0.5
"""The default concept is `object` unless named regions have more than this fraction of the saliency."""
NAMED_FRACTION_EXPONENT = 4
"""Concept weights are multiplied by the named fraction to this power. The saliency constants were chosen on
PASCAL VOC2007 trainval and on synthetic shopper views."""
PRIOR_WEIGHT = 10
"""Weight of the prior, as a number of sessions."""
DEFAULT_CONCEPT_PRIOR = 0.75
"""Prior probability that a user confirms a default concept, and rejects any other concept."""
MIN_DOMINANT_AREA = 0.2
"""Minimum confidence-weighted fraction of the image that a dominant concept covers."""
MIN_SHARED_FRACTION = 0.8
"""After feedback, a concept is selected if at least this fraction of the relevant images contain it."""
FLUSH_INTERVAL_SECONDS = 1.0
STATISTICS_CACHE_SIZE = 1024


def describe_subject(
    vectors: QueryVectors, analysis: Analysis, candidates: Sequence[Candidate], model: ModelInfo
) -> QueryVectors:
    """Return `vectors` with the subject's vector, the default concepts and the concept weights.

    The subject is the mean of the regions, weighted by saliency: large, central objects count most.
    """
    rows, columns = ((np.arange(size) + 0.5) / size - 0.5 for size in analysis.labels.shape)
    centrality = np.exp(-(rows[:, None] ** 2 + columns**2) / (2 * CENTRALITY_SIGMA**2))
    factors = dict.fromkeys(model.scenery, SCENERY_SALIENCY) | {PERSON: PERSON_SALIENCY}
    # A taught concept names an `object` region.
    named_masks = [c.mask for c in candidates if c.region.concept not in (OBJECT, *model.concepts)]
    subject, total_saliency, unnamed_saliency = 1e-9 * analysis.vector, 1e-9, 0.0
    for label, region in enumerate(analysis.regions, 1):
        mask = analysis.labels == label
        saliency = (float(centrality[mask].sum()) + 1e-3) * factors.get(region.concept, 1)
        subject, total_saliency = subject + saliency * region.vector, total_saliency + saliency
        if region.concept == OBJECT and not any(named_mask[mask].any() for named_mask in named_masks):
            unnamed_saliency += saliency
    named_fraction = 1 - unnamed_saliency / total_saliency

    regions = sorted(get_main_regions(candidates), key=lambda region: -region.confidence * region.area**0.25)
    objects = [region for region in regions if region.concept not in (OBJECT, *model.scenery)]
    if objects and named_fraction > MIN_NAMED_FRACTION:
        default_concepts = tuple(region.concept for region in objects[:2])
    elif any(region.concept == OBJECT for region in regions):
        default_concepts = (OBJECT,)
    else:
        default_concepts = tuple(region.concept for region in regions[:MAX_SELECTED_CONCEPTS])
    return replace(
        vectors,
        subject=quantise_vector(subject),
        default_concepts=default_concepts,
        concept_weights={r.concept: r.confidence * named_fraction**NAMED_FRACTION_EXPONENT for r in objects},
    )


def get_dominant_concepts(regions: Sequence[Region]) -> tuple[str, ...]:
    """Return the named concepts that the semantic filter ranks first, by descending area."""
    areas: dict[str, float] = {}
    for region in regions:
        if region.concept != OBJECT:
            areas[region.concept] = areas.get(region.concept, 0) + region.area * region.confidence
    return tuple(sorted((c for c in areas if areas[c] >= MIN_DOMINANT_AREA), key=lambda c: -areas[c]))


class ConceptSelector:
    """Selects concepts from confirmation counts.

    Counts are flushed in the background and cached for a second, so few searches wait for the database.
    """

    def __init__(self, statistics: ConceptStatisticsRepository) -> None:
        self._statistics = statistics
        self._pending_counts: dict[str, tuple[Collection, Counter[str], Counter[str]]] = {}
        self._pending_lock, self._flush_lock = threading.Lock(), threading.Lock()
        cache = TTLCache[object, dict[str, ConceptCounts]](STATISTICS_CACHE_SIZE, FLUSH_INTERVAL_SECONDS)
        cache_by_id = cached(cache, lambda collection: collection.id, threading.Lock())
        self._get_cached_counts = cache_by_id(statistics.get_counts)

    def select_concepts(
        self,
        collection: Collection,
        options: SearchOptions,
        vectors: QueryVectors,
        feedback: RelevanceFeedback,
    ) -> list[str]:
        """Return the concepts for a search that requests none."""
        exclude = options.exclude or ()
        if options.semantic_filter:
            return [concept for concept in vectors.dominant_concepts if concept not in exclude]
        offered = [c for c in dict(vectors.candidates) if c in collection.concepts and c not in exclude]
        if options.method != "regions" or not offered:
            return []
        if vectors.has_focus:
            return [OBJECT]
        relevant_keys = [key for key, is_relevant in feedback.labels.items() if is_relevant]
        shared_concepts = [
            concept
            for concept in offered
            if relevant_keys
            and concept in feedback.regions.keys() - {OBJECT, *collection.model.scenery}
            and np.isin(relevant_keys, feedback.regions[concept].keys).mean() >= MIN_SHARED_FRACTION
        ]
        return shared_concepts or self._select_by_statistics(collection, offered, vectors.default_concepts)

    def _select_by_statistics(
        self, collection: Collection, offered: Sequence[str], default_concepts: Sequence[str]
    ) -> list[str]:
        """Return the concepts with a confirmation probability above 0.5, or else the most probable one."""
        counts = self._get_cached_counts(collection)

        def estimate_probability(concept: str) -> float:
            observed = counts.get(concept, ConceptCounts())
            prior = DEFAULT_CONCEPT_PRIOR if concept in default_concepts else 1 - DEFAULT_CONCEPT_PRIOR
            return (observed.confirmed + PRIOR_WEIGHT * prior) / (observed.offered + PRIOR_WEIGHT)

        defaults_first = dict.fromkeys([*(c for c in default_concepts if c in offered), *offered])
        ranked = sorted(defaults_first, key=estimate_probability, reverse=True)
        return [c for c in ranked[:MAX_SELECTED_CONCEPTS] if estimate_probability(c) > 0.5] or ranked[:1]

    def record_confirmation(self, collection: Collection, offered: set[str], confirmed: set[str]) -> None:
        with self._pending_lock:
            if not self._pending_counts:
                timer = threading.Timer(FLUSH_INTERVAL_SECONDS, self.flush_counts)
                timer.daemon = True
                timer.start()
            _, offered_counts, confirmed_counts = self._pending_counts.setdefault(
                collection.id, (collection, Counter(), Counter())
            )
            offered_counts.update(offered)
            confirmed_counts.update(offered & confirmed)

    def flush_counts(self) -> None:
        with self._flush_lock:
            with self._pending_lock:
                pending_counts, self._pending_counts = self._pending_counts, {}
            for collection, offered, confirmed in pending_counts.values():
                increments = {name: ConceptCounts(offered[name], confirmed[name]) for name in offered}
                # The collection was deleted or the database is down. Losing a second of counts is harmless.
                with suppress(SegsearchError):
                    self._statistics.increment_counts(collection, increments)
            self._get_cached_counts.cache_clear()
