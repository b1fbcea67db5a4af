"""Colour histograms of masked regions that are robust to changes in illumination."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from segsearch.vision.mask_ops import Mask, reduce_3x3, resize_masks
from segsearch.vision.preprocessing import Floats, Size

LIGHTNESS_BINS = 6
CHROMA_BINS = 9
"""Bin count on each of the green-red and blue-yellow axes."""
QUANTISATION_LEVELS = 21
"""Levels per channel. Pixels are counted at this resolution, then soft-assigned to the nearest bins."""


def compute_colour_histograms(image: Image.Image, masks: Sequence[Mask], size: Size) -> Floats:
    """Return one unit row per mask: the square root of its normalised colour histogram.

    Four pixels are sampled per cell of `size`.
    """
    columns, rows = size
    # Nearest-neighbour sampling preserves colours at any scale; averaging would blend a small object's.
    colour_indexes = _quantise_colours(
        np.asarray(image.resize((2 * columns, 2 * rows), Image.Resampling.NEAREST))
    )
    colours_by_cell = colour_indexes.reshape(rows, 2, columns, 2).swapaxes(1, 2).reshape(-1, 4)
    lightness_weights, chroma_weights = _build_bin_weights(LIGHTNESS_BINS), _build_bin_weights(CHROMA_BINS)
    coverage = resize_masks(masks, size)
    # Downweight the edge of each mask, where background pixels leak in.
    interior = reduce_3x3(np.add, coverage) / 9
    bins = np.empty((len(masks), LIGHTNESS_BINS, QUANTISATION_LEVELS * QUANTISATION_LEVELS))
    for row, weights in zip(
        bins, (interior * interior * interior * coverage).reshape(len(masks), -1), strict=True
    ):
        cells = np.flatnonzero(weights > 0)
        counts = np.bincount(
            colours_by_cell.take(cells, axis=0).ravel(), weights[cells].repeat(4), QUANTISATION_LEVELS**3
        )
        row[:] = lightness_weights.T @ counts.reshape(QUANTISATION_LEVELS, -1)
    histograms = (
        chroma_weights.T @ bins.reshape(-1, QUANTISATION_LEVELS, QUANTISATION_LEVELS) @ chroma_weights
    ).reshape(len(masks), -1)
    return np.asarray(np.sqrt(histograms / histograms.sum(axis=1, keepdims=True)), np.float32)


def _quantise_colours(pixels: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Return each pixel's quantised colour index.

    Chroma is divided by lightness, for brightness invariance, and has the finest resolution near grey.
    """
    red, green, blue = np.moveaxis(pixels, -1, 0).astype(np.float32, order="C") / 255
    lightness = 0.299 * red + 0.587 * green + 0.114 * blue
    chroma = np.stack([red - green, (red + green) / 2 - blue]) / (lightness + 0.1)
    channels = np.stack([np.sqrt(lightness), *(0.5 + 0.5 * chroma / (np.abs(chroma) + 0.2))])
    first, second, third = np.rint(channels * (QUANTISATION_LEVELS - 1)).astype(np.intp)
    return np.asarray((first * QUANTISATION_LEVELS + second) * QUANTISATION_LEVELS + third)


@cache
def _build_bin_weights(bin_count: int) -> NDArray[np.float64]:
    """Return the soft-assignment matrix of shape (`QUANTISATION_LEVELS`, `bin_count`)."""
    weights = np.exp(
        -2 * (np.linspace(0, bin_count - 1, QUANTISATION_LEVELS)[:, None] - np.arange(bin_count)) ** 2
    )
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
