"""Convert images to network input arrays."""

import math

import numpy as np
import pic_scale
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.float32]
Size = tuple[int, int]

GRID_SIZES = ((23, 13), (20, 15), (17, 17), (15, 20), (13, 23))
"""(columns, rows), about 300 cells each. ONNX Runtime's memory grows per input shape, so there are few."""

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def select_input_size(image_size: Size, cell_size: int) -> Size:
    """Return the size in pixels of the grid whose aspect ratio is closest to that of `image_size`."""
    aspect_ratio = image_size[0] / image_size[1]
    columns, rows = min(GRID_SIZES, key=lambda grid: abs(math.log(grid[0] / grid[1] / aspect_ratio)))
    return columns * cell_size, rows * cell_size


def preprocess_image(
    image: Image.Image,
    size: Size,
    mean: tuple[float, float, float] = IMAGENET_MEAN,
    std: tuple[float, float, float] = IMAGENET_STD,
) -> Floats:
    """Resize an RGB image to `size` and standardise it. Return (3, height, width)."""
    resized = np.asarray(pic_scale.resize(image, size, pic_scale.Resampling.BICUBIC))
    pixels = resized.transpose(2, 0, 1).astype(np.float32, order="C")
    pixels -= 255 * np.array(mean, np.float32)[:, None, None]
    pixels /= 255 * np.array(std, np.float32)[:, None, None]
    return pixels


def resize_map(values: NDArray[np.float32 | np.bool_], size: Size) -> Floats:
    """Resize one channel bilinearly, with antialiasing when downscaling."""
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize(size, Image.Resampling.BILINEAR))
