"""The distance between a stored region and the query's region.

    distance = (1 - cosine) * (1 + CONFIDENCE_PENALTY * (1 - confidence))

1 - cosine is half the square of the paper's RED, so the mean over an image's concepts ranks like the RED
of the concatenated vectors. The weight demotes regions with uncertain labels, but keeps an exact duplicate
at distance 0. If an image has several regions of a concept, the nearest is used.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segsearch.core.region_vectors import QuantisedVector, RegionIndexes, RegionVectors
from segsearch.core.vectors import Keys

CONFIDENCE_PENALTY = 1.5
_DOT_PRODUCT_BATCH_SIZE = 512

NEAREST_REGION_DTYPE = np.dtype([("label", "<u4"), ("distance", "<f4")])
NearestRegions = NDArray[np.void]
"""An array with dtype `NEAREST_REGION_DTYPE`."""


@dataclass(frozen=True)
class RankingWeights:
    confidence_penalty: float = CONFIDENCE_PENALTY
    whole_image_weight: float = 0.0
    """The fraction of an image's distance that comes from the whole-image vector."""


INSTANCE_WEIGHTS = RankingWeights()
CATEGORY_WEIGHTS = RankingWeights(confidence_penalty=5.0, whole_image_weight=0.25)
"""Weights for automatic concepts and feedback: confidence penalty 5.0, and 25% whole-image distance."""


def compute_confidence_weights(
    confidences: NDArray[np.float32], confidence_penalty: float = CONFIDENCE_PENALTY
) -> NDArray[np.float32]:
    return (1 + confidence_penalty * (1 - confidences)).astype(np.float32, copy=False)


def find_nearest_regions(
    regions: RegionVectors,
    keys: Keys,
    query_vector: QuantisedVector | None,
    confidence_penalty: float = CONFIDENCE_PENALTY,
) -> NearestRegions:
    """Return each image's region nearest to `query_vector`, or its most confident one if that is None."""
    indexes, offsets = regions.get_region_indexes(keys)
    weights = compute_confidence_weights(regions.confidences[indexes], confidence_penalty)
    distances = (
        weights - 1
        if query_vector is None
        else np.maximum(1 - _compute_cosines(regions, indexes, query_vector), 0) * weights
    )
    # Non-negative floats sort like their bit patterns, so one minimum gives both distance and label.
    packed_pairs = (
        distances.astype(np.float32, copy=False).view(np.uint32).astype(np.uint64) << 32
        | regions.labels[indexes]
    )
    return (np.minimum.reduceat(packed_pairs, offsets) if len(indexes) > len(keys) else packed_pairs).view(
        NEAREST_REGION_DTYPE
    )


def _compute_cosines(
    regions: RegionVectors, indexes: RegionIndexes, query_vector: QuantisedVector
) -> NDArray[np.float32]:
    # Sums of small integers are exact in float32, so duplicate images tie on every machine.
    query, cosines = query_vector.astype(np.float32), np.empty(len(indexes), np.float32)
    for start in range(0, len(indexes), _DOT_PRODUCT_BATCH_SIZE):
        batch = slice(start, start + _DOT_PRODUCT_BATCH_SIZE)
        np.dot(regions.get_vectors(indexes[batch]).astype(np.float32), query, out=cosines[batch])
    cosines /= regions.norms[indexes] * max(float(np.sqrt(query @ query)), 1)
    return cosines


def compute_score(distance: float) -> float:
    """Map `distance` to a score in [0, 1]: 1 for an identical region, about 0.5 for an unrelated one."""
    return round(1 / (1 + distance), 5)
