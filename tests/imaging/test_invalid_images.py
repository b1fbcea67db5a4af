import zlib
from pathlib import Path

import pytest
import skimage.data
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from PIL import Image

from segsearch.errors import NotAPhoto, TooLarge, UnreadablePhoto
from segsearch.imaging.working_copy import PixelLimits, create_working_copy
from tests.imaging.variants import GREY_VARIANTS, VARIANTS, encode_image, encode_jpeg, encode_raw

HEIC_DIRECTORY = Path(__file__).parent / "heic"
CAT = Image.fromarray(skimage.data.chelsea())
FILES = {
    "jpeg": encode_jpeg(CAT),
    "raw": encode_raw(CAT),
    "heic": (HEIC_DIRECTORY / "cat-6.heic").read_bytes(),
    **{
        name: VARIANTS[name](CAT)
        for name in ["jpeg-progressive", "png", "webp", "avif", "tiff", "gif", "bmp"]
    },
}
TINY_FILES = [
    FILES["heic"],
    encode_raw(CAT.resize((48, 32))),
    *(
        make_file(CAT.resize((24, 16)))
        for name, make_file in (VARIANTS | GREY_VARIANTS).items()
        if name[-1] not in "12345"
    ),
]


def test_empty_file_raises_unreadable():
    with pytest.raises(UnreadablePhoto, match="empty"):
        create_working_copy(b"")


@pytest.mark.parametrize(
    "data",
    [
        b"BMW service history, 2019 to 2024",
        b"<svg xmlns='http://www.w3.org/2000/svg'/>",
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
        b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom",
        b"RIFF\0\0\0\0WAVEfmt ",
        bytes(100),
    ],
)
def test_non_image_content_raises_not_a_photo(data):
    with pytest.raises(NotAPhoto, match="Use one of JPEG, PNG"):
        create_working_copy(data)


@pytest.mark.parametrize("load_truncated_images", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_truncated_file_raises_unreadable(name, load_truncated_images, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", load_truncated_images)
    data = FILES[name]
    for length in [12, 30, 100, len(data) // 2, len(data) * 98 // 100]:
        with pytest.raises(UnreadablePhoto, match=r"truncated.*again"):
            create_working_copy(data[:length])


def test_heic_with_missing_tiles_raises_unreadable():
    # libheif detects truncation only if it removes metadata, and an iPhone writes its metadata first.
    data = (HEIC_DIRECTORY / "48-megapixels.heic").read_bytes().replace(b"Exif", b"none")
    with pytest.raises(UnreadablePhoto, match="truncated"):
        create_working_copy(data[:-2000])


@pytest.mark.parametrize("name", ["jpeg", "jpeg-progressive", "png", "heic", "avif", "gif"])
def test_file_with_zeroed_second_half_raises_unreadable(name):
    data = FILES[name]
    with pytest.raises(UnreadablePhoto):
        create_working_copy(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
def test_truncated_jpeg_with_end_marker_raises_unreadable(mode, options):
    data = encode_image(CAT.convert(mode), "JPEG", **options)
    with pytest.raises(UnreadablePhoto, match="ends early"):
        create_working_copy(data[: len(data) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"progressive": True}])
def test_valid_half_grey_jpeg_is_decoded(options):
    image = CAT.copy()
    image.paste((128, 128, 128), (0, 150, *image.size))
    assert create_working_copy(encode_image(image, "JPEG", **options)).height == CAT.height


@pytest.mark.parametrize("name", FILES)
def test_pixel_limit_is_per_format_and_inclusive(name):
    working_copy = create_working_copy(FILES[name])
    pixel_count = working_copy.width * working_copy.height
    limit_name, other_limit_name = ("jpeg", "other") if name.startswith("jpeg") else ("other", "jpeg")
    assert (
        create_working_copy(FILES[name], PixelLimits(**{limit_name: pixel_count, other_limit_name: 1}))
        == working_copy
    )
    with pytest.raises(TooLarge, match=f"{pixel_count - 1:,} pixels.*Scale it down"):
        create_working_copy(FILES[name], PixelLimits(**{limit_name: pixel_count - 1}))


def make_jpeg_with_header_size(width, height):
    data = FILES["jpeg"]
    offset = data.index(b"\xff\xc0") + 5
    return data[:offset] + height.to_bytes(2) + width.to_bytes(2) + data[offset + 4 : 1000]


def make_png_with_header_size(width, height):
    data = FILES["png"]
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + data[24:29]
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:1000]


@pytest.mark.parametrize(
    ("make_file", "size"),
    [
        (make_jpeg_with_header_size, (16_000, 16_000)),
        (make_jpeg_with_header_size, (65_000, 65_000)),
        (make_png_with_header_size, (10_001, 10_000)),
        (make_png_with_header_size, (2**31 - 1, 2**31 - 1)),
        (make_png_with_header_size, (1, 90_000_000)),
    ],
)
def test_oversized_header_raises_too_large(make_file, size):
    with pytest.raises(TooLarge, match="allowed"):
        create_working_copy(make_file(*size))


def test_200_megapixel_jpeg_is_decoded_despite_pillow_limit():
    assert create_working_copy(encode_jpeg(Image.new("L", (16_320, 12_240)))).width == 16_320


@seed(1)
@settings(max_examples=1000, deadline=None, database=None)
@given(
    index=st.integers(0, len(TINY_FILES) - 1),
    edits=st.lists(
        st.tuples(st.integers(0, 300) | st.integers(0, 5000), st.integers(0, 4), st.binary(max_size=4)),
        min_size=1,
        max_size=5,
    ),
)
def test_mutated_file_decodes_or_raises_single_line_error(index, edits):
    data = bytearray(TINY_FILES[index])
    for position, length, replacement in edits:
        start = position % len(data)
        data[start : start + length] = replacement
    try:
        outcome = create_working_copy(bytes(data), PixelLimits(1_000_000, 1_000_000)).jpeg
    except (UnreadablePhoto, TooLarge) as error:
        outcome = str(error)
    assert outcome.startswith(b"\xff\xd8") if isinstance(outcome, bytes) else len(outcome.splitlines()) == 1
