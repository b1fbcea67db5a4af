"""Loading of dataset images at full size."""

from pathlib import Path

from PIL import Image, ImageOps


def load_upright_image(path: Path) -> Image.Image:
    """Return the image in RGB with its EXIF orientation applied, as in serving."""
    with Image.open(path) as file:
        return ImageOps.exif_transpose(file).convert("RGB")
