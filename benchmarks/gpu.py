"""GPU throughput, and whether fp16 GPU vectors can share an index with CPU vectors."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.ingest import write_jpegs
from segsearch.core.types import OBJECT, Analysis, WorkingCopy
from segsearch.errors import ModelUnavailable
from segsearch.imaging.working_copy import PixelLimits, create_working_copy
from segsearch.settings import Settings
from segsearch.vision.model import Model, load_model
from segsearch.vision.onnx_session import GPU_BATCH_SIZE, Runtime
from segsearch_workers.worker import GPU_THREAD_COUNT

MIN_MEAN_COSINE = 0.97
MIN_CONCEPT_AGREEMENT = 0.9
MIN_RECALL_AT_1 = 0.95
MIN_REGION_CONFIDENCE = 0.85
"""Regions below this confidence are not compared: rounding can move them across their threshold."""


def run(photos: int = 2048, compared: int = 200) -> dict[str, object]:
    """Compare GPU and CPU on `compared` images, and repeat those up to `photos` to measure throughput."""
    settings = Settings()
    try:
        Runtime("cuda")
        with TemporaryDirectory() as directory:
            limits = PixelLimits(settings.max_jpeg_pixels, settings.max_pixels)
            files = write_jpegs(Path(directory, "photos"), compared)
            working_copies = [create_working_copy(file.read_bytes(), limits) for file in files]
        metrics = {}
        for model in "siglip2-base", "dinov2-small", "resnet101":
            gpu = load_model(model, device="cuda", weights_directory=settings.weights)
            cpu = load_model(model, weights_directory=settings.weights)
            metrics[model] = compare_devices(gpu, cpu, working_copies, photos, settings.cores)
            print(model, metrics[model])
    except ModelUnavailable as error:
        raise SystemExit(f"Error: {error}") from None
    return {"photos": photos, "compared": compared, **metrics}


def compare_devices(
    gpu: Model, cpu: Model, working_copies: list[WorkingCopy], image_count: int, cores: int
) -> dict[str, object]:
    """Run both models as a worker does. The GPU's first pass, which tunes its kernels, is not timed."""
    cpu_analyses, cpu_rate = time_analysis(cpu, working_copies, thread_count=cores, batch_size=1)
    gpu_analyses, _ = time_analysis(gpu, working_copies, GPU_THREAD_COUNT, GPU_BATCH_SIZE)
    _, gpu_rate = time_analysis(
        gpu,
        [working_copies[n % len(working_copies)] for n in range(image_count)],
        GPU_THREAD_COUNT,
        GPU_BATCH_SIZE,
    )
    return {
        **compute_agreement(gpu_analyses, cpu_analyses),
        "gpu_photos_per_second": round(gpu_rate, 1),
        "cpu_photos_per_second": round(cpu_rate, 1),
    }


def time_analysis(
    model: Model, working_copies: list[WorkingCopy], thread_count: int, batch_size: int
) -> tuple[list[Analysis], float]:
    batches = [
        working_copies[start : start + batch_size] for start in range(0, len(working_copies), batch_size)
    ]
    start_time = time.perf_counter()
    with ThreadPoolExecutor(thread_count) as pool:
        analyses = [analysis for batch in pool.map(model.analyse_images, batches) for analysis in batch]
    return analyses, len(working_copies) / (time.perf_counter() - start_time)


def compute_agreement(actual: Sequence[Analysis], expected: Sequence[Analysis]) -> dict[str, object]:
    """Compare two analyses of each image. `found_first` is recall@1 of `actual` vectors among `expected`."""
    cosines = (
        np.stack([analysis.vector for analysis in actual]) @ np.stack([other.vector for other in expected]).T
    )
    region_cosines, region_count = [], 0
    for analysis, other in (*zip(actual, expected, strict=True), *zip(expected, actual, strict=True)):
        for region in (
            r for r in analysis.regions if r.confidence >= MIN_REGION_CONFIDENCE and r.concept != OBJECT
        ):
            match_cosines = [
                float(region.vector @ r.vector) for r in other.regions if r.concept == region.concept
            ]
            region_cosines += sorted(match_cosines)[-1:]
            region_count += 1

    image_cosine, region_cosine = float(cosines.diagonal().mean()), float(np.mean(region_cosines or [0]))
    concept_agreement = len(region_cosines) / max(region_count, 1)
    recall_at_1 = float(np.mean(cosines.argmax(axis=1) == np.arange(len(actual))))
    return {
        "mean_cosine": round(image_cosine, 4),
        "min_cosine": round(float(cosines.diagonal().min()), 4),
        "mean_region_cosine": round(region_cosine, 4),
        "same_concepts": round(concept_agreement, 4),
        "found_first": round(recall_at_1, 4),
        "agrees": min(image_cosine, region_cosine) >= MIN_MEAN_COSINE
        and concept_agreement >= MIN_CONCEPT_AGREEMENT
        and recall_at_1 >= MIN_RECALL_AT_1,
    }
