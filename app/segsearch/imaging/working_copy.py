"""Convert image bytes to a working copy. Every entry point decodes through this module."""

import ctypes
import math
import os
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from typing import BinaryIO

from PIL import Image

from segsearch.core.types import WorkingCopy
from segsearch.errors import NotAPhoto, SegsearchError, TooLarge, UnreadablePhoto
from segsearch.imaging.colour import convert_to_srgb
from segsearch.imaging.decoders import Decoder, open_decoder
from segsearch.imaging.formats import ImageFormat, detect_format
from segsearch.imaging.resize import compute_scaled_size, downscale_image

WORKING_COPY_SIDE = 512

# Each row has a memory overhead, so a one-pixel-wide image needs more than its pixel count implies.
_MAX_SIDE = 500_000
_MAX_SMALL_IMAGE_PIXELS = 4_000_000
"""Decodes that allocate more pixels run one at a time for each priority."""
_MAX_SMALL_IMAGE_THREADS = 8
_pools_lock = threading.Lock()
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = {5, 6, 7, 8}


@dataclass(frozen=True)
class PixelLimits:
    """Maximum pixel count per image. `jpeg` also covers tiled HEIC: both decode at reduced scale."""

    jpeg: int = 250_000_000
    other: int = 100_000_000


def create_working_copy(
    file: bytes | BinaryIO,
    limits: PixelLimits = PixelLimits(),
    *,
    urgent: bool = False,
    cores: int | None = None,
) -> WorkingCopy:
    """Decode `file` into a working copy, using up to `cores` threads (default: all). Thread-safe.

    A file object must be seekable, and is not read while it is queued. `urgent` decodes have their own
    threads, so they never wait for the others. For any content, the only errors raised are `NotAPhoto`,
    `UnreadablePhoto` and `TooLarge`.
    """
    cores = min(cores or os.process_cpu_count() or 1, _MAX_SMALL_IMAGE_THREADS)
    # Opening a file can copy all its bytes, so a large image is queued again without an open decoder.
    for thread_count, max_decoded_pixels in ((cores, _MAX_SMALL_IMAGE_PIXELS), (1, math.inf)):
        with _pools_lock:
            pool = _get_pool(os.getpid(), urgent, thread_count, max_decoded_pixels)
        result = pool.submit(_try_decode, file, limits, cores, max_decoded_pixels).result()
        if isinstance(result, SegsearchError):
            raise result
        if result:
            break
    assert isinstance(result, WorkingCopy)
    return result


@cache
def _get_pool(process_id: int, urgent: bool, thread_count: int, max_pixels: float) -> ThreadPoolExecutor:
    """Return one pool per combination of arguments. A forked child inherits pools but not their threads.

    A semaphore would bound the pixels in use, but not the process's memory: the C allocator retains freed
    memory per thread, so each calling thread would eventually retain a large image's allocation.
    """
    return ThreadPoolExecutor(thread_count, "decode-urgent" if urgent else "decode-bulk")


def _try_decode(
    file: bytes | BinaryIO, limits: PixelLimits, cores: int, max_decoded_pixels: float
) -> WorkingCopy | SegsearchError | None:
    """Return the working copy, an error, or None if decoding would exceed `max_decoded_pixels`.

    Errors are returned as new objects, because a traceback would keep the decoded pixels in memory.
    """
    if _malloc_trim and max_decoded_pixels > _MAX_SMALL_IMAGE_PIXELS:
        # glibc retains the previous image's blocks, which a decoder that maps its own memory cannot reuse.
        _malloc_trim(0)
    if not isinstance(file, bytes):
        file.seek(0)
        file = file.read()
    if not file:
        return UnreadablePhoto("The file is empty (0 bytes). Copy or upload it again.")
    if (format := detect_format(file)) is None:
        return NotAPhoto(f"The file is not in a supported image format. Use one of {', '.join(ImageFormat)}.")
    limit = limits.jpeg if format is ImageFormat.JPEG else limits.other
    try:
        decoder = open_decoder(file, format, cores)
        limit = limits.jpeg if decoder.is_scalable else limit
        width, height = decoder.size
        if width * height > limit or max(width, height) > _MAX_SIDE:
            scope = f"{limit:,} pixels allowed for {format}"
            scope = scope if width * height > limit else f"{_MAX_SIDE:,} pixels allowed per side"
            return TooLarge(f"Image size {width:,} x {height:,} exceeds the {scope}. Scale it down.")
        if decoder.set_target_size(compute_scaled_size(decoder.size, WORKING_COPY_SIDE)) > max_decoded_pixels:
            return None
        return _build_working_copy(decoder)
    except Image.DecompressionBombError:
        return TooLarge(f"Image size exceeds the {limit:,} pixels allowed for {format}. Scale it down.")
    except MemoryError:
        return TooLarge(f"Out of memory while decoding the {format} image. Scale it down.")
    except Exception as error:  # Decoders raise almost every built-in exception on corrupt input.
        cause = textwrap.shorten(str(error), 120, placeholder="").rstrip(".") or type(error).__name__
        return UnreadablePhoto(
            f"The {format} file is corrupt, truncated or an unsupported variant ({cause}). "
            "Copy or export it again from the original."
        )


def _build_working_copy(decoder: Decoder) -> WorkingCopy:
    decoder.decode()
    width, height = decoder.size
    image = downscale_image(decoder, compute_scaled_size(decoder.size, WORKING_COPY_SIDE))
    image = convert_to_srgb(image, decoder.get_colour_profile())
    orientation = decoder.get_orientation()
    if orientation in _EXIF_TRANSPOSES:
        image = image.transpose(_EXIF_TRANSPOSES[orientation])
    if orientation in _AXIS_SWAPPING_ORIENTATIONS:
        width, height = height, width
    # Pillow would otherwise copy the original's comment.
    image.info = {}
    jpeg = BytesIO()
    image.save(jpeg, "JPEG", quality=90)
    return WorkingCopy(jpeg.getvalue(), width, height)
