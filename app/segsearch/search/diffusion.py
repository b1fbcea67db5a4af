"""Rerank whole images by diffusion over the query's nearest-neighbour graph.

Images of one scene type form chains of near neighbours, and the query lies at an edge of its chain. Weight
diffuses from the query over the graph, the query is replaced by the weighted mean (query expansion), and
each image's distance is smoothed with its neighbours' distances. No state is kept between searches, so
adds and deletes take effect immediately.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from pyroaring import BitMap

from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, QuantisedVector
from segsearch.core.vectors import Keys, Vectors, l2_normalise, quantise_vector
from segsearch.index.base import Hit, Index, Step
from segsearch.index.distance import compute_score
from segsearch.search.base import RankRequest

GRAPH_SIZE = 256
"""The number of images in the graph."""
NEIGHBOUR_COUNT = 10
"""The number of nearest neighbours that each image is connected to."""
DIFFUSION_ALPHA, DIFFUSION_ITERATIONS = 0.9, 20
"""The fraction of its weight that an image propagates per iteration, and the number of iterations."""
MEAN_SUBTRACTION_WEIGHT = 0.5
"""The fraction of the graph's unweighted mean subtracted from the query, as it is not discriminative."""
SMOOTHING_WEIGHT, SMOOTHING_ITERATIONS = 0.75, 5
"""The fraction of an image's distance taken from its neighbours, and the number of iterations."""
MAX_DISTANCE_RATIO = 2.0
"""The maximum ratio of reranked to original distance, which keeps duplicates and near-duplicates first."""
RERANK_OUTLIER_RATIOS = 1.3, 1.8
"""Reranking fades out as `compute_outlier_ratio` rises through this range: an outlier belongs to no chain.
The range was chosen for whole-image vectors, and does not apply to signatures."""
NEAREST_IMAGE_FACTOR = 0.99
"""The image nearest to the query gets this multiple of the lowest reranked distance, so it stays first."""
PROTECTED_TOP_K = 32
"""Images outside the graph cannot outrank its top k, so most first pages need no second search."""
SIGNATURE_WEIGHT = 0.7
"""The norm of an image's signature when it is concatenated with the image's unit vector."""


def rerank_by_diffusion(rows: Vectors) -> tuple[Vectors, Vectors]:
    """Return the expanded query and the new distance to each image. `rows` are unit vectors, query first."""
    cosines = rows @ rows.T
    affinities = _build_affinity_matrix(cosines)
    degrees = affinities.sum(axis=1) + np.float32(1e-9)

    diffusion_scores, sqrt_degrees = np.zeros(len(rows), np.float32), np.sqrt(degrees)
    for _ in range(DIFFUSION_ITERATIONS):
        diffusion_scores = DIFFUSION_ALPHA * (affinities @ (diffusion_scores / sqrt_degrees)) / sqrt_degrees
        diffusion_scores[0] += 1
    weights = diffusion_scores / np.sqrt(sqrt_degrees)
    weights[0] = weights[1:].max(initial=0) or 1
    expanded_query = l2_normalise((weights / weights.sum() - MEAN_SUBTRACTION_WEIGHT / len(rows)) @ rows)

    distances = base_distances = 1 - rows @ expanded_query
    for _ in range(SMOOTHING_ITERATIONS):
        differences = affinities @ distances - degrees * base_distances
        distances = base_distances + SMOOTHING_WEIGHT * differences / np.maximum(degrees, 1e-3)
    return expanded_query, np.clip(np.minimum(distances, MAX_DISTANCE_RATIO * (1 - cosines[0]))[1:], 0, 2)


def compute_outlier_ratio(vectors: Vectors) -> float:
    """Return the query's mean distance to its neighbours, divided by their mean distance to their own.

    `vectors` are unit vectors, query first. The median ratio is 1.1 on SIFT Flow and VOC2007 trainval, and
    2.0 for synthetic shopper views of a catalogue, which resemble its images less than those do each other.
    """
    query_distances = 1 - vectors[1:] @ vectors[0]
    neighbours = np.argsort(query_distances, kind="stable")[:NEIGHBOUR_COUNT]
    neighbour_distances = np.sort(1 - vectors[1:][neighbours] @ vectors[1:].T)[:, 1 : NEIGHBOUR_COUNT + 1]
    if not neighbour_distances.size:
        return 1.0
    return float(query_distances[neighbours].mean() / max(neighbour_distances.mean(), 1e-6))


def _build_affinity_matrix(cosines: Vectors) -> Vectors:
    """Return the symmetric k-NN affinity matrix. A non-mutual edge has half the weight."""
    cutoff_index = max(len(cosines) - NEIGHBOUR_COUNT - 1, 0)
    cutoffs = np.partition(cosines, cutoff_index, axis=1)[:, cutoff_index, None].clip(0)
    directed_affinities = (cosines >= cutoffs) * cosines
    directed_affinities *= cosines * cosines
    np.fill_diagonal(directed_affinities, 0)
    return np.asarray((directed_affinities + directed_affinities.T) / 2, np.float32)


@dataclass(frozen=True, eq=False)
class WholeImageRanker:
    """One query's distances to whole images, independent of filters and pagination."""

    index: Index
    query_vectors: dict[str, QuantisedVector]
    reranked_distances: dict[int, float] = field(default_factory=dict)
    """The distances of the reranked images by key, nearest first."""
    distance_offset: float = 0.0
    """Added to the other images' distances from `query_vectors`, to put both on the same scale."""
    min_distance: float = 0.0
    """The lower bound on the distance of an image that was not reranked."""
    probed_sub_nodes: tuple[int, ...] = ()
    """The sub-nodes probed to find the images in the graph."""

    @staticmethod
    def with_diffusion(
        index: Index,
        request: RankRequest,
        allowed_keys: BitMap,
        read_signatures: Callable[[Keys], QuantisedVector],
    ) -> WholeImageRanker:
        """Create a reranking ranker. `read_signatures` returns the `RERANK_SIGNATURE` of the given keys."""
        query_vector = request.query_vectors[WHOLE_IMAGE_KEY]
        allowed_keys = allowed_keys & index.get_concept_bitmap(WHOLE_IMAGE_KEY)
        allowed_keys.remove_range(request.max_key + 1, 2**32)
        if not allowed_keys:
            return WholeImageRanker(index, request.query_vectors)
        keys, image_vectors, sub_nodes = index.find_image_neighbours(query_vector, allowed_keys, GRAPH_SIZE)
        rows = vectors = l2_normalise(np.vstack([query_vector, image_vectors]))
        outlier_ratio = 1.0 if request.signature else compute_outlier_ratio(vectors)
        if not (strength := float(np.interp(outlier_ratio, RERANK_OUTLIER_RATIOS, (1, 0)))):
            return WholeImageRanker(index, request.query_vectors)
        if request.rerank_signature is not None:
            signatures = l2_normalise(np.vstack([request.rerank_signature, read_signatures(keys)]))
            rows = l2_normalise(np.hstack([rows, SIGNATURE_WEIGHT * signatures]))
        expanded_query, distances = rerank_by_diffusion(rows)
        expanded_query = l2_normalise(expanded_query[: len(query_vector)])
        expanded_query = l2_normalise(strength * expanded_query + (1 - strength) * vectors[0])
        plain_distances = np.maximum(1 - vectors[1:] @ vectors[0], 0)
        distances = strength * distances + (1 - strength) * plain_distances
        # Compare the vectors, because matrix products round each row differently and duplicates must tie.
        is_nearest = (image_vectors == image_vectors[plain_distances.argmin()]).all(axis=1)
        distances[is_nearest] = NEAREST_IMAGE_FACTOR * distances.min()
        order = np.lexsort((~is_nearest, distances))
        offset = float((distances - 1 + vectors[1:] @ expanded_query).mean())
        reranked_distances = dict(zip(keys[order].tolist(), distances[order].tolist(), strict=True))
        query_vectors = {WHOLE_IMAGE_KEY: quantise_vector(expanded_query)}
        min_distance = float(distances[order[:PROTECTED_TOP_K][-1]])
        return WholeImageRanker(index, query_vectors, reranked_distances, offset, min_distance, sub_nodes)

    def find_nearest(self, allowed_keys: BitMap, limit: int) -> tuple[list[Hit], Step]:
        top_keys = list(islice(filter(allowed_keys.__contains__, self.reranked_distances), limit))
        hits = [Hit(key, compute_score(self.reranked_distances[key]), {}) for key in top_keys]
        probed_sub_nodes = self.probed_sub_nodes
        is_page_final = len(top_keys) == limit and self.reranked_distances[top_keys[-1]] <= self.min_distance
        if not is_page_final and (
            other_keys := (allowed_keys & self.index.get_concept_bitmap(WHOLE_IMAGE_KEY))
            - BitMap(self.reranked_distances)
        ):
            other_hits, step = self.index.find_nearest(
                (WHOLE_IMAGE_KEY,), self.query_vectors, other_keys, limit
            )
            for hit in other_hits:
                distance = max(1 / hit.score - 1 + self.distance_offset, self.min_distance)
                hits.append(Hit(hit.key, compute_score(distance), {}))
            probed_sub_nodes = tuple(dict.fromkeys(probed_sub_nodes + step.sub_nodes))
        hits.sort(key=lambda hit: -hit.score)
        return hits[:limit], Step((WHOLE_IMAGE_KEY,), probed_sub_nodes, len(allowed_keys))
