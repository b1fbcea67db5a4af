"""Convert images to opaque sRGB, using an ICC profile or ITU-T H.273 code points (CICP)."""

from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

type FloatArray = NDArray[np.floating]
type ColourProfile = bytes | Cicp | None
"""A `bytes` value is an ICC profile."""

# Print profiles reach a few MB. The cache retains its keys, so larger profiles bypass it.
_MAX_CACHED_PROFILE_BYTES = 4_000_000

BT2020, DCI_P3, DISPLAY_P3 = 9, 11, 12
ADOBE_RGB = 256
"""H.273 has no code point for these primaries, so the value is outside its range."""
GAMMA_2_2, PQ, HLG = 4, 16, 18

_P3_TO_SRGB = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0982))
_SRGB_MATRICES = {
    BT2020: ((1.6605, -0.5876, -0.0729), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1188)),
    ADOBE_RGB: ((1.3984, -0.3984, 0), (0, 1, 0), (0, -0.0429, 1.0429)),
    DCI_P3: _P3_TO_SRGB,
    DISPLAY_P3: _P3_TO_SRGB,
}
_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)
_SRGB_TO_LINEAR = np.where(_LEVELS <= 0.04045, _LEVELS / 12.92, ((_LEVELS + 0.055) / 1.055) ** 2.4)
_WHITE_NITS = 203
"""Luminance of HDR reference white, from ITU-R BT.2408."""
_TONE_MAP_KNEE = 0.8
"""Fraction of reference white above which HDR highlights are compressed into the remaining range."""


@dataclass(frozen=True)
class Cicp:
    """Colour code points. Unlisted values are television standards, close enough to be treated as sRGB."""

    primaries: int
    transfer: int

    def convert_to_srgb(self, image: Image.Image) -> Image.Image:
        is_hdr = self.transfer in {PQ, HLG}
        if not is_hdr and self.primaries not in _SRGB_MATRICES:
            return image
        linear = self._linearise_pixels(np.asarray(image))
        if self.primaries in _SRGB_MATRICES:
            linear = linear @ np.array(_SRGB_MATRICES[self.primaries], np.float32).T
        linear = (_compress_highlights(linear) if is_hdr else linear).clip(0, 1)
        levels = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
        return Image.fromarray(np.rint(255 * levels).astype(np.uint8))

    def _linearise_pixels(self, pixels: NDArray[np.uint8]) -> FloatArray:
        """Return linear light with reference white at 1. The HDR curves are from ITU-R BT.2100."""
        if self.transfer == PQ:
            root = _LEVELS ** (1 / 78.84375)
            nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
            return np.take(nits / _WHITE_NITS, pixels)
        if self.transfer == HLG:
            upper_curve = (np.exp((_LEVELS - 0.55991073) / 0.17883277) + 0.28466892) / 12
            scene = np.take(np.where(_LEVELS <= 0.5, _LEVELS**2 / 3, upper_curve), pixels)
            luminance = scene @ np.array([[0.2627], [0.6780], [0.0593]], np.float32)
            return np.asarray(1000 / _WHITE_NITS * luminance**0.2 * scene)
        return np.take(_LEVELS**2.2 if self.transfer == GAMMA_2_2 else _SRGB_TO_LINEAR, pixels)


def _compress_highlights(linear: FloatArray) -> FloatArray:
    """Tone-map values above the knee. A pixel's channels are scaled equally, to preserve its hue."""
    peak = np.maximum(linear.max(axis=2, keepdims=True), _TONE_MAP_KNEE)
    headroom = 1 - _TONE_MAP_KNEE
    compressed_peak = _TONE_MAP_KNEE + headroom * np.tanh((peak - _TONE_MAP_KNEE) / headroom)
    return np.asarray(linear / peak * compressed_peak)


def flatten_image(image: Image.Image) -> Image.Image:
    """Composite `image` over white, and return it as L, RGB or CMYK in its original colour space."""
    if image.mode == "LAB":
        return image.convert("RGB")
    if image.mode == "La":
        image = image.convert("LA")
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in {"1", "L", "LA"} else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    layer = image if image.mode == mode + "A" else image.convert(mode + "A")
    flattened = Image.new(mode, image.size, "white")
    flattened.paste(layer, mask=layer)
    return flattened


def convert_to_srgb(image: Image.Image, profile: ColourProfile) -> Image.Image:
    """Convert a flattened image using `profile`, or by mode only if the profile is missing or invalid."""
    if isinstance(profile, Cicp):
        return profile.convert_to_srgb(image.convert("RGB"))
    if profile:
        is_cacheable = len(profile) <= _MAX_CACHED_PROFILE_BYTES
        build_transform = _build_transform if is_cacheable else _build_transform.__wrapped__
        if transform := build_transform(profile, image.mode):
            return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=8)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        # NOCACHE disables the one-pixel cache, which makes the transform thread-safe.
        return ImageCms.buildTransform(
            BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
