"""The three signatures of Ouni et al. (2021), each as one indexable unit vector.

`probabilities` has shape (classes, rows, columns). `points` has (x, y) rows in 0..1.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from PIL import Image

from segsearch.core.types import Region, Vector
from segsearch.core.vectors import l2_normalise
from segsearch.vision.mask_ops import reduce_3x3
from segsearch.vision.preprocessing import Floats

FRACTION_EXPONENT = 0.2
"""Class fractions are raised to this power, so that large regions do not dominate small objects."""
PATCH_FLIP_FRACTION = 0.15
"""Patch features are discriminative alone, so those with different labels keep half their similarity."""
DETECTION_SIDE = 128
MAX_CORNERS = 256
MIN_RELATIVE_RESPONSE = 0.01
"""Minimum corner response, as a fraction of the image's strongest response."""


def compute_default_signatures(
    image: Image.Image, probabilities: Floats, regions: Sequence[Region], patch_means: Floats
) -> dict[str, Vector]:
    """`patch_means` has the mean patch feature of the whole image, then that of each region."""
    areas: dict[str, float] = {}
    sums: dict[str, Vector] = {}
    for region, mean in zip(regions, patch_means[1:], strict=True):
        areas[region.concept] = areas.get(region.concept, 0) + region.area
        sums[region.concept] = sums.get(region.concept, 0) + region.area * mean
    words = {
        concept: areas[concept] ** FRACTION_EXPONENT * l2_normalise(total) for concept, total in sums.items()
    }
    return {
        "bosp": compute_bosp(probabilities),
        "bosl": compute_bosl(probabilities, detect_corners(image)),
        "bosw": compute_bosw(words, PATCH_FLIP_FRACTION) if words else patch_means[0],
    }


def compute_bosp(probabilities: Floats) -> Vector:
    """Return the bag of semantic proportions (BoSP): each class's fraction of the pixels."""
    return l2_normalise(probabilities.reshape(len(probabilities), -1).mean(axis=1) ** FRACTION_EXPONENT)


def compute_bosl(probabilities: Floats, points: Floats) -> Vector:
    """Return the bag of semantic labels (BoSL): each class's fraction of `points`, or BoSP if empty."""
    return compute_bosp(sample_probabilities(probabilities, points) if len(points) else probabilities)


def compute_bosw(words: Mapping[str, Vector], flip_fraction: float = 0.5) -> Vector:
    """Return the bag of semantic words (BoSW) from the mean descriptor of each present class.

    The paper's matrix has one row per class. Here each class flips the signs of its own `flip_fraction` of
    the dimensions, and the rows are summed. Rows of one class keep their dot product. Rows of two classes
    keep (1 - 2 * flip_fraction)² of theirs on average, which is zero at 0.5, as in the matrix.
    """
    return l2_normalise(
        np.sum(
            [word * _generate_signs(name, len(word), flip_fraction) for name, word in words.items()], axis=0
        )
    )


def detect_corners(image: Image.Image) -> Floats:
    """Return Shi-Tomasi corners of a downscaled copy, as (x, y) rows in 0..1. A flat image has none."""
    pixels = np.asarray(image.convert("L").reduce(max(1, max(image.size) // DETECTION_SIDE)), np.float32)
    if min(pixels.shape) < 2:
        return np.empty((0, 2), np.float32)
    dy, dx = map(np.asarray, np.gradient(pixels))
    xx, xy, yy = (reduce_3x3(np.add, product) / 9 for product in (dx * dx, dx * dy, dy * dy))
    response = xx + yy - np.sqrt((xx - yy) ** 2 + 4 * xy**2)
    peaks = (response == reduce_3x3(np.maximum, response)) & (
        response > max(MIN_RELATIVE_RESPONSE * response.max(), 1)
    )
    top_indexes = np.argsort(-response[peaks], kind="stable")[:MAX_CORNERS]
    return np.asarray((np.argwhere(peaks)[top_indexes] + 0.5)[:, ::-1] / pixels.shape[::-1], np.float32)


def sample_probabilities(probabilities: Floats, points: Floats) -> Floats:
    """Return the class probabilities at `points`, with shape (classes, points)."""
    shape = np.array(probabilities.shape[1:])
    rows, columns = np.clip(points[:, ::-1] * shape, 0, shape - 1).astype(np.intp).T
    return np.asarray(probabilities[:, rows, columns])


@lru_cache(4096)
def _generate_signs(name: str, dimensions: int, flip_fraction: float) -> Floats:
    # A hash is stable across NumPy versions, which a seeded generator does not guarantee.
    hash_bytes = np.frombuffer(hashlib.shake_128(name.encode()).digest(dimensions), np.uint8)
    return np.where(hash_bytes < 256 * flip_fraction, -1, 1).astype(np.float32)
