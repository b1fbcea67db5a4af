"""Pillow's image classes, adapted to bound memory and to be independent of its process-wide settings.

An application that embeds segsearch owns `Image.MAX_IMAGE_PIXELS` and `ImageFile.LOAD_TRUNCATED_IMAGES`.
Pillow has no per-image equivalent, so these classes run copies of its functions that read other values.
"""

import logging
import math
import struct
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

from PIL import Image, JpegImagePlugin
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

_MAX_ALLOCATED_PIXELS = 2**30
"""Limit on allocations that `PixelLimits` does not cover, such as TIFF tiles."""
_ICC_HEADER_BYTES = 14
_NO_WARNINGS = SimpleNamespace(warn=lambda message: None)


def _check_allocation(size: tuple[int, int], *, error_only: bool = False) -> None:
    if math.prod(size) > _MAX_ALLOCATED_PIXELS:
        raise Image.DecompressionBombError


def _isolate_function(function: Callable[..., Any], **overrides: object) -> Any:
    """Return a copy of a Pillow function that reads `overrides` and our settings instead of its globals."""
    limits = {"MAX_IMAGE_PIXELS": _MAX_ALLOCATED_PIXELS, "_decompression_bomb_check": _check_allocation}
    overrides |= {"Image": SimpleNamespace(vars(Image) | limits), "LOAD_TRUNCATED_IMAGES": False}
    return FunctionType(
        function.__code__, function.__globals__ | overrides, None, function.__defaults__, function.__closure__
    )


class _StrictImageFile(ImageFile):
    load = _isolate_function(ImageFile.load)


def _read_app_segment(image: JpegImagePlugin.JpegImageFile, name: str, marker: int) -> None:
    """Read a JPEG metadata segment, and ignore it if it is too short."""
    with suppress(struct.error, IndexError):
        JpegImagePlugin.APP(image, name, marker)
    if image.icclist and len(image.icclist[-1]) < _ICC_HEADER_BYTES:
        image.icclist.pop()


_JPEG_HANDLERS: dict[object, object] = {
    JpegImagePlugin.APP: _read_app_segment,
    JpegImagePlugin.SOF: _isolate_function(JpegImagePlugin.SOF),
}


class JpegFile(JpegImagePlugin.JpegImageFile, _StrictImageFile):
    _open = _isolate_function(
        JpegImagePlugin.JpegImageFile._open,
        MARKER={
            marker: (name, description, _JPEG_HANDLERS.get(handler, handler))
            for marker, (name, description, handler) in JpegImagePlugin.MARKER.items()
        },
    )

    def load_read(self, read_bytes: int) -> bytes:
        assert self.fp is not None
        return self.fp.read(read_bytes)

    def _read_dpi_from_exif(self) -> None:
        """Do nothing: Pillow warns if the EXIF data is corrupt."""


class PngFile(PngImageFile, _StrictImageFile):
    pass


class _QuietIfd(ImageFileDirectory_v2):
    """TIFF tags that do not warn if one is corrupt. The host process may turn warnings into errors."""

    load = _isolate_function(ImageFileDirectory_v2.load, warnings=_NO_WARNINGS)
    _ensure_read = _isolate_function(ImageFileDirectory_v2._ensure_read, warnings=_NO_WARNINGS)
    _get_tag_data = _isolate_function(ImageFileDirectory_v2._get_tag_data, warnings=_NO_WARNINGS)
    _setitem = _isolate_function(ImageFileDirectory_v2._setitem, warnings=_NO_WARNINGS)


class TiffFile(TiffImageFile, _StrictImageFile):
    """A TIFF in its stored orientation. Pillow's class rotates at full size, which doubles memory use."""

    _open = _isolate_function(TiffImageFile._open, ImageFileDirectory_v2=_QuietIfd)
    # Pillow logs some of the errors that it raises.
    _setup = _isolate_function(TiffImageFile._setup, logger=logging.Logger("", logging.CRITICAL))

    def getexif(self) -> Image.Exif:
        return Image.Exif()

    def load_end(self) -> None:
        pass


class GifFile(GifImageFile, _StrictImageFile):
    """A GIF that skips frame disposal, for which Pillow allocates a canvas before any size check."""

    disposal_method = property(lambda self: 0, lambda self, method: None)


class AvifFile(AvifImageFile):
    load = _isolate_function(AvifImageFile.load)


class WebPFile(WebPImageFile):
    _open = _isolate_function(WebPImageFile._open)


class BmpFile(BmpImageFile, _StrictImageFile):
    pass
