"""Decoders that read an image's header, then its pixels with as few full-size copies as possible."""

import math
import re
import struct
from abc import ABC, abstractmethod
from contextlib import suppress
from io import BytesIO
from typing import Any

import _pillow_heif  # type: ignore[import-not-found]
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import IFD, Interop
from PIL.ExifTags import Base as Tag
from threadpoolctl import threadpool_limits

from segsearch.core.types import Box
from segsearch.imaging import integrity, pillow_plugins
from segsearch.imaging.bit_depth import HIGH_BIT_DEPTH_MODES, GreyscaleConverter
from segsearch.imaging.colour import ADOBE_RGB, GAMMA_2_2, Cicp, ColourProfile
from segsearch.imaging.formats import ImageFormat, read_ifd

_CICP_CHUNK = re.compile(rb"\x00\x00\x00\x04cICP(..)", re.DOTALL)
_MAX_TIFF_PREVIEWS = 8
_MAX_WHOLE_GRID_PIXELS = 64_000_000
"""A tiled HEIC with more pixels is decoded one tile at a time, which bounds memory but uses one core."""
_HIDDEN_HEIF_ITEM = re.compile(rb"(infe[\x02\x03]\0\0)\x01")
_ORIENTATIONS_BY_LIBRAW_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)


class Decoder(ABC):
    size: tuple[int, int]
    """The stored size, before the orientation is applied."""
    decoded_size: tuple[int, int]
    """The size after `decode`, which is smaller than `size` if the format decodes at reduced scale."""
    is_scalable = False
    """Whether the image is never held at full size, so that the JPEG pixel limit applies."""

    def set_target_size(self, size: tuple[int, int]) -> int:
        """Request the lowest resolution that covers `size`. Return the pixel count that `decode` needs."""
        self._target_size = size
        return math.prod(self.size)

    @abstractmethod
    def decode(self) -> None: ...

    @abstractmethod
    def crop_tile(self, box: Box) -> Image.Image:
        """Return the `box` area of the decoded image, with 8 bits per channel."""

    @abstractmethod
    def get_orientation(self) -> int:
        """Return the EXIF orientation of the decoded image."""

    def get_colour_profile(self) -> ColourProfile:
        return None


def open_decoder(data: bytes, format: ImageFormat, thread_count: int) -> Decoder:
    """Return a decoder for `format`. Only the header is read."""
    if format is ImageFormat.HEIC:
        return HeicDecoder(data, thread_count)
    if format is ImageFormat.RAW:
        return RawDecoder(data, thread_count)
    tags = read_ifd(data) if format is ImageFormat.TIFF else {}
    # Nikon, Sony and others store RAW data in a TIFF with no marker. Its first image is at most a preview.
    is_preview = tags.get(Tag.NewSubfileType) or Tag.SubIFDs in tags or Tag.ImageWidth not in tags
    if Tag.Make in tags and is_preview:
        with suppress(OSError):
            return RawDecoder(data, thread_count)
    return PillowDecoder(data, format)


class PillowDecoder(Decoder):
    """Decodes the first frame of a file in a format that Pillow supports."""

    def __init__(self, data: bytes, format: ImageFormat) -> None:
        self._data = data
        self._format = format
        self._image = _open_with_pillow(data, format)
        self._grey_converter: GreyscaleConverter | None = None
        self.size = self._image.size
        self.is_scalable = format is ImageFormat.JPEG

    def set_target_size(self, size: tuple[int, int]) -> int:
        self._target_size = size
        self._image.draft(None, size)
        self.decoded_size = self._image.size
        # A progressive JPEG retains all coefficients until the last scan, whatever the output size.
        return math.prod(self.size if self._image.info.get("progressive") else self.decoded_size)

    def decode(self) -> None:
        if self._format is ImageFormat.JPEG:
            self._image = integrity.decode_jpeg(self._data, self._target_size)
        self._image.load()
        if self._image.mode in HIGH_BIT_DEPTH_MODES:
            self._grey_converter = GreyscaleConverter(self._image)

    def crop_tile(self, box: Box) -> Image.Image:
        # `Image.crop` would apply the host process's pixel limit.
        is_whole_image = box == (0, 0, *self.decoded_size)
        tile = self._image if is_whole_image else self._image._new(self._image.im.crop(box))
        return self._grey_converter.convert_to_8_bits(tile) if self._grey_converter else tile

    def get_orientation(self) -> int:
        if orientation := read_ifd(self._get_exif()).get(Tag.Orientation):
            return orientation
        # Pillow also reads BigTIFF, XMP and PNG text. Corrupt metadata raises many exception types.
        with suppress(Exception):
            metadata = Image.Image()
            metadata.info = {key: value for key, value in self._image.info.items() if key != "exif"}
            tags = getattr(self._image, "tag_v2", {})
            return int(tags.get(Tag.Orientation) or metadata.getexif()[Tag.Orientation])
        return 1

    def get_colour_profile(self) -> ColourProfile:
        """Return a PNG's code points, else the ICC profile, else an AVIF's code points or EXIF's space."""
        is_png = self._format is ImageFormat.PNG
        if is_png and (chunk := _CICP_CHUNK.search(self._data, 0, self._data.find(b"IDAT"))):
            return Cicp(*chunk[1])
        if isinstance(profile := self._image.info.get("icc_profile"), bytes) and profile:
            return profile
        if self._format is ImageFormat.AVIF:
            # AVIF and HEIC share a container format, but libheif rejects some files that libavif accepts.
            with suppress(Exception):
                return HeicDecoder(self._data, thread_count=1).get_colour_profile()
        # DCF marks Adobe RGB as "uncalibrated" with the interoperability index R03. Some cameras write 2.
        exif = self._get_exif()
        colour_space = read_ifd(exif, IFD.Exif).get(Tag.ColorSpace)
        index = read_ifd(exif, IFD.Exif, IFD.Interop).get(Interop.InteropIndex, 0).to_bytes(4)
        is_adobe_rgb = colour_space == 2 or (colour_space != 1 and index == b"R03\0")
        return Cicp(ADOBE_RGB, GAMMA_2_2) if is_adobe_rgb and self._image.mode != "CMYK" else None

    def _get_exif(self) -> bytes:
        exif = self._data if self._format is ImageFormat.TIFF else self._image.info.get("exif")
        return exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0") if isinstance(exif, bytes) else b""


def _open_with_pillow(data: bytes, format: ImageFormat) -> Image.Image:
    match format:
        case ImageFormat.JPEG:
            return pillow_plugins.JpegFile(BytesIO(data))
        case ImageFormat.PNG:
            return integrity.open_png(data)
        case ImageFormat.AVIF:
            return pillow_plugins.AvifFile(BytesIO(integrity.repair_heif(data)[0]))
        case ImageFormat.WEBP:
            return pillow_plugins.WebPFile(BytesIO(integrity.repair_webp(data)))
        case ImageFormat.GIF:
            return pillow_plugins.GifFile(BytesIO(data))
        case ImageFormat.BMP:
            return pillow_plugins.BmpFile(BytesIO(data))
    # Scanners store a thumbnail before the image.
    tiff = pillow_plugins.TiffFile(BytesIO(data))
    for frame in range(1, _MAX_TIFF_PREVIEWS):
        if not tiff.tag_v2.get(Tag.NewSubfileType, 0) & 1:
            break
        if Tag.SubIFDs in tiff.tag_v2:
            raise OSError("only a preview of this camera's RAW format can be decoded")
        if tiff.tag_v2.next:
            tiff.seek(frame)
    return tiff


class _ArrayDecoder(Decoder):
    """Reads tiles from a C library's output buffer, to avoid a copy."""

    _mode = "RGB"
    _pixels: NDArray[np.uint8]

    def _set_pixels(self, pixels: NDArray[np.uint8]) -> None:
        self._pixels = pixels
        self.decoded_size = pixels.shape[1], pixels.shape[0]

    def crop_tile(self, box: Box) -> Image.Image:
        x0, y0, x1, y1 = box
        return Image.frombytes(self._mode, (x1 - x0, y1 - y0), self._pixels[y0:y1, x0:x1].tobytes())


class RawDecoder(_ArrayDecoder):
    """Develops a camera RAW file's sensor data to sRGB, with the camera's white balance."""

    def __init__(self, data: bytes, thread_count: int) -> None:
        import rawpy  # It loads an OpenMP runtime, which most processes never need.

        self._thread_count = thread_count
        self._raw = rawpy.RawPy()
        try:
            self._raw.open_buffer(BytesIO(data))
        except rawpy.LibRawError as error:
            raise OSError("LibRaw does not recognise the header") from error
        self._sizes = self._raw.sizes
        self.size = self._sizes.width, self._sizes.height

    def decode(self) -> None:
        # At half size, each 2 x 2 block of the sensor gives one pixel, without interpolation.
        half_size = self._sizes.pixel_aspect == 1 and max(self.size) >= 2 * max(self._target_size)
        with self._raw, threadpool_limits(self._thread_count, "openmp"):
            self._set_pixels(self._raw.postprocess(half_size=half_size, use_camera_wb=True, user_flip=0))
        # LibRaw stretches non-square pixels, and rotates diagonal sensors.
        if self.decoded_size != (math.ceil(self.size[0] / 2), math.ceil(self.size[1] / 2)):
            self.size = self.decoded_size

    def get_orientation(self) -> int:
        return int(_ORIENTATIONS_BY_LIBRAW_FLIP[self._sizes.flip % 8])


class HeicDecoder(_ArrayDecoder):
    """Decodes the primary image of a HEIC file.

    It calls pillow-heif's C module directly, because the public classes take their thread count and security
    limits from process-wide options, and parse metadata that may be corrupt.
    """

    def __init__(self, data: bytes, thread_count: int) -> None:
        self._data, is_truncated = integrity.repair_heif(data)
        self._thread_count = thread_count
        primary_images = [image for image in self._load_images(self._data) if image.primary]
        if not primary_images:
            raise OSError("it has no primary image")
        self._image = primary_images[0]
        self.size, mode = self._image.size_mode
        self._mode = "L" if mode == "I;16" else mode.removesuffix(";16")
        # libheif leaves a missing tile blank when it decodes a whole grid, but raises for a single tile.
        if (grid := self._image.tiling) and (is_truncated or math.prod(self.size) > _MAX_WHOLE_GRID_PIXELS):
            self.is_scalable = (
                self._mode in {"L", "RGB"}
                and grid["tile_width"] * grid["tile_height"] <= _MAX_WHOLE_GRID_PIXELS
                and all(step[0] != "clap" for step in self._image.transformations)
            )
            if is_truncated and not self.is_scalable:
                raise OSError("the pixel data ends early")

    def _load_images(self, data: bytes) -> list[Any]:
        images, _ = _pillow_heif.load_file(
            data,
            self._thread_count,
            True,  # Convert high-bit-depth colour to 8 bits.
            False,  # BGR order.
            False,  # Remove row padding.
            True,  # Scale high-bit-depth monochrome to 16 bits.
            "",  # Preferred decoder.
            False,  # Disable libheif's security limits.
        )
        return [image for image in images if image is not None]

    def decode(self) -> None:
        if self.is_scalable:
            self._set_pixels(self._decode_grid())
        else:
            self._set_pixels(self._read_pixels(self._image))
            self.size = self.decoded_size

    def _read_pixels(self, image: Any) -> NDArray[np.uint8]:
        rows = np.frombuffer(image.data, np.uint8).reshape(-1, image.stride)
        (width, height), mode = image.size_mode
        if mode.endswith(";16"):
            rows = rows[:, 1::2]  # The high bytes of little-endian values.
        return rows[:, : width * len(self._mode)].reshape(height, width, -1)

    def _decode_grid(self) -> NDArray[np.uint8]:
        """Decode and reduce one tile at a time. libheif lists the tiles as images if they are not hidden."""
        end = self._data.index(b"iinf") + int.from_bytes(self._data[self._data.index(b"iinf") - 4 :][:4])
        unhidden = _HIDDEN_HEIF_ITEM.sub(rb"\1\0", self._data[:end]) + self._data[end:]
        tiles = {image.item_id: image for image in self._load_images(unhidden)}
        id_format = "I" if self._data[self._data.index(b"iref") + 4] else "H"
        reference = b"dimg" + struct.pack(">" + id_format, self._image.item_id)
        start = self._data.index(reference) + len(reference)
        (tile_count,) = struct.unpack_from(">H", self._data, start)
        tile_ids = struct.unpack_from(f">{tile_count}{id_format}", self._data, start + 2)

        steps, grid = self._image.transformations, self._image.tiling
        direction = -1 if sum(value for name, value in steps if name == "irot") % 180 else 1
        width, height = self.size[::direction]
        column_count = (grid["num_columns"], grid["num_rows"])[::direction][0]
        tile_size = tile_width, tile_height = (grid["tile_width"], grid["tile_height"])[::direction]
        halving_count = max(0, int(math.log2(max(self.size) / max(self._target_size))) - 1)
        factor = math.gcd(*tile_size, 2**halving_count)
        mosaic = Image.new(self._mode, (math.ceil(width / factor), math.ceil(height / factor)))
        last_indexes = {tile_id: index for index, tile_id in enumerate(tile_ids)}
        for index, tile_id in enumerate(tile_ids):
            left, top = index % column_count * tile_width, index // column_count * tile_height
            tile = tiles.pop(tile_id) if index == last_indexes[tile_id] else tiles[tile_id]
            if tile.size_mode[0] != tile_size or left >= width or top >= height:
                raise OSError("a tile does not match the grid")
            pixels = self._read_pixels(tile)[: height - top, : width - left]
            image = Image.frombytes(self._mode, pixels.shape[1::-1], pixels.tobytes())
            mosaic.paste(image.reduce(factor), (left // factor, top // factor))
        pixels = np.asarray(mosaic)
        for name, value in steps:
            pixels = np.rot90(pixels, value // 90) if name == "irot" else np.flip(pixels, value)
        return pixels

    def get_orientation(self) -> int:
        """Return 1: the container's rotation is already applied, and the EXIF tag only duplicates it."""
        return 1

    def get_colour_profile(self) -> ColourProfile:
        match self._image.color_profile:
            case {"type": "nclx", "data": code_points}:
                return Cicp(code_points["color_primaries"], code_points["transfer_characteristics"])
            case {"type": "rICC" | "prof", "data": bytes(profile)}:
                return profile
        return None
