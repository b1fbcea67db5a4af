"""Minimal ICC profiles and CICP code points, each with the matching conversion from sRGB."""

import struct

import numpy as np
from PIL import Image

D50 = (0.9642, 1.0, 0.8249)
# Each column is a primary in XYZ, adapted to D50.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
P3 = np.array([[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]])
BT2020 = np.array([[0.6734, 0.1656, 0.1251], [0.2790, 0.6753, 0.0456], [-0.0019, 0.0300, 0.7973]])
ADOBE = np.array([[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]])
GAMMA = 1.4
"""Differs enough from the sRGB transfer curve that ignoring the profile changes the pixels."""
RAMP = np.linspace(0, 1, 256)


def linearise_srgb(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def _to_image(mode, values):
    return Image.frombytes(mode, values.shape[1::-1], np.rint(values * 255).astype(np.uint8).tobytes())


def _encode_s15_fixed16(values):
    return np.rint(np.asarray(values) * 65536).astype(">i4").tobytes()


def _encode_uint16(values):
    return np.rint(np.asarray(values) * 65535).astype(">u2").tobytes()


def _encode_xyz_tag(values):
    return b"XYZ " + bytes(4) + _encode_s15_fixed16(values)


def _encode_curve_tag(values):
    return b"curv" + struct.pack(">4xI", len(values)) + _encode_uint16(values)


def _build_profile(device_class, colour_space, tags):
    tags = {"wtpt": _encode_xyz_tag(D50), **tags}
    start = 132 + 12 * len(tags)
    table = body = b""
    for name, tag in tags.items():
        table += struct.pack(">4sII", name.encode(), start + len(body), len(tag))
        body += tag + bytes(-len(tag) % 4)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", start + len(body), 0x2100000, device_class, colour_space, b"XYZ ", b"acsp"
    )
    return (header + _encode_s15_fixed16(D50)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def to_display_p3(image):
    """Return `image` converted to Display P3, and the ICC profile."""
    linear_rgb = (linearise_srgb(np.asarray(image) / 255) @ (np.linalg.inv(P3) @ SRGB).T).clip(0, 1)
    tags = {f"{name}XYZ": _encode_xyz_tag(primary) for name, primary in zip("rgb", P3.T, strict=True)}
    tags |= {f"{name}TRC": _encode_curve_tag(linearise_srgb(RAMP)) for name in "rgb"}
    return _to_image("RGB", np.interp(linear_rgb, linearise_srgb(RAMP), RAMP)), _build_profile(
        b"mntr", b"RGB ", tags
    )


def to_adobe_rgb(image):
    linear_rgb = (linearise_srgb(np.asarray(image) / 255) @ (np.linalg.inv(ADOBE) @ SRGB).T).clip(0, 1)
    return _to_image("RGB", linear_rgb ** (256 / 563)), None


def to_p3_cicp(image):
    return to_display_p3(image)[0], (12, 13)


def _to_nits(image):
    return 203 * (linearise_srgb(np.asarray(image) / 255) @ (np.linalg.inv(BT2020) @ SRGB).T).clip(1e-9)


def to_pq(image, gain=1):
    power = (gain * _to_nits(image) / 10_000) ** (2610 / 16384)
    return _to_image("RGB", ((3424 + 32 * 2413 * power) / (4096 + 32 * 2392 * power)) ** (2523 / 32)), (9, 16)


def to_hlg(image):
    display_light = _to_nits(image) / 1000
    scene_light = display_light * (display_light @ [[0.2627], [0.6780], [0.0593]]) ** (-1 / 6)
    log_segment = 0.17883277 * np.log((12 * scene_light).clip(1) - 0.28466892) + 0.55991073
    return _to_image("RGB", np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), log_segment)), (9, 18)


def to_grey_gamma(image):
    """Return `image` in greyscale with a `GAMMA` transfer curve, and the ICC profile."""
    values = linearise_srgb(np.asarray(image.convert("L")) / 255) ** (1 / GAMMA)
    return _to_image("L", values), _build_profile(b"mntr", b"GRAY", {"kTRC": _encode_curve_tag(RAMP**GAMMA)})


def to_press_cmyk(image):
    """Return `image` in a synthetic CMYK space whose inks each absorb one primary, and the ICC profile."""
    inks = 1 - linearise_srgb(np.asarray(image) / 255) ** (1 / GAMMA)
    corners = [SRGB @ (1 - np.array(cmy)) * (1 - k) / 2 for *cmy, k in np.ndindex(2, 2, 2, 2)]
    table = (
        b"mft2" + struct.pack(">4x3Bx", 4, 3, 2) + _encode_s15_fixed16(np.eye(3)) + struct.pack(">HH", 256, 2)
    )
    table += (
        _encode_uint16(1 - (1 - RAMP) ** GAMMA) * 4 + _encode_uint16(corners) + _encode_uint16([0, 1]) * 3
    )
    cmyk = np.dstack([inks, np.zeros(inks.shape[:2])])
    return _to_image("CMYK", cmyk), _build_profile(b"prtr", b"CMYK", {"A2B0": table})
