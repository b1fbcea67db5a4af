"""Accept files whose pixels are intact in a corrupt container, and reject files that lack pixels.

The decoders do neither reliably: they raise on a bad checksum of metadata, and fill missing pixels silently.
"""

import math
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO

import numpy as np

from segsearch.imaging.pillow_plugins import JpegFile, PngFile

_TRUNCATED = "the pixel data ends early"
_MAX_MISSING_FRACTION = 0.01
"""Fraction of a JPEG's area that may be missing at its end. Viewers show such a file without an error."""
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, b"\xff\xd9"
_SEGMENT_MARKERS = set(range(0xC0, 0xFF)) - {0xD8, 0xD9}
# Arbitrary entropy-coded data, with every restart marker in case the decoder expects one.
_FILLER = b"".join(bytes(range(1, 255)) + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8))
_PNG_METADATA_CHUNKS = {b"iCCP", b"eXIf", b"iTXt", b"tEXt", b"zTXt"}
_MAX_PNG_METADATA_CHUNKS = 64
"""Bounds memory: each chunk can inflate to 1 MB."""
_INFLATE_BYTES = 16_384
_HEIF_METADATA_ITEM = re.compile(rb"(infe[\x02\x03].{5,7}\0\0)(Exif|mime)", re.DOTALL)


def decode_jpeg(data: bytes, target_size: tuple[int, int]) -> JpegFile:
    """Decode at the lowest scale that covers `target_size`. Raise `OSError` if too many pixels are missing.

    libjpeg fills the rest of a truncated scan with mid-grey, but a valid image can also end in mid-grey. So
    filler is appended to the scan: a complete file ignores it, and a truncated one decodes differently.
    """

    def decode(*parts: bytes) -> JpegFile:
        image = JpegFile(BytesIO(b"".join(parts)))
        image.draft(None, target_size)
        image.load()
        return image

    with suppress(OSError):
        image = decode(data)
        if not set(image.crop((image.width - 1, image.height - 1, *image.size)).tobytes()) <= {127, 128}:
            return image
        del image
    scans = _trim_jpeg(data)
    image = decode(scans, _END_OF_IMAGE)
    padded = decode(scans, _FILLER, _END_OF_IMAGE)
    differences = np.atleast_3d(np.asarray(image) != np.asarray(padded)).any(axis=2)
    if differences.any():
        top, left = divmod(int(differences.argmax()), image.width)
        block_height = 8 * max(layer[2] for layer in image.layer) // image.decoderconfig[0]
        missing_count = (image.height - top) * image.width - left * min(block_height, image.height - top)
        if missing_count > _MAX_MISSING_FRACTION * differences.size:
            raise OSError(_TRUNCATED)
    return image


def _trim_jpeg(data: bytes) -> bytes:
    """Return `data` up to the end of its last scan. Raise `OSError` if a scan is missing."""
    header = JpegFile(BytesIO(data))
    missing_coefficients = {(layer[0], index) for layer in header.layer for index in range(64)}
    position = scan_end = 2
    is_in_scan = False
    while True:
        match = _JPEG_MARKER.search(data, position)
        start = match.start() if match else len(data.rstrip(b"\0").rstrip(b"\xff"))
        scan_end = start if is_in_scan else scan_end
        if not match or match[0][1] not in _SEGMENT_MARKERS:
            break
        position = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        if is_in_scan := match[0][1] == _START_OF_SCAN:
            *components, first, last, approximation = data[start + 5 : position].rjust(3, b"\xff")
            if not header.info.get("progressive"):
                first, last, approximation = 0, 63, 0
            if approximation % 16 == 0:
                missing_coefficients -= {(c, i) for c in components[::2] for i in range(first, last + 1)}
    # A complete progressive file need not code every coefficient, but it has an end marker.
    if missing_coefficients and not (match and match[0] == _END_OF_IMAGE):
        raise OSError(_TRUNCATED)
    return data[:scan_end]


def _iter_png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview, bool]]:
    """Yield (type, payload, whether the checksum is wrong). The last chunk may be truncated."""
    view, start = memoryview(data), 8
    while (chunk_type := data[start + 4 : start + 8]).isalpha() and chunk_type != b"IEND":
        end = start + 8 + int.from_bytes(data[start : start + 4])
        checksum = zlib.crc32(view[start + 4 : end]).to_bytes(4)
        yield chunk_type, view[start + 8 : end], not checksum.startswith(data[end : end + 4])
        start = end + 4


def _encode_png_chunk(chunk_type: bytes, payload: bytes | memoryview) -> bytes:
    checksum = zlib.crc32(payload, zlib.crc32(chunk_type))
    return b"".join((len(payload).to_bytes(4), chunk_type, payload, checksum.to_bytes(4)))


def open_png(data: bytes) -> PngFile:
    """Open a PNG, ignoring metadata chunks that cannot be parsed. Raise if its pixel data is corrupt."""
    header, pixel_data, has_wrong_checksum = bytearray(data[:8]), bytearray(), False
    metadata: list[tuple[bytes, memoryview]] = []
    for chunk_type, payload, is_corrupt in _iter_png_chunks(data):
        if chunk_type == b"IDAT":
            pixel_data += payload
            has_wrong_checksum |= is_corrupt
        elif chunk_type in {b"IHDR", b"PLTE", b"tRNS"} and not pixel_data:
            if is_corrupt and chunk_type.isupper():
                raise OSError(f"the {chunk_type.decode()} chunk has a wrong checksum")
            header += _encode_png_chunk(chunk_type, payload)
        elif chunk_type in _PNG_METADATA_CHUNKS and len(metadata) < _MAX_PNG_METADATA_CHUNKS:
            metadata.append((chunk_type, payload))
    if has_wrong_checksum:
        pixel_count = math.prod(struct.unpack_from(">II", data, 16))
        _check_zlib_stream(pixel_data, max_bytes=min(10 * pixel_count, 2**31))
    pixel_chunk = len(pixel_data).to_bytes(4), b"IDAT", pixel_data, bytes(4)
    image = PngFile(BytesIO(b"".join((header, *pixel_chunk, _encode_png_chunk(b"IEND", b"")))))
    assert image.png is not None
    for chunk_type, payload in metadata:
        image.png.fp = BytesIO(payload)
        with suppress(Exception):  # Corrupt metadata raises many exception types.
            image.png.call(chunk_type, 0, len(payload))
    image.png.fp = image.fp
    if image.tile[0].args == "RGB;16B" and "transparency" in image.info:
        # Pillow reduces the pixels to 8 bits, but not the transparent colour key.
        image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])
    return image


def _check_zlib_stream(stream: bytearray, max_bytes: int) -> None:
    """Raise unless `stream` is complete and its own checksum, which Pillow does not read, is correct."""
    inflater = zlib.decompressobj()
    for start in range(0, len(stream), _INFLATE_BYTES):
        max_bytes -= len(inflater.decompress(stream[start : start + _INFLATE_BYTES]))
        if inflater.eof:
            return
        if max_bytes < 0:
            break
    raise OSError("the pixel data has a wrong checksum")


def repair_webp(data: bytes) -> bytes:
    """Correct the RIFF length, and remove a truncated last chunk. libwebp rejects both."""
    end = 12
    while re.fullmatch(rb"[\w ]{4}", data[end : end + 4]):
        length = int.from_bytes(data[end + 4 : end + 8], "little")
        if end + 8 + length > len(data):
            break
        end += 8 + length + length % 2
    return b"RIFF" + struct.pack("<I", end - 8) + data[8:end].ljust(end - 8, b"\0")


def repair_heif(data: bytes) -> tuple[bytes, bool]:
    """Return HEIC or AVIF `data` without references to EXIF and XMP, and whether it is truncated.

    The decoders reject a file if those items are corrupt, although the pixels do not depend on them.
    """
    repaired, start, is_truncated = bytearray(data), 0, False
    while start + 8 <= len(data):
        length, box_type = struct.unpack_from(">I4s", data, start)
        if length == 1:
            length = int.from_bytes(data[start + 8 : start + 16])
        end = start + max(length or len(data) - start, 8)
        if box_type == b"meta":
            repaired[start:end] = _HEIF_METADATA_ITEM.sub(rb"\1none", data[start:end])
        elif box_type == b"mdat":
            # An interrupted download leaves zeros in preallocated space. Normal padding is shorter.
            if data.endswith(bytes(max(1024, min(end - start, len(data)) // 8)), start, end):
                raise OSError("the pixel data ends in zeros")
            if is_truncated := end > len(data):
                repaired[start : start + 4] = bytes(4)  # The box extends to the end of the file.
        start = end
    return bytes(repaired), is_truncated
