"""Encoders for each supported file variant. Each takes an RGB image and returns the file's bytes.

`VARIANTS` should decode like `encode_jpeg(image)`, and `GREY_VARIANTS` like
`encode_jpeg(image.convert("L"))`.
"""

import struct
from functools import partial
from io import BytesIO

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from tests.imaging.profiles import (
    linearise_srgb,
    to_adobe_rgb,
    to_display_p3,
    to_grey_gamma,
    to_hlg,
    to_p3_cicp,
    to_pq,
    to_press_cmyk,
)

# The transpose from the upright image to the stored pixels, by EXIF orientation.
INVERSE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
SAVE_OPTIONS = {
    "JPEG": {"quality": 95},
    "MPO": {"quality": 95},
    "PNG": {"compress_level": 1},
    "WEBP": {"quality": 95, "method": 0},
    "AVIF": {"quality": 90, "speed": 10},
}


def encode_image(image, format, **options):
    buffer = BytesIO()
    image.save(buffer, format, **SAVE_OPTIONS.get(format, {}) | options)
    return buffer.getvalue()


def encode_jpeg(image):
    return encode_image(image, "JPEG")


def encode_with_orientation(image, format, orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = image.transpose(INVERSE_TRANSPOSES[orientation]) if orientation in INVERSE_TRANSPOSES else image
    return encode_image(stored, format, exif=exif, **options)


def encode_two_frames(image, format):
    return encode_image(image, format, save_all=True, append_images=[ImageOps.invert(image)])


def encode_with_profile(image, space, format):
    converted, profile = space(image)
    return encode_image(converted, format, icc_profile=profile)


def encode_with_cicp(image, space, format):
    """Encode `image` with CICP code points instead of an ICC profile."""
    converted, code_points = space(image)
    if format == "PNG":
        chunks = PngInfo()
        chunks.add(b"cICP", bytes([*code_points, 0, 1]))
        return encode_image(converted, format, pnginfo=chunks)
    data = encode_image(converted, format, quality=100, subsampling="4:4:4")
    return data.replace(b"nclx\0\1\0\x0d", b"nclx" + struct.pack(">HH", *code_points))


def encode_with_alpha(image, format, mode="RGB"):
    """Encode `image` with the lowest alpha that still reproduces it when composited on white."""
    darkness = 255.0 - np.atleast_3d(image.convert(mode))
    alpha = darkness.max(axis=2, keepdims=True)
    colour = 255 - darkness * 255 / np.maximum(alpha, 1)
    return encode_image(Image.fromarray(np.dstack([colour, alpha]).round().astype(np.uint8)), format)


def encode_with_metadata(image, format="JPEG"):
    """Encode `image` with GPS coordinates, and with "secret" in the EXIF, XMP and comment."""
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "secret"
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N", ExifTags.GPS.GPSLatitude: (48, 51, 30)}
    return encode_image(image, format, exif=exif.tobytes(), xmp=b"<x>secret</x>", comment=b"secret")


def encode_tiff(values, **options):
    buffer = BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def encode_raw(image, *, orientation=1, is_dng=True):
    """Encode `image` as an RGGB sensor's data in a sub-IFD, after a thumbnail, as a DNG or NEF does."""
    linear = linearise_srgb(np.asarray(image) / 255)
    rows, columns = np.indices(linear.shape[:2])
    mosaic = np.rint(linear[rows, columns, rows % 2 + columns % 2] * 65535).astype(np.uint16)
    xyz_to_srgb = [32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570]
    tags = [(271, "s", 0, "Test" if is_dng else "NIKON CORPORATION"), (272, "s", 0, "Camera")]
    tags.append((274, "H", 1, orientation))
    if is_dng:
        tags.append((50706, "B", 4, (1, 4, 0, 0)))
        tags.append((50721, "2i", 9, [part for value in xyz_to_srgb for part in (value, 10_000)]))
        tags.append((50728, "2I", 3, [1] * 6))
    buffer = BytesIO()
    with tifffile.TiffWriter(buffer) as tiff:
        tiff.write(np.asarray(image.resize((16, 12))), subfiletype=1, subifds=1, extratags=tags)
        pattern_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
        tiff.write(mosaic, photometric="cfa", extratags=pattern_tags)
    return buffer.getvalue()


def encode_with_exif_colour_space(image, colour_space, interop_index):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.ColorSpace: colour_space,
        ExifTags.IFD.Interop: {1: interop_index},
    }
    return encode_image(image, "JPEG", exif=exif.tobytes())


def to_grey_array(image, white_level, dtype):
    return (np.asarray(image.convert("L")) / 255 * white_level).astype(dtype)


VARIANTS = {
    **{
        name.lower(): partial(encode_image, format=name)
        for name in ["PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"]
    },
    **{
        f"{name.lower()}-orientation-{orientation}": partial(
            encode_with_orientation, format=name, orientation=orientation
        )
        for name in ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"]
        for orientation in range(1, 9)
    },
    **{
        f"{name.lower()}-two-frames": partial(encode_two_frames, format=name)
        for name in ["MPO", "GIF", "PNG", "WEBP", "AVIF", "TIFF"]
    },
    **{
        f"{name.lower()}-display-p3": partial(encode_with_profile, space=to_display_p3, format=name)
        for name in ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"]
    },
    **{
        f"{name.lower()}-translucent": partial(encode_with_alpha, format=name)
        for name in ["PNG", "WEBP", "AVIF", "TIFF"]
    },
    **{
        f"{name.lower()}-{space.__name__}": partial(encode_with_cicp, space=space, format=name)
        for name in ["PNG", "AVIF"]
        for space in [to_p3_cicp, to_pq, to_hlg]
    },
    "jpeg-progressive": partial(encode_image, format="JPEG", progressive=True),
    "jpeg-gps": encode_with_metadata,
    "avif-gps": partial(encode_with_metadata, format="AVIF"),
    "jpeg-trailing-video": lambda image: encode_jpeg(image) + b"\0\0\0\x18ftypmp42" + bytes(range(256)),
    "jpeg-broken-exif": partial(encode_image, format="JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"),
    "jpeg-broken-profile": partial(encode_image, format="JPEG", icc_profile=b"no profile"),
    "jpeg-mismatched-profile": lambda image: encode_image(image, "JPEG", icc_profile=to_press_cmyk(image)[1]),
    "jpeg-exif-adobe-rgb": lambda image: encode_with_exif_colour_space(to_adobe_rgb(image)[0], 65535, "R03"),
    "jpeg-exif-space-two": lambda image: encode_with_exif_colour_space(to_adobe_rgb(image)[0], 2, "R98"),
    "jpeg-exif-uncalibrated": lambda image: encode_with_exif_colour_space(image, 65535, "R98"),
    "jpeg-exif-converted-to-srgb": lambda image: encode_with_exif_colour_space(image, 1, "R03"),
    "jpeg-cmyk": lambda image: encode_image(image.convert("CMYK"), "JPEG"),
    "jpeg-cmyk-profile": partial(encode_with_profile, space=to_press_cmyk, format="JPEG"),
    "tiff-cmyk-profile": partial(encode_with_profile, space=to_press_cmyk, format="TIFF"),
    "bigtiff-orientation-6": partial(encode_with_orientation, format="TIFF", orientation=6, big_tiff=True),
    "tiff-lab": lambda image: encode_image(image.convert("LAB"), "TIFF"),
    "tiff-lzw-orientation-6": partial(
        encode_with_orientation, format="TIFF", orientation=6, compression="tiff_lzw"
    ),
    "tiff-16-bit": lambda image: encode_tiff(np.asarray(image).astype(np.uint16) * 257, photometric="rgb"),
    "png-palette": lambda image: encode_image(image.quantize(), "PNG"),
}

GREY_VARIANTS = {
    "jpeg-grey-profile": partial(encode_with_profile, space=to_grey_gamma, format="JPEG"),
    "png-grey-translucent": partial(encode_with_alpha, format="PNG", mode="L"),
    "png-grey-16-bit": lambda image: encode_image(Image.fromarray(to_grey_array(image, 65535, "u2")), "PNG"),
    "tiff-grey-16-bit": lambda image: encode_tiff(to_grey_array(image, 65535, "<u2")),
    "tiff-grey-16-bit-big-endian": lambda image: encode_tiff(
        to_grey_array(image, 65535, ">u2"), byteorder=">"
    ),
    "tiff-grey-16-bit-inverted": lambda image: encode_tiff(
        ~to_grey_array(image, 65535, "u2"), photometric="miniswhite"
    ),
    "tiff-grey-12-bits-in-16": lambda image: encode_tiff(to_grey_array(image, 4095, "u2")),
    "tiff-grey-16-bits-in-32": lambda image: encode_tiff(to_grey_array(image, 65535, "i4")),
    "tiff-grey-32-bit": lambda image: encode_tiff(to_grey_array(image, 2**32 - 1, "u4")),
    "tiff-grey-32-bit-signed": lambda image: encode_tiff(to_grey_array(image, 2**31 - 1, "i4")),
    "tiff-grey-float-to-1": lambda image: encode_tiff(to_grey_array(image, 1, "f4")),
    "tiff-grey-float-to-255": lambda image: encode_tiff(to_grey_array(image, 255, "f4")),
}
