"""Operations on low-resolution masks and maps. SciPy would be slower, especially to import."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import cc3d
import numpy as np
from numpy.typing import NDArray

from segsearch.vision.preprocessing import Floats, Size, resize_map

Mask = NDArray[np.bool_]


def compute_area_fraction(mask: Mask) -> float:
    """Return the fraction of the cells of `mask` that are set."""
    return int(np.count_nonzero(mask)) / mask.size


def resize_masks(masks: Sequence[Mask], size: Size) -> Floats:
    """Apply `resize_map` to masks of equal shape in one batch. Return (masks, rows, columns)."""
    rows, columns = masks[0].shape
    resized: Floats = (
        _build_resize_matrix(rows, size[1]).T
        @ np.array(masks, np.float32)
        @ _build_resize_matrix(columns, size[0])
    )
    return resized


@lru_cache(64)
def _build_resize_matrix(input_size: int, output_size: int) -> Floats:
    """Return the interpolation weights along one axis, of shape (`input_size`, `output_size`)."""
    return resize_map(np.eye(input_size, dtype=np.float32), (output_size, input_size))


def label_components(mask: Mask, connectivity: Literal[4, 8]) -> NDArray[np.integer]:
    """Label the connected components from 1 in row-major order. Unset cells get 0."""
    # Convert to uint8: cc3d's fast path for booleans is wrong for some narrow masks.
    return cc3d.connected_components(np.ascontiguousarray(mask, np.uint8), connectivity=connectivity)


def reduce_3x3[Value: (np.float32, np.bool_)](operation: np.ufunc, values: NDArray[Value]) -> NDArray[Value]:
    """Reduce each 3x3 neighbourhood in the last two axes with `operation`, using edge padding."""
    for _ in range(2):
        padded = np.concatenate([values[..., :1, :], values, values[..., -1:, :]], axis=-2)
        values = operation(operation(padded[..., :-2, :], values), padded[..., 2:, :]).swapaxes(-1, -2)
    return values
