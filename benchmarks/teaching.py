"""Precision and recall of custom concepts, each taught from five examples, on Wang and MSRC images."""

import random
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.scale.sample import DATA_DIRECTORY
from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.concepts import read_classes
from segsearch.core.uploads import Upload
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.schemas import SearchOptions
from segsearch.services.concepts import LabelledBox
from segsearch.services.container import Services
from segsearch.settings import Settings
from segsearch.vision.region_extraction import compute_bounding_box

CONCEPT_SOURCES = {
    "dinosaur": ("wang/dinosaurs", None),
    "rose": ("wang/flowers", None),
    "meal": ("wang/food", None),
    "monument": ("wang/buildings", None),
    "signpost": ("msrc-v2/images/11", "sign"),
    "bookshelf": ("msrc-v2/images/13", "book"),
}
"""Each concept's image directory, and the mask class that gives its boxes. Wang has no masks."""
EXAMPLE_COUNT = 5


def run(draws: int = 5) -> dict:
    files = sorted([*DATA_DIRECTORY.glob("wang/*/*"), *DATA_DIRECTORY.glob("msrc-v2/images/*/*")])
    if not files:
        raise SystemExit(f"This benchmark needs the Wang and MSRC v2 images, in {DATA_DIRECTORY}.")
    with TemporaryDirectory() as directory:
        settings = Settings.model_construct(data=Path(directory), max_page=len(files), max_depth=len(files))
        with open_embedded_services(settings) as services:
            list(
                services.ingest_pipeline.add_images(
                    DEFAULT_COLLECTION, [Upload(file, _get_image_id(file)) for file in files]
                )
            )
            by_concept = {
                concept: _average_metrics(
                    [_evaluate_concept(services, concept, seed) for seed in range(draws)]
                )
                for concept in CONCEPT_SOURCES
            }
    return {
        "photos": len(files),
        "least_precision_at_10": min(metrics["precision_at_10"] for metrics in by_concept.values()),
        **by_concept,
    }


def _evaluate_concept(services: Services, concept: str, seed: int) -> dict[str, float]:
    """Teach `concept` and score a search for it. The example images are excluded from the metrics."""
    directory, class_name = CONCEPT_SOURCES[concept]
    files = sorted((DATA_DIRECTORY / directory).iterdir())
    examples = random.Random(seed).sample(
        [f for f in files if not class_name or _read_mask(f, class_name).any()], EXAMPLE_COUNT
    )
    masks = {file: _read_mask(file, class_name) for file in examples if class_name}
    labelled_boxes = [
        LabelledBox(
            _get_image_id(f), compute_bounding_box(masks[f], masks[f].shape[::-1]) if class_name else None
        )
        for f in examples
    ]
    start = time.perf_counter()
    services.concept_trainer.teach_concept(DEFAULT_COLLECTION, concept, labelled_boxes)
    page = services.search_service.search_images(
        DEFAULT_COLLECTION, None, SearchOptions(concepts=[concept], limit=services.settings.max_page)
    )
    elapsed = time.perf_counter() - start
    services.concept_trainer.delete_concept(DEFAULT_COLLECTION, concept)

    result_ids = [
        r.record.image_id for r in page.results if r.record.image_id not in map(_get_image_id, examples)
    ]
    is_relevant = [image_id.startswith(f"{directory}/") for image_id in result_ids]
    return {
        "precision_at_10": sum(is_relevant[:10]) / 10,
        "precision": sum(is_relevant) / max(len(is_relevant), 1),
        "recall": sum(is_relevant) / (len(files) - EXAMPLE_COUNT),
        "seconds": elapsed,
    }


def _get_image_id(file: Path) -> str:
    return file.relative_to(DATA_DIRECTORY).as_posix()


def _read_mask(file: Path, class_name: str) -> np.ndarray:
    with Image.open(DATA_DIRECTORY / "msrc-v2" / "masks" / f"{file.stem}.png") as mask:
        return np.asarray(mask) == read_classes(DATA_DIRECTORY / "msrc-v2" / "classes.txt").index(class_name)


def _average_metrics(trials: list[dict[str, float]]) -> dict[str, float]:
    return {name: round(fmean(trial[name] for trial in trials), 3) for name in trials[0]}
