import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import skimage.data
import tifffile
from PIL import Image

from segsearch.errors import UnreadablePhoto
from segsearch.imaging.resize import create_thumbnail
from segsearch.imaging.working_copy import PixelLimits, create_working_copy
from tests.imaging.profiles import to_adobe_rgb, to_display_p3, to_grey_gamma, to_hlg, to_pq, to_press_cmyk
from tests.imaging.variants import (
    GREY_VARIANTS,
    INVERSE_TRANSPOSES,
    VARIANTS,
    encode_image,
    encode_jpeg,
    encode_raw,
    encode_tiff,
    encode_with_cicp,
    encode_with_metadata,
    encode_with_orientation,
)

pytestmark = pytest.mark.filterwarnings("error")

HEIC_DIRECTORY = Path(__file__).parent / "heic"
SAMPLES_DIRECTORY = Path(__file__).parents[2].parent / "shared/data/formats"
CAT = Image.fromarray(skimage.data.chelsea())
COFFEE = Image.fromarray(skimage.data.coffee())


def decode_pixels(jpeg):
    return np.asarray(Image.open(BytesIO(jpeg)), dtype=float)


def compute_mean_difference(first, second):
    """Return the mean absolute pixel difference of two files' working copies. Their sizes must match."""
    first, second = create_working_copy(first), create_working_copy(second)
    assert (first.width, first.height) == (second.width, second.height)
    return np.abs(decode_pixels(first.jpeg) - decode_pixels(second.jpeg)).mean()


@pytest.mark.parametrize("name", VARIANTS)
def test_colour_variant_matches_reference_jpeg(name):
    assert compute_mean_difference(VARIANTS[name](COFFEE), encode_jpeg(COFFEE)) < 3


@pytest.mark.parametrize("name", GREY_VARIANTS)
def test_greyscale_variant_matches_reference_jpeg(name):
    assert compute_mean_difference(GREY_VARIANTS[name](COFFEE), encode_jpeg(COFFEE.convert("L"))) < 2


@pytest.mark.parametrize(
    ("colour_space", "mode"),
    [
        (to_adobe_rgb, "RGB"),
        (to_display_p3, "RGB"),
        (to_pq, "RGB"),
        (to_hlg, "RGB"),
        (to_press_cmyk, "RGB"),
        (to_grey_gamma, "L"),
    ],
)
def test_profiled_variant_differs_without_its_profile(colour_space, mode):
    assert (
        compute_mean_difference(encode_jpeg(colour_space(COFFEE)[0]), encode_jpeg(COFFEE.convert(mode))) > 5
    )


@pytest.mark.parametrize("name", ["png-translucent", "tiff-orientation-7", "png-palette", "png-grey-16-bit"])
def test_tiled_downscaling_leaves_no_seams(name):
    large = CAT.resize((2101, 1103))
    expected = (large if name in VARIANTS else large.convert("L").convert("RGB")).resize((512, 269))
    error = np.abs(
        decode_pixels(create_working_copy((VARIANTS | GREY_VARIANTS)[name](large)).jpeg)
        - np.asarray(expected)
    )
    assert error.mean(axis=(0, 2)).max() < 4
    assert error.mean(axis=(1, 2)).max() < 4


@pytest.mark.parametrize("name", [*range(1, 9), "10-bit"])
def test_heic_orientation_is_applied_once(name):
    assert (
        compute_mean_difference(
            (HEIC_DIRECTORY / f"cat-{name}.heic").read_bytes(), encode_jpeg(CAT.resize((150, 100)))
        )
        < 5
    )


def test_heic_with_corrupt_metadata_name_is_decoded():
    data = (HEIC_DIRECTORY / "cat-6.heic").read_bytes()
    assert create_working_copy(data.replace(b"Exif", b"Ex\xfff")) == create_working_copy(data)


@pytest.mark.parametrize("colour_space", ["display-p3", "hdr"])
def test_heic_is_converted_to_srgb(colour_space):
    expected = COFFEE.resize((150, 100))
    assert (
        compute_mean_difference(
            (HEIC_DIRECTORY / f"coffee-{colour_space}.heic").read_bytes(), encode_jpeg(expected)
        )
        < 5
    )


def encode_heic(heif_file, **options):
    buffer = BytesIO()
    heif_file.save(buffer, quality=80, enc_params={"preset": "ultrafast"}, **options)
    return buffer.getvalue()


def test_monochrome_10_bit_heic_is_decoded():
    grey = CAT.resize((150, 100)).convert("L")
    heif_file = pillow_heif.from_bytes("I;16", grey.size, (np.asarray(grey).astype("<u2") * 257).tobytes())
    assert compute_mean_difference(encode_heic(heif_file), encode_jpeg(grey)) < 3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_heic_decoded_by_tile_matches_whole_decode(orientation, monkeypatch):
    exif = Image.Exif()
    exif[274] = orientation
    image = CAT.resize((2102, 300) if orientation == 6 else (300, 200))
    data = encode_heic(pillow_heif.from_pillow(image), exif=exif.tobytes(), tile_size=128)
    expected = create_working_copy(data)
    monkeypatch.setattr("segsearch.imaging.decoders._MAX_WHOLE_GRID_PIXELS", 128 * 128)
    # Only a tile-by-tile decode is exempt from the limit for other formats.
    actual = create_working_copy(data, PixelLimits(other=1))
    assert (actual.width, actual.height) == (expected.width, expected.height)
    assert np.abs(decode_pixels(actual.jpeg) - decode_pixels(expected.jpeg)).mean() < 2


@pytest.mark.parametrize(("orientation", "size"), [(1, (1200, 800)), *((n, (300, 200)) for n in range(2, 9))])
def test_camera_raw_is_developed_upright_at_full_size(orientation, size):
    upright = COFFEE.resize(size)
    stored = upright.transpose(INVERSE_TRANSPOSES[orientation]) if orientation > 1 else upright
    assert compute_mean_difference(encode_raw(stored, orientation=orientation), encode_jpeg(upright)) < 15


def test_camera_raw_without_format_marker_is_not_read_as_its_thumbnail():
    working_copy = create_working_copy(encode_raw(COFFEE, is_dng=False))
    assert (working_copy.width, working_copy.height) == COFFEE.size
    with pytest.raises(UnreadablePhoto, match="only a preview"):
        create_working_copy(encode_raw(COFFEE, is_dng=False).replace(b"\x0f\x01\x02\0", b"\x0d\x01\x02\0", 1))


def test_tiff_with_leading_thumbnail_is_read_at_full_size():
    with tifffile.TiffWriter(buffer := BytesIO()) as tiff:
        tiff.write(np.asarray(CAT.resize((16, 12))), subfiletype=1, extratags=[(271, "s", 0, "Nikon")])
        tiff.write(np.asarray(CAT))
    assert compute_mean_difference(buffer.getvalue(), encode_jpeg(CAT)) < 3


def flip_byte(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def corrupt_png_checksum(data, chunk_type):
    start = data.index(chunk_type)
    return flip_byte(data, start + 4 + int.from_bytes(data[start - 4 : start]))


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        *((name, lambda data: data[:-2]) for name in ["jpeg-gps", "jpeg-progressive", "jpeg-cmyk"]),
        *((name, lambda data: data[:-9]) for name in ["jpeg-gps", "jpeg-progressive"]),
        ("jpeg-orientation-6", lambda data: data[:-2] + bytes(5000)),
        ("jpeg-progressive", lambda data: data[:-2] + data),
        ("jpeg-gps", lambda data: data[:2] + b"\xff\xe0\0\7JFIF\0" + data[2:]),
        ("jpeg-gps", lambda data: data[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + data[2:]),
        ("png-display-p3", lambda data: corrupt_png_checksum(data, b"iCCP")),
        ("png-orientation-6", lambda data: corrupt_png_checksum(data, b"eXIf")),
        ("png", lambda data: corrupt_png_checksum(data, b"IDAT")),
        ("png", lambda data: data[:33] + b"\0\0\0\1pHYs\0\0\0\0\0" + data[33:]),
        ("png", lambda data: data[:-12]),
        ("png", lambda data: data[:-18]),
        ("png", lambda data: data[:-12] + b"\0\0\1\0tEXtComment"),
        ("webp", lambda data: data[:4] + bytes(4) + data[8:]),
        ("webp-orientation-1", lambda data: data[:-5]),
        ("avif-gps", lambda data: data.replace(b"MM\0*", b"????")),
        ("tiff-16-bit", lambda data: data.replace(b"\x31\1\2\0\x0c\0\0\0", b"\x31\1\2\0\xff\xff\xff\0")),
        ("gif", lambda data: data[:-1]),
        ("bmp", lambda data: data[:2] + bytes(4) + data[6:]),
    ],
)
def test_intact_pixels_in_corrupt_container_are_decoded(name, corrupt):
    data = VARIANTS[name](CAT)
    assert corrupt(data) != data
    assert compute_mean_difference(corrupt(data), data) < 0.1


def test_png_with_corrupt_pixel_data_raises_unreadable():
    data = encode_image(CAT, "PNG", compress_level=0)
    with pytest.raises(UnreadablePhoto):
        create_working_copy(flip_byte(data, 100))


@pytest.mark.parametrize("tile_size", [0, 128])
def test_heic_with_truncated_trailing_metadata_is_decoded(tile_size):
    data = encode_heic(pillow_heif.from_pillow(CAT.resize((300, 200))), xmp=b"x" * 100, tile_size=tile_size)
    assert compute_mean_difference(data[:-50], data) < 1


def test_decoding_neither_changes_nor_depends_on_process_settings(tmp_path):
    for name in ["jpeg-broken-exif", "png", "webp", "avif", "tiff", "gif", "bmp"]:
        (tmp_path / name).write_bytes(VARIANTS[name](CAT))
    script = """
import logging, pathlib, warnings
import numpy
from PIL import Image, ImageFile

def get_settings():
    return (
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, Image.core.get_block_size(),
        list(warnings.filters), logging.getLogger("PIL.TiffImagePlugin").disabled, Image.OPEN.get("HEIF"),
    )

Image.MAX_IMAGE_PIXELS = 100
warnings.simplefilter("error")
expected = get_settings()
from segsearch.imaging.working_copy import create_working_copy
assert {create_working_copy(path.read_bytes()).width for path in pathlib.Path().iterdir()} == {451}
assert get_settings() == expected
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


class BlockingFile(BytesIO):
    """A file whose read number `blocked_read` waits for `release`. A large image is read twice."""

    def __init__(self, data, blocked_read, started, release):
        super().__init__(data)
        self.remaining_reads, self.started, self.release = blocked_read, started, release

    def read(self):
        self.remaining_reads -= 1
        if not self.remaining_reads:
            self.started.release()
            self.release.wait(60)
        return super().read()


@pytest.mark.parametrize(("size", "blocked_read", "thread_count"), [((8, 8), 1, 3), ((2100, 2000), 2, 1)])
def test_bulk_decodes_are_bounded_by_cores_and_do_not_block_urgent_decode(size, blocked_read, thread_count):
    data = encode_image(Image.new("L", size), "PNG")
    started, release = threading.Semaphore(0), threading.Event()
    files = [BlockingFile(data, blocked_read, started, release) for _ in range(6)]
    with ThreadPoolExecutor(7) as executor:
        try:
            bulk = [executor.submit(create_working_copy, file, cores=3) for file in files]
            assert all(started.acquire(timeout=30) for _ in range(thread_count))
            urgent = executor.submit(create_working_copy, data, urgent=True, cores=3).result(30)
            assert not started.acquire(timeout=0.1)
        finally:
            release.set()
    assert [future.result() for future in bulk] == [urgent] * 6


def test_hdr_highlight_preserves_hue():
    highlight = encode_with_cicp(Image.new("RGB", (16, 16), (255, 160, 60)), partial(to_pq, gain=5), "PNG")
    assert decode_pixels(create_working_copy(highlight).jpeg)[8, 8] == pytest.approx((255, 160, 60), abs=5)


def test_transparent_heic_is_composited_on_white():
    expected = CAT.resize((150, 100))
    expected.paste("white", (0, 0, 64, 100))
    assert (
        compute_mean_difference((HEIC_DIRECTORY / "cat-cut-out.heic").read_bytes(), encode_jpeg(expected)) < 5
    )


@pytest.mark.parametrize(
    ("mode", "transparent_value", "opaque_value", "format", "options"),
    [
        ("RGBA", (255, 0, 0, 0), (0, 0, 0, 255), "PNG", {}),
        ("LA", (0, 0), (0, 255), "PNG", {}),
        ("RGB", (255, 0, 0), (0, 0, 0), "PNG", {"transparency": (255, 0, 0)}),
        ("L", 90, 0, "PNG", {"transparency": 90}),
        ("I;16", 9000, 0, "PNG", {"transparency": 9000}),
        ("P", 1, 0, "PNG", {"transparency": 1}),
        ("P", 1, 0, "PNG", {"transparency": b"\xfe\x01"}),
        ("P", 1, 0, "GIF", {"transparency": 1, "disposal": 2}),
        ("PA", (1, 0), (0, 255), "TIFF", {}),
    ],
)
def test_transparent_pixels_become_white_and_black_is_preserved(
    mode, transparent_value, opaque_value, format, options
):
    image = Image.new(mode, (32, 16), transparent_value)
    image.paste(Image.new(mode, (16, 16), opaque_value))
    if mode.startswith("P"):
        image.putpalette([0, 0, 0, 255, 0, 0])
    result = decode_pixels(create_working_copy(encode_image(image, format, **options)).jpeg)
    assert result[:, :16].max() < 5
    assert result[:, 16:].min() > 250


def test_16_bit_png_transparent_colour_becomes_white():
    colour = struct.pack(">3H", 0x8012, 0x1034, 0x2056)
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", 1, 1, 16, 2),
        b"tRNS" + colour,
        b"IDAT" + zlib.compress(b"\0" + colour),
        b"IEND",
    ]
    body = b"".join((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    assert decode_pixels(create_working_copy(b"\x89PNG\r\n\x1a\n" + body).jpeg).min() > 250


def test_non_finite_floats_do_not_affect_other_pixels():
    values = np.full((32, 32), 0.5, np.float32)
    values[0, :3] = np.nan, np.inf, -np.inf
    assert decode_pixels(create_working_copy(encode_tiff(values)).jpeg)[16:] == pytest.approx(128, abs=1)


@pytest.mark.parametrize("orientation", [0, 9])
def test_invalid_orientation_is_ignored(orientation):
    assert compute_mean_difference(encode_with_orientation(CAT, "JPEG", orientation), encode_jpeg(CAT)) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("size", "working_size", "thumbnail_size"),
    [
        ((1, 1), (1, 1), (1, 1)),
        ((300, 200), (300, 200), (300, 200)),
        ((1026, 2052), (256, 512), (160, 320)),
        ((800, 30_000), (14, 512), (9, 320)),
        ((20_000, 1), (512, 1), (320, 1)),
    ],
)
def test_working_copy_and_thumbnail_are_bounded_and_not_upscaled(format, size, working_size, thumbnail_size):
    working_copy = create_working_copy(encode_image(Image.new("L", size, 200), format))
    thumbnail_image = Image.open(BytesIO(create_thumbnail(working_copy.jpeg)))
    assert (working_copy.width, working_copy.height) == size
    assert decode_pixels(working_copy.jpeg).shape == (*working_size[::-1], 3)
    assert decode_pixels(working_copy.jpeg).mean() == pytest.approx(200, abs=1)
    assert (thumbnail_image.format, thumbnail_image.size) == ("JPEG", thumbnail_size)


@pytest.mark.parametrize("size", [(40, 30), (600, 400)])
@pytest.mark.parametrize(
    "encoder",
    [encode_with_metadata, lambda image: encode_with_metadata(image, "WEBP"), VARIANTS["jpeg-display-p3"]],
)
def test_working_copy_and_thumbnail_contain_no_metadata(encoder, size):
    working_copy = create_working_copy(encoder(COFFEE.resize(size))).jpeg
    for jpeg in [working_copy, create_thumbnail(working_copy)]:
        assert [segment for segment, _ in Image.open(BytesIO(jpeg)).applist] == ["APP0"]
        assert b"secret" not in jpeg


def test_concurrent_decoding_matches_sequential():
    files = [VARIANTS[name](CAT) for name in ["jpeg-display-p3", "jpeg-cmyk-profile", "avif", "png"]]
    with ThreadPoolExecutor(40) as executor:
        assert (
            list(executor.map(create_working_copy, files * 10))
            == [create_working_copy(file) for file in files] * 10
        )


def test_camera_and_editor_samples_are_decoded_upright():
    """Check the repository's HEIC files, and also the files in `SAMPLES_DIRECTORY` if it exists."""
    files = [
        *HEIC_DIRECTORY.glob("cat-*"),
        *(path for path in SAMPLES_DIRECTORY.glob("*/*") if path.stem != "LICENSE"),
    ]
    equivalent_pairs = [(HEIC_DIRECTORY / "cat-1.heic", HEIC_DIRECTORY / "cat-6.heic")]
    if SAMPLES_DIRECTORY.exists():
        equivalent_pairs += [
            (SAMPLES_DIRECTORY / "avif/kimono.jpg", path) for path in SAMPLES_DIRECTORY.glob("avif/*.avif")
        ]
        equivalent_pairs += [
            (SAMPLES_DIRECTORY / "orientation/Landscape_1.jpg", path)
            for path in SAMPLES_DIRECTORY.glob("orient*/*.jpg")
        ]
    for path in files:
        assert decode_pixels(create_working_copy(path.read_bytes()).jpeg).std() > 2, path
    for first, second in equivalent_pairs:
        assert compute_mean_difference(first.read_bytes(), second.read_bytes()) < 5, second
