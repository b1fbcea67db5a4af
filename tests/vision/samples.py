"""Sample images from scikit-image."""

from io import BytesIO
from pathlib import Path

from PIL import Image
from skimage.data import data_dir

from segsearch.imaging.working_copy import create_working_copy

FILES = {
    "person": "astronaut.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "motorcycle": "motorcycle_left.png",
    "motorcycle again": "motorcycle_right.png",
    "rocket": "rocket.jpg",
}


def load_image(name):
    with Image.open(Path(data_dir) / FILES[name]) as file:
        return file.convert("RGB")


def to_working_copy(image):
    buffer = BytesIO()
    image.save(buffer, "JPEG", quality=95)
    return create_working_copy(buffer.getvalue())


def load_working_copy(name):
    return to_working_copy(load_image(name))
