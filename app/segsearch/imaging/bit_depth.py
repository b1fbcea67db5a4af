"""Scale high-bit-depth greyscale images to 8 bits. Pillow's conversion clips them to white."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

HIGH_BIT_DEPTH_MODES = {"I;16", "I;16L", "I;16B", "I", "F"}

_WHITE_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 16)]
_BAND_PIXELS = 1_000_000
_WHITE_IS_ZERO = 0
_UNSIGNED = (1,)


class GreyscaleConverter:
    """Converts tiles of one image to 8 bits, using black and white levels inferred from its values.

    Scanners and instruments store 10 or 12 bits in 16, and floats range up to 1 or 255, without declaring
    it. The white level is therefore the maximum of the smallest standard range that contains every value.
    """

    def __init__(self, image: Image.Image) -> None:
        tags = getattr(image, "tag_v2", {})
        self._is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
        self._is_unsigned = image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, _UNSIGNED) == _UNSIGNED
        self._transparent_value = image.info.get("transparency")

        min_value = max_value = 0.0
        band_height = max(1, _BAND_PIXELS // image.width)
        for top in range(0, image.height, band_height):
            band = image.crop((0, top, image.width, min(top + band_height, image.height)))
            values = self._read_values(band)
            min_value, max_value = min(min_value, float(values.min())), max(max_value, float(values.max()))
        self._black_level = min_value
        value_range = max_value - min_value
        if image.mode == "F" and value_range < 2:
            # Image editing can leave float values slightly above 1.
            self._value_range = max(value_range, 1)
        else:
            self._value_range = next((level for level in _WHITE_LEVELS if value_range <= level), value_range)

    def convert_to_8_bits(self, tile: Image.Image) -> Image.Image:
        values = self._read_values(tile)
        scale = 255 / self._value_range
        levels = np.rint((values.astype(np.float64) - self._black_level) * scale).astype(np.uint8)
        if self._is_inverted:
            levels = 255 - levels
        if self._transparent_value is not None:
            levels[values == self._transparent_value] = 255
        return Image.fromarray(levels)

    def _read_values(self, tile: Image.Image) -> NDArray[Any]:
        values = np.asarray(tile)
        if tile.mode == "F":
            values = np.nan_to_num(values, posinf=0, neginf=0)
        # Pillow reads unsigned 32-bit values as signed.
        return values.view(np.uint32) if self._is_unsigned else values
