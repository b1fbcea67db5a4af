"""Detect an image file's format from its content, and read TIFF and EXIF tags."""

import re
import struct
from contextlib import suppress
from enum import StrEnum

from PIL.ExifTags import Base as Tag

HEADER_BYTES = 256
"""Number of leading bytes that `detect_format` needs to recognise an image."""


class ImageFormat(StrEnum):
    JPEG = "JPEG"
    PNG = "PNG"
    HEIC = "HEIC"
    AVIF = "AVIF"
    WEBP = "WebP"
    TIFF = "TIFF"
    GIF = "GIF"
    BMP = "BMP"
    RAW = "camera RAW"


_SIGNATURES = {
    ImageFormat.JPEG: rb"\xff\xd8(\xff|\Z)",
    ImageFormat.PNG: rb"\x89PNG",
    ImageFormat.WEBP: rb"RIFF....WEBP",
    # Canon CR2 and Phase One, Canon CRW and CR3, Fujifilm, Olympus, Panasonic, Minolta.
    ImageFormat.RAW: rb"(II\*\0|MM\0\*)....(CR\x02|IIII.waR|MMMMRaw)|II....HEAPCCDR|....ftypcrx "
    rb"|FUJIFILMCCD-RAW|(IIR[OS]|MMOR)(\x08\0\0\0|\0\0\0\x08)|IIU\0|\0MRM",
    ImageFormat.TIFF: rb"II[*+]\0|MM\0[*+]",
    ImageFormat.GIF: rb"GIF8[79]a",
    # Text can start with "BM" too, so the reserved zeros or a known header length must follow.
    ImageFormat.BMP: rb"BM....(\0\0\0\0|.{8}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)",
}
_SENSOR_PHOTOMETRICS = {32803, 34892}
"""Colour filter array and linear raw."""
_AVIF_BRANDS = {b"avif", b"avis"}
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1"}


def detect_format(data: bytes) -> ImageFormat | None:
    """Return the supported format whose signature matches `data`, or None.

    Some RAW formats have only TIFF's signature, and are reported as TIFF. See `open_decoder`.
    """
    header = data[:HEADER_BYTES]
    for format, signature in _SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            tags = read_ifd(data) if format is ImageFormat.TIFF else {}
            is_raw = Tag.DNGVersion in tags or tags.get(Tag.PhotometricInterpretation) in _SENSOR_PHOTOMETRICS
            return ImageFormat.RAW if is_raw else format
    if header[4:8] == b"ftyp":
        # Videos use the same container. Only the brands in the `ftyp` box distinguish them from images.
        end = min(int.from_bytes(header[:4]), len(header))
        brands = {header[start : start + 4] for start in range(8, end, 4)}
        if brands & _AVIF_BRANDS:
            return ImageFormat.AVIF
        if brands & _HEIC_BRANDS:
            return ImageFormat.HEIC
    return None


def read_ifd(data: bytes, *pointer_tags: int) -> dict[int, int]:
    """Return the inline values of the IFD that `pointer_tags` lead to from the first IFD of TIFF `data`.

    Text of up to 4 bytes is a big-endian integer. Corrupt entries are omitted, where Pillow's parser warns.
    """
    order = "<" if data.startswith(b"II") else ">"
    value_formats = {2: ">I", 3: order + "H"}
    tags: dict[int, int] = {}
    with suppress(struct.error, KeyError):
        version, offset = struct.unpack_from(order + "HI", data, 2)
        if pointer_tags:
            offset = read_ifd(data, *pointer_tags[:-1])[pointer_tags[-1]]
        # Version 43 is BigTIFF, which cameras do not write.
        entry_count = struct.unpack_from(order + "H", data, offset)[0] if version == 42 else 0
        for index in range(entry_count):
            tag, field_type, value = struct.unpack_from(order + "HH4x4s", data, offset + 2 + 12 * index)
            (tags[tag],) = struct.unpack_from(value_formats.get(field_type, order + "I"), value)
    return tags
