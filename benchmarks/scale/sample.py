"""Analyses of real images, from which collections of any size are synthesised."""

import random
from importlib.resources import files
from io import BytesIO
from pathlib import Path

from PIL import Image

from segsearch.core import serialisation
from segsearch.core.concurrency import map_ordered
from segsearch.core.types import Analysis
from segsearch.imaging.working_copy import create_working_copy
from segsearch.settings import Settings
from segsearch.vision.model import load_model
from segsearch.vision.registry import DEFAULT_MODEL, get_model_info

ROOT = Path(__file__).resolve().parents[2]
DATA_DIRECTORY = ROOT.parent / "shared" / "data"
IMAGE_COUNTS_BY_DIRECTORY = {"voc2007/JPEGImages": 1100, "sift-flow/images": 400}
SAMPLE_FILE_NAMES = (
    "astronaut.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "grass.png",
    "rocket.jpg",
)


def load_real_analyses(model_name: str = DEFAULT_MODEL) -> list[Analysis]:
    """Return cached analyses of 1,500 VOC and SIFT Flow images, or else of scikit-image collages."""
    source = "datasets" if DATA_DIRECTORY.exists() else "collages"
    cache_path = ROOT / ".cache" / f"analyses-{source}-{get_model_info(model_name).id}.msgpack"
    if not cache_path.exists():
        print("Analysing the real images, once.")
        model, rng = load_model(model_name), random.Random(0)
        images = (
            _sample_dataset_images(rng)
            if DATA_DIRECTORY.exists()
            else [_make_collage(rng) for _ in range(600)]
        )
        analyses = list(
            map_ordered(
                lambda data: model.analyse_images([create_working_copy(data)])[0], images, Settings().cores
            )
        )
        rng.shuffle(analyses)
        cache_path.parent.mkdir(exist_ok=True)
        cache_path.write_bytes(serialisation.encode(analyses))
    return serialisation.decode(cache_path.read_bytes(), list[Analysis])


def _sample_dataset_images(rng: random.Random) -> list[bytes]:
    samples = [
        rng.sample(sorted((DATA_DIRECTORY / directory).iterdir()), count)
        for directory, count in IMAGE_COUNTS_BY_DIRECTORY.items()
    ]
    return [path.read_bytes() for paths in samples for path in paths]


def _make_collage(rng: random.Random) -> bytes:
    collage, file = Image.new("RGB", (480, 360)), BytesIO()
    for corner in (0, 0), (240, 0), (0, 180), (240, 180):
        with Image.open(str(files("skimage.data") / rng.choice(SAMPLE_FILE_NAMES))) as image:
            left, top, right, bottom = (rng.uniform(0, 0.25) * side for side in image.size * 2)
            collage.paste(
                image.resize((240, 180), box=(left, top, image.width - right, image.height - bottom)), corner
            )
    collage.save(file, "JPEG")
    return file.getvalue()
