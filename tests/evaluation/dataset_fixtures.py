"""Labelled datasets built from a real cat image and a real astronaut image, and helpers to score them."""

from pathlib import Path

import numpy as np
from PIL import Image
from rich.progress import Progress

from segsearch.settings import Settings
from segsearch_workers.datasets.ground_truth import EMPTY_BOX, GroundTruth
from segsearch_workers.datasets.masks import read_mask_dataset
from segsearch_workers.evaluation import EvaluationContext
from segsearch_workers.evaluation.analysis_cache import CachedAnalyser
from segsearch_workers.evaluation.segmentation import score_masks
from tests.vision.samples import load_image

MODEL = "dinov2-small"
SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
CONCEPT_COMBINATIONS = (("cat",), ("person",), ("cat", "person"))
TILE_SIZE = 200
OBJECT_XML_TEMPLATE = """<object><name>{}</name><difficult>{}</difficult>
<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"""


def make_ground_truth(name, prominent="", difficult=""):
    return GroundTruth(
        Path(str(name)),
        frozenset(prominent.split()),
        frozenset(f"{prominent} {difficult}".split()),
        EMPTY_BOX,
    )


def make_scene(image_index):
    """Return an image and its concepts. The crop depends on `image_index`, so every image is distinct."""
    concepts = CONCEPT_COMBINATIONS[image_index % len(CONCEPT_COMBINATIONS)]
    image = Image.new("RGB", (TILE_SIZE * len(concepts), TILE_SIZE))
    for tile_index, concept in enumerate(concepts):
        crop = load_image(concept).crop((40 + image_index, 0, 380 + image_index, 300))
        image.paste(crop.resize((TILE_SIZE, TILE_SIZE)), (TILE_SIZE * tile_index, 0))
    return image, concepts


def write_annotation(directory, stem, objects):
    """Write a VOC annotation. Each of `objects` is (name, difficult, xmin, ymin, xmax, ymax)."""
    body = "".join(OBJECT_XML_TEMPLATE.format(*fields) for fields in objects)
    (directory / "Annotations" / f"{stem}.xml").write_text(f"<annotation>{body}</annotation>")


def write_voc_dataset(directory, image_count, split="test"):
    for subdirectory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (directory / subdirectory).mkdir(parents=True)
    for image_index in range(image_count):
        image, concepts = make_scene(image_index)
        image.save(directory / "JPEGImages" / f"{image_index}.jpg")
        write_annotation(
            directory,
            image_index,
            [(c, 0, TILE_SIZE * n + 1, 1, TILE_SIZE * (n + 1), TILE_SIZE) for n, c in enumerate(concepts)],
        )
    write_lines(directory / "ImageSets" / "Main" / f"{split}.txt", range(image_count))
    return directory


def write_mask_dataset(directory, image_count):
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir(parents=True)
    classes = ["cat", "person", "unicorn"]
    for image_index in range(image_count):
        image, concepts = make_scene(image_index)
        image.save(directory / "images" / f"{image_index}.jpg")
        mask = np.hstack([np.full((TILE_SIZE, TILE_SIZE), classes.index(c), np.uint8) for c in concepts])
        Image.fromarray(mask).save(directory / "masks" / f"{image_index}.png")
    write_lines(directory / "classes.txt", classes)
    write_lines(directory / "test.txt", range(image_count))
    return directory


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def make_context(directory, model=MODEL, **options):
    return EvaluationContext(directory, Settings(model=model), Progress(disable=True), **options)


def score_segmentation(model, directory, split):
    return score_masks(CachedAnalyser(model), read_mask_dataset(directory, split))


def list_keys(document):
    """Return the keys of a JSON `document` at every depth."""
    if isinstance(document, dict):
        return set(document) | list_keys(list(document.values()))
    return set().union(*map(list_keys, document)) if isinstance(document, list) else set()
