"""Sample images, from those bundled with scikit-image."""

from functools import cache
from importlib.resources import files
from io import BytesIO

from PIL import Image

FILES = {
    "astronaut": "astronaut.png",
    "cameraman": "camera.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "motorcycle": "motorcycle_left.png",
    "motorcycle-again": "motorcycle_right.png",
    "rocket": "rocket.jpg",
}
NAMES = [*FILES, "astronaut-and-cat", "cat-and-motorcycle"]


@cache
def load_image(name):
    """Return the named image. `a-and-b` is images `a` and `b` side by side."""
    if name in FILES:
        return Image.open(files("skimage.data") / FILES[name]).convert("RGB")
    composite = Image.new("RGB", (800, 400))
    for index, component in enumerate(name.split("-and-")):
        composite.paste(load_image(component).resize((400, 400)), (400 * index, 0))
    return composite


@cache
def make_jpeg(name, trim=0):
    """Return the image as JPEG. `trim` crops that many pixels from the left, for a near-duplicate."""
    image, file = load_image(name), BytesIO()
    image.crop((trim, 0, *image.size)).save(file, "JPEG", quality=92)
    return file.getvalue()


def make_blank_png():
    file = BytesIO()
    Image.new("RGB", (200, 150), "white").save(file, "PNG")
    return file.getvalue()


def write_images(directory, names=NAMES):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (directory / f"{name}.jpg").write_bytes(make_jpeg(name))
    return directory
