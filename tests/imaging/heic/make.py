"""Generate the HEIC fixtures in this directory.

Run `python -m tests.imaging.heic.make DIRECTORY`.
DIRECTORY is scikit-image's data directory, for `chelsea.png` (CC0, by Stefan van der Walt) and
`coffee.png` (CC0, by Rachel Michetti).
"""

import sys
from pathlib import Path

import pillow_heif
from PIL import Image

from tests.imaging.profiles import to_display_p3, to_pq

OUTPUT_DIRECTORY = Path(__file__).parent
INVERSE_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
}
INVERSE_TRANSPOSES |= {7: "TRANSVERSE", 8: "ROTATE_270"}

if __name__ == "__main__":
    pillow_heif.register_heif_opener()
    cat = Image.open(Path(sys.argv[1], "chelsea.png")).convert("RGB").resize((150, 100))
    cat.info = {}
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        stored = (
            cat.transpose(Image.Transpose[INVERSE_TRANSPOSES[orientation]])
            if orientation in INVERSE_TRANSPOSES
            else cat
        )
        stored.save(OUTPUT_DIRECTORY / f"cat-{orientation}.heic", quality=45, exif=exif.tobytes())

    pixels_16_bit = bytes(byte for byte in cat.tobytes() for _ in range(2))
    pillow_heif.from_bytes("RGB;16", cat.size, pixels_16_bit).save(
        OUTPUT_DIRECTORY / "cat-10-bit.heic", quality=45
    )

    transparent = cat.convert("RGBA")
    transparent.paste((0, 0, 0, 0), (0, 0, 64, 100))
    transparent.save(OUTPUT_DIRECTORY / "cat-cut-out.heic", quality=45)

    coffee, profile = to_display_p3(Image.open(Path(sys.argv[1], "coffee.png")).resize((150, 100)))
    coffee.save(OUTPUT_DIRECTORY / "coffee-display-p3.heic", quality=60, icc_profile=profile)

    coffee, (primaries, transfer) = to_pq(Image.open(Path(sys.argv[1], "coffee.png")).resize((150, 100)))
    cicp_options = {
        "color_primaries": primaries,
        "transfer_characteristics": transfer,
        "matrix_coefficients": 9,
    }
    pixels_16_bit = bytes(byte for byte in coffee.tobytes() for _ in range(2))
    pillow_heif.from_bytes("RGB;16", coffee.size, pixels_16_bit).save(
        OUTPUT_DIRECTORY / "coffee-hdr.heic", quality=70, **cicp_options
    )

    # Mimic a phone camera: 512-pixel tiles, stored rotated by 90 degrees.
    exif[274] = 6
    large = Image.new("RGB", (8000, 6000), "teal")
    large.save(
        OUTPUT_DIRECTORY / "48-megapixels.heic",
        exif=exif.tobytes(),
        tile_size=512,
        enc_params={"preset": "ultrafast"},
    )
