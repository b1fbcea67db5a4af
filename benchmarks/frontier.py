"""Speed and quality of `dinov2-small` at lower patch counts, on images held out from training."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks import baselines
from benchmarks.ingest import write_jpegs
from benchmarks.scale.sample import DATA_DIRECTORY
from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.uploads import Upload
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.settings import Settings
from segsearch.vision import preprocessing
from segsearch.vision.model import load_model
from segsearch_workers.datasets.ground_truth import read_labelled_dataset
from segsearch_workers.datasets.masks import read_mask_dataset
from segsearch_workers.evaluation.analysis_cache import CachedAnalyser
from segsearch_workers.evaluation.metrics import score_concepts
from segsearch_workers.evaluation.segmentation import SegmentationScores, score_masks
from segsearch_workers.training.annotations import is_held_out

MODEL_NAME = "dinov2-small"
GRID_SCALES = (1, 0.85, 0.74, 0.65, 0.6)
"""Scale factors applied to both sides of each patch grid."""


def run(photos: int = 200) -> dict[str, dict[str, float]]:
    """Return metrics keyed by the patch count of a 4:3 image. The timing adds `photos` images."""
    if not all((DATA_DIRECTORY / directory).is_dir() for directory in ("voc2007", "sift-flow")):
        raise SystemExit(f"This benchmark needs VOC2007 and SIFT Flow, in {DATA_DIRECTORY}.")
    metrics = {}
    with TemporaryDirectory() as directory:
        files = write_jpegs(Path(directory, "photos"), photos)
        for scale in GRID_SCALES:
            grids = [
                (round(columns * scale), round(rows * scale)) for columns, rows in preprocessing.GRID_SIZES
            ]
            with patch.object(preprocessing, "GRID_SIZES", grids):
                columns, rows = preprocessing.select_input_size((4, 3), cell_size=1)
                metrics[str(columns * rows)] = measure_speed(files) | measure_quality()
    return metrics


def measure_speed(files: Sequence[Path]) -> dict[str, float]:
    """Measure ingest rate without start-up. The baseline is timed each time, as machine speed drifts."""
    with (
        TemporaryDirectory() as directory,
        open_embedded_services(
            Settings.model_construct(data=Path(directory, "data"), model=MODEL_NAME)
        ) as services,
    ):
        services.ingest_pipeline.add_image(DEFAULT_COLLECTION, Upload(files[0]))
        start = time.perf_counter()
        results = list(
            services.ingest_pipeline.add_images(
                DEFAULT_COLLECTION, [Upload(file, file.name) for file in files[1:]]
            )
        )
        rate = len(results) / (time.perf_counter() - start)
        baseline_rate = baselines.measure_resnet50_throughput(files, Path(directory))
    return {"photos_per_second": round(rate, 1), "speedup_over_resnet50": round(rate / baseline_rate, 2)}


def measure_quality() -> dict[str, float]:
    analyser = CachedAnalyser(load_model(MODEL_NAME))
    voc = read_labelled_dataset(
        DATA_DIRECTORY / "voc2007", "trainval", analyser.model.info.concepts, limit=None
    )
    ground_truths = [ground_truth for ground_truth in voc.images if is_held_out(ground_truth.path.stem)]
    with ThreadPoolExecutor(baselines.CORE_COUNT) as pool:

        def score_segmentation(dataset: str) -> SegmentationScores:
            masks = read_mask_dataset(DATA_DIRECTORY / dataset, "trainval")
            held_out = tuple(sample for sample in masks.images if is_held_out(sample.image_path.stem))
            return score_masks(analyser, replace(masks, images=held_out), pool.map)

        analyses = pool.map(analyser.analyse_image, (ground_truth.path for ground_truth in ground_truths))
        predicted_concepts = (
            voc.concepts & {region.concept for region in analysis.regions} for analysis in analyses
        )
        concept_scores = score_concepts(zip(predicted_concepts, ground_truths, strict=True))
        return {
            "concept_precision": round(concept_scores.precision, 3),
            "concept_recall": round(concept_scores.recall, 3),
            "voc_mean_iou": round(score_segmentation("voc2007").mean_iou, 3),
            "sift_flow_pixel_accuracy": round(score_segmentation("sift-flow").pixel_accuracy, 3),
        }
