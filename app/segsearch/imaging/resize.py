"""Downscale decoded images tile by tile, without a full-size copy, and create thumbnails."""

import math
from io import BytesIO

import pic_scale
from PIL import Image

from segsearch.imaging.colour import flatten_image
from segsearch.imaging.decoders import Decoder

THUMBNAIL_SIDE = 320
_TILE_SIDE = 1024


def create_thumbnail(working_copy: bytes) -> bytes:
    """Return a JPEG thumbnail. Like `working_copy`, it is upright, sRGB and has no original metadata."""
    image = Image.open(BytesIO(working_copy), formats=["JPEG"])
    jpeg = BytesIO()
    resize_image(image, compute_scaled_size(image.size, THUMBNAIL_SIDE)).save(jpeg, "JPEG", quality=82)
    return jpeg.getvalue()


def compute_scaled_size(size: tuple[int, int], max_side: int) -> tuple[int, int]:
    """Return `size` scaled down so that its longer side is at most `max_side`. Never scale up."""
    scale = min(1, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_image(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Resize bicubically. pic-scale is four times as fast as Pillow, but does not support CMYK."""
    if image.size == size or image.mode == "CMYK":
        return image.resize(size, Image.Resampling.BICUBIC)
    resized: Image.Image = pic_scale.resize(image, size, pic_scale.Resampling.BICUBIC)
    return resized


def downscale_image(decoder: Decoder, size: tuple[int, int]) -> Image.Image:
    """Return the decoded image, flattened and resized to `size`."""
    # Block averaging is fast but aliases, so it stops at twice `size` and a bicubic filter does the rest.
    factor = max(1, max(decoder.decoded_size) // (2 * max(size)))
    return resize_image(_reduce_in_tiles(decoder, factor), size)


def _reduce_in_tiles(decoder: Decoder, factor: int) -> Image.Image:
    width, height = decoder.decoded_size
    if factor == 1:
        return flatten_image(decoder.crop_tile((0, 0, width, height)))
    mode = flatten_image(decoder.crop_tile((0, 0, 1, 1))).mode
    reduced = Image.new(mode, (math.ceil(width / factor), math.ceil(height / factor)))
    step = factor * math.ceil(_TILE_SIDE / factor)
    for top in range(0, height, step):
        for left in range(0, width, step):
            tile = decoder.crop_tile((left, top, min(left + step, width), min(top + step, height)))
            reduced.paste(flatten_image(tile).reduce(factor), (left // factor, top // factor))
    return reduced
