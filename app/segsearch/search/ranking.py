"""Ranking of a collection's images for one `RankRequest`.

Requested concepts define tiers: images that contain more of them rank first (step f of the paper). Within a
tier, images are ranked by their regions or as whole images. Automatically selected concepts define no tiers:

    distance = (whole-image distance + subject distance) / 2 * (1 + sum of weight * (1 - confidence))

The sum is over the query's concepts, and the confidence is 0 in an image that lacks the concept. The score
of any ranking is then multiplied by the probability that the image matches each text vector.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from pyroaring import BitMap

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, QuantisedVector
from segsearch.core.types import OBJECT, REGION_TEXT_SCALE
from segsearch.core.vectors import Combination, Keys, l2_normalise, quantise_vector
from segsearch.index.base import Hit, Index, Step, to_bitmap, to_key_array
from segsearch.index.distance import NEAREST_REGION_DTYPE, NearestRegions, compute_score
from segsearch.index.probing import IMAGE_EFFORT, TEXT_EFFORT, ProbeEffort
from segsearch.search.base import Ranking, RankRequest
from segsearch.search.diffusion import GRAPH_SIZE, WholeImageRanker, compute_outlier_ratio

MAX_SUBJECT_DISTANCE_RATIO = 2.0
"""The subject distance is at most this multiple of the whole-image distance, so a copy has distance 0."""
EVIDENCE_OUTLIER_RATIOS, EVIDENCE_SCALES = (1.2, 1.5), (4.0, 0.4)
"""The factor on concept weights falls between these values as `compute_outlier_ratio` rises: the segmenter's
labels disagree between a shopper's image and a catalogue image of one product. Chosen on PASCAL VOC2007
trainval and on synthetic shopper views."""
TEXT_MATCH_COSINE, TEXT_MATCH_SLOPE = 0.072, 92.0
"""The midpoint and slope of the logistic function from a text's cosine to the probability of a match. Fitted
for `siglip2-base` on COCO training images."""
IMAGES_PER_EXTRA_CANDIDATE, MIN_EXTRA_CANDIDATES, MAX_EXTRA_CANDIDATES = 200, 100, 1000
"""If a score has several terms, each shortlist is deeper by this many images. Among a million regions,
recall@10 for two phrases is 0.86 with 100 and 0.99 with 1,000."""
MAX_RESCORED_TEXT_MATCHES = 600
"""The number of best text matches that are also compared with the query image or concepts."""

KeysByCombination = dict[Combination, BitMap]


@dataclass(frozen=True, eq=False)
class ImageRanker:
    index: Index
    whole_image_ranker: WholeImageRanker
    request: RankRequest

    def rank_images(self, filters: list[BitMap]) -> Ranking:
        """Return the best hits. `filters` has the matching keys of each of `request.conditions`."""
        request = self.request
        allowed_keys = BitMap.intersection(self._visible_keys, *filters) - BitMap(request.skipped_keys)
        for concept in request.exclude:
            allowed_keys -= self.index.get_concept_bitmap(concept)

        is_tiered = request.concept_weights is None or request.min_matched_concepts
        concepts = request.concepts if is_tiered else ()
        rank_group = self._rank_by_text if request.text_vectors else self._rank_by_image
        hits: list[Hit] = []
        path: list[Step] = []
        tiers = self._iter_tiers(concepts, allowed_keys)
        for groups in islice(tiers, len(concepts) - request.min_matched_concepts + 1):
            remaining_count = request.limit - len(hits)
            tier_hits = [
                hit
                for matched_concepts, keys in groups.items()
                if keys
                for hit in rank_group(matched_concepts, keys, remaining_count, path)
                if hit.score >= request.min_score
            ]
            hits += sorted(tier_hits, key=lambda hit: -hit.score)[:remaining_count]
            if len(hits) == request.limit:
                break
        return Ranking(tuple(hits), tuple(path))

    @cached_property
    def _visible_keys(self) -> BitMap:
        keys = self.index.get_concept_bitmap(WHOLE_IMAGE_KEY).copy()
        keys.remove_range(self.request.max_key + 1, 2**32)
        return keys

    @cached_property
    def _neighbourhood(self) -> tuple[BitMap, float]:
        """The query's nearest whole images and its outlier ratio, independent of filters and pagination."""
        query_vector = self.request.query_vectors[WHOLE_IMAGE_KEY]
        keys, vectors, _ = self.index.find_image_neighbours(query_vector, self._visible_keys, GRAPH_SIZE)
        return to_bitmap(keys), compute_outlier_ratio(l2_normalise(np.vstack([query_vector, vectors])))

    def _iter_tiers(self, concepts: Combination, allowed_keys: BitMap) -> Iterator[KeysByCombination]:
        """Yield one tier per number of matched concepts, most first, each grouped by the concepts matched."""
        full_match_keys = self._filter_by_concepts(allowed_keys, concepts)
        yield {concepts: full_match_keys}

        # Splitting by one concept at a time creates only the non-empty groups, not all 2^n.
        groups: KeysByCombination = {(): allowed_keys - full_match_keys}
        for concept in concepts:
            concept_keys = self.index.get_concept_bitmap(concept)
            groups = {
                matched_concepts: key_subset
                for prefix, keys in groups.items()
                for matched_concepts, key_subset in (
                    ((*prefix, concept), keys & concept_keys),
                    (prefix, keys - concept_keys),
                )
                if key_subset
            }
        for match_count in reversed(range(len(concepts))):
            yield {matched: keys for matched, keys in groups.items() if len(matched) == match_count}

    def _rank_by_image(self, concepts: Combination, keys: BitMap, limit: int, path: list[Step]) -> list[Hit]:
        """Return the best `limit` of `keys`, which all contain `concepts`, and append to `path`."""
        request = self.request
        if request.concept_weights is not None:
            return self._rank_by_subject(request.concept_weights, keys, limit, path)
        if concepts and not request.compare_whole_images:
            hits, step = self.index.find_nearest(
                concepts, request.query_vectors, keys, limit, request.weights
            )
        else:
            hits, step = self.whole_image_ranker.find_nearest(keys, limit)
            hits = [
                replace(hit, matches={c: (label, hit.score) for c, (label, _) in hit.matches.items()})
                for hit in self._add_matches(hits, concepts, {})
            ]
        path.append(step)
        return hits

    def _rank_by_subject(
        self, concept_weights: Mapping[str, float], allowed_keys: BitMap, limit: int, path: list[Step]
    ) -> list[Hit]:
        concepts, vectors = self.request.concepts, self.request.query_vectors
        neighbour_keys, outlier_ratio = self._neighbourhood
        shortlist = neighbour_keys & allowed_keys
        has_enough_neighbours = len(shortlist) >= 2 * limit
        if concept_weights.keys() & concepts:
            full_match_keys = self._filter_by_concepts(allowed_keys, concepts)
            shortlist |= self._select_shortlist(concepts, vectors, full_match_keys, limit, path)
            if len(full_match_keys & neighbour_keys) < 2 * limit and not full_match_keys <= shortlist:
                shortlist |= self._select_shortlist((WHOLE_IMAGE_KEY,), vectors, full_match_keys, limit, path)
        shortlist |= self._select_shortlist((OBJECT,), vectors, allowed_keys, limit, path)
        if not has_enough_neighbours:
            shortlist |= self._select_shortlist((WHOLE_IMAGE_KEY,), vectors, allowed_keys, limit, path)

        keys = to_key_array(shortlist)
        whole_distances = self._find_regions(WHOLE_IMAGE_KEY, vectors[WHOLE_IMAGE_KEY], keys)["distance"]
        subject_distances = self._find_regions(OBJECT, vectors[OBJECT], keys, whole_distances)["distance"]
        subject_distances = np.minimum(subject_distances, MAX_SUBJECT_DISTANCE_RATIO * whole_distances)
        # Without a query vector, a region's distance is 1 - confidence.
        penalties = sum(
            weight * self._find_regions(concept, None, keys, confidence_penalty=1)["distance"]
            for concept, weight in concept_weights.items()
        )
        scale = np.interp(outlier_ratio, EVIDENCE_OUTLIER_RATIOS, EVIDENCE_SCALES)
        distances = (whole_distances + subject_distances) / 2 * (1 + scale * penalties)
        top_indexes = np.argsort(distances, kind="stable")[:limit]
        hits = [Hit(keys.item(n), compute_score(distances.item(n)), {}) for n in top_indexes]
        return self._add_matches(hits, concepts, vectors)

    def _rank_by_text(
        self, concepts: Combination, allowed_keys: BitMap, limit: int, path: list[Step]
    ) -> list[Hit]:
        request, text_vectors = self.request, self.request.text_vectors
        has_image_score, depth = bool(concepts or request.query_vectors), limit
        if has_image_score or request.phrase_vectors:
            extra_count = len(allowed_keys) // IMAGES_PER_EXTRA_CANDIDATE
            depth += min(max(extra_count, MIN_EXTRA_CANDIDATES), MAX_EXTRA_CANDIDATES)
        # An image that matches all of the texts is near their mean, even if it is not nearest to any one.
        mean_vector = quantise_vector(l2_normalise(np.array(text_vectors)).sum(axis=0))
        shortlist, nearest_keys = BitMap(), BitMap()
        for node, vector in (WHOLE_IMAGE_KEY, mean_vector), *((OBJECT, v) for v in request.phrase_vectors):
            shortlist |= self._select_shortlist(
                (node,), {node: vector}, allowed_keys, depth, path, TEXT_EFFORT
            )
        if request.query_vectors:
            nearest_hits = self._rank_by_image(concepts, allowed_keys, limit + MIN_EXTRA_CANDIDATES, path)
            nearest_keys.update(hit.key for hit in nearest_hits)

        keys = to_key_array(shortlist | nearest_keys)
        labels, log_probabilities = self._match_texts(keys)
        log_scores = log_probabilities.sum(axis=0)
        hits_by_key: dict[int, Hit] = {}
        if has_image_score:
            best_indexes = np.argsort(-log_scores, kind="stable")[: max(limit, MAX_RESCORED_TEXT_MATCHES)]
            best_keys = nearest_keys | to_bitmap(keys[best_indexes])
            hits_by_key = {h.key: h for h in self._rank_by_image(concepts, best_keys, len(best_keys), [])}
            log_scores += [math.log(hits_by_key[k].score) if k in hits_by_key else -math.inf for k in keys]
        scores, phrase_scores = np.exp(log_scores).round(5), np.exp(log_probabilities).round(5)
        phrase_rows = range(len(request.phrase_vectors))
        return [
            Hit(
                keys.item(n),
                scores.item(n),
                hits_by_key[keys[n]].matches if has_image_score else {},
                tuple((labels.item(row, n), phrase_scores.item(row, n)) for row in phrase_rows),
            )
            for n in np.argsort(-log_scores, kind="stable")[:limit]
            if log_scores[n] > -math.inf
        ]

    def _match_texts(self, keys: Keys) -> tuple[NDArray[np.uint32], NDArray[np.float64]]:
        """Return the best region's label and the log-probability of a match, with a row per text vector."""
        rows = []
        for index, vector in enumerate(self.request.text_vectors):
            matches = self._find_regions(WHOLE_IMAGE_KEY, vector, keys)
            if index < len(self.request.phrase_vectors):
                whole_cosines = 1 - matches["distance"]
                matches = self._find_regions(OBJECT, vector, keys, 1 - REGION_TEXT_SCALE * whole_cosines)
                matches["distance"] = 1 - (whole_cosines + (1 - matches["distance"]) / REGION_TEXT_SCALE) / 2
            rows.append(matches)
        matches = np.stack(rows)
        cosines = 1 - matches["distance"].astype(np.float64)
        return matches["label"], -np.logaddexp(0, TEXT_MATCH_SLOPE * (TEXT_MATCH_COSINE - cosines))

    def _add_matches(
        self, hits: list[Hit], concepts: Combination, query_vectors: Mapping[str, QuantisedVector]
    ) -> list[Hit]:
        """Return `hits` with the nearest region of each of `concepts` that their images contain."""
        matches: dict[int, dict[str, tuple[int, float]]] = {hit.key: {} for hit in hits}
        for concept in concepts:
            if len(keys := to_key_array(self._filter_by_concepts(BitMap(matches), (concept,)))):
                [regions] = self.index.compute_distances((concept,), query_vectors, keys).tolist()
                for key, (label, distance) in zip(keys.tolist(), regions, strict=True):
                    matches[key][concept] = label, compute_score(distance)
        return [replace(hit, matches=matches[hit.key]) for hit in hits]

    def _filter_by_concepts(self, keys: BitMap, concepts: Combination) -> BitMap:
        return BitMap.intersection(keys, *map(self.index.get_concept_bitmap, concepts))

    def _select_shortlist(
        self,
        node: Combination,
        query_vectors: Mapping[str, QuantisedVector],
        allowed_keys: BitMap,
        limit: int,
        path: list[Step],
        effort: ProbeEffort = IMAGE_EFFORT,
    ) -> BitMap:
        if not (node_keys := self._filter_by_concepts(allowed_keys, node)):
            return node_keys
        keys, probed_sub_nodes = self.index.select_shortlist(node, query_vectors, node_keys, limit, effort)
        path.append(Step(node, probed_sub_nodes, len(node_keys)))
        return to_bitmap(keys)

    def _find_regions(
        self,
        concept: str,
        query_vector: QuantisedVector | None,
        keys: Keys,
        default_distances: NDArray[np.float32] | float = 1.0,
        confidence_penalty: float = 0.0,
    ) -> NearestRegions:
        """Return each image's nearest region of `concept`, or label 0 and its default distance."""
        regions = np.zeros(len(keys), NEAREST_REGION_DTYPE)
        regions["distance"] = default_distances
        if len(concept_keys := to_key_array(self._filter_by_concepts(to_bitmap(keys), (concept,)))):
            query_vectors = {} if query_vector is None else {concept: query_vector}
            [regions[keys.searchsorted(concept_keys)]] = self.index.compute_distances(
                (concept,), query_vectors, concept_keys, confidence_penalty
            )
        return regions
