"""Latency of whole-image methods and region search at scale, and the ingest cost of signatures."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks.ingest import write_jpegs
from benchmarks.scale import HELD_OUT_COUNT
from benchmarks.scale.sample import load_real_analyses
from benchmarks.scale.synthesis import insert_collection
from segsearch import schemas
from segsearch.bootstrap.database import open_repositories
from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.region_vectors import WHOLE_IMAGE_KEY
from segsearch.core.search_methods import SIGNATURES
from segsearch.core.types import Analysis, WorkingCopy
from segsearch.core.uploads import Upload
from segsearch.core.vectors import l2_normalise, quantise_vector
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.db.repositories.images import ImageUpsert, PreparedImage
from segsearch.schemas import SearchOptions
from segsearch.services.container import Services
from segsearch.services.search_responses import to_results_response
from segsearch.services.thumbnail_urls import UrlSigner
from segsearch.settings import Settings
from segsearch.vision import model
from segsearch.vision.region_embedding import PooledEmbedder
from segsearch.vision.segmenter import Segmenter
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import run_segsearch

METHODS = "whole", *SIGNATURES


def run(photos: int = 100_000, queries: int = 200, adds: int = 100) -> dict:
    analyses = load_real_analyses()
    with TemporaryDirectory() as directory:
        metrics = measure_ingest(Path(directory), analyses, adds)
        metrics |= measure_search(
            build_collection(Path(directory), analyses[HELD_OUT_COUNT:], photos), analyses[:queries]
        )
    return {name: round(value, 3) for name, value in metrics.items()}


def build_collection(directory: Path, analyses: Sequence[Analysis], image_count: int) -> Settings:
    print(f"Synthesising, storing and indexing about {image_count:,} images.")
    server = EmbeddedDeployment(directory)
    settings = Settings(data=server.data, database_url=None, model=None)
    with open_repositories(settings) as repositories:
        insert_collection(repositories, analyses, image_count)
    run_segsearch("tree", "--rebuild", variables=server.variables)
    return settings


def measure_search(settings: Settings, queries: Sequence[Analysis]) -> dict[str, float]:
    """Measure the thread CPU time of `POST /search`, excluding the model and HTTP."""
    with open_embedded_services(settings, serving=True) as services:
        _run_search(services, queries[0], SearchOptions())
        metrics = {
            "photos": services.repositories.images.count_images(
                services.repositories.collections.get(DEFAULT_COLLECTION)
            )
        }
        initial_rss = psutil.Process().memory_info().rss
        for method in SIGNATURES:
            metrics[f"{method}_first_ms"] = _measure_cpu_ms(
                _run_search, services, queries[0], SearchOptions(method=method)
            )
            while (
                metrics["photos"] > 10_000
                and not _run_search(services, queries[0], SearchOptions(method=method)).path[0].sub_nodes
            ):
                time.sleep(0.5)
        metrics["signatures_mb"] = (psutil.Process().memory_info().rss - initial_rss) / 1e6

        variants = {method: SearchOptions(method=method) for method in ("regions", *METHODS)}
        variants |= {
            f"{method}_filtered": SearchOptions(method=method, semantic_filter=True) for method in METHODS
        }
        # Interleave the variants, so that machine noise affects them equally.
        times = np.mean(
            [
                [_measure_cpu_ms(_run_search, services, q, variant) for variant in variants.values()]
                for q in queries
            ],
            axis=0,
        )
        metrics |= {f"{name}_ms": float(ms) for name, ms in zip(variants, times, strict=True)}
        metrics["slowest_over_regions"] = float(times[1:].max() / times[0])
        return metrics | {
            f"{name}_recall_at_10": _measure_recall(services, name, queries) for name in SIGNATURES
        }


def _run_search(services: Services, query: Analysis, options: SearchOptions) -> schemas.Results:
    results = to_results_response(
        services.search_service.search_images(DEFAULT_COLLECTION, query, options),
        UrlSigner(DEFAULT_COLLECTION),
    )
    results.model_dump_json()
    return results


def _measure_recall(services: Services, method: str, queries: Sequence[Analysis]) -> float:
    """Return recall@10 of sub-node probing against exhaustive search. Each image's id is its key."""
    signatures = services.repositories.signatures.get_added_signatures(
        services.repositories.collections.get(DEFAULT_COLLECTION), method, 0
    )[WHOLE_IMAGE_KEY]
    vectors, options, recalls = (
        l2_normalise(signatures.get_vectors(slice(None))),
        SearchOptions(method=method, rerank=False, limit=10),
        [],
    )
    for query in queries[:50]:
        expected_keys = signatures.keys[
            np.argsort(vectors @ l2_normalise(quantise_vector(query.signatures[method])))[-10:]
        ]
        result_keys = [int(result.image_id) for result in _run_search(services, query, options).results]
        recalls.append(np.isin(expected_keys, result_keys).mean())
    return float(np.mean(recalls))


def measure_ingest(directory: Path, analyses: Sequence[Analysis], image_count: int) -> dict[str, float]:
    """Measure the CPU time of computing and storing signatures, relative to that of adding JPEG files."""
    files, compute_times_ms = write_jpegs(directory / "images", image_count + 1), []

    def wrap_with_timer(function: Callable) -> Callable:
        def wrapper(*arguments: object) -> object:
            start = time.thread_time()
            result = function(*arguments)
            compute_times_ms.append(1000 * (time.thread_time() - start))
            return result

        return wrapper

    with open_embedded_services(
        Settings(data=directory / "ingest", database_url=None, model=None, cores=1)
    ) as services:
        services.ingest_pipeline.add_image(DEFAULT_COLLECTION, Upload(files.pop()))
        with (
            patch.object(
                model, "compute_default_signatures", wrap_with_timer(model.compute_default_signatures)
            ),
            patch.object(
                PooledEmbedder, "compute_patch_means", wrap_with_timer(PooledEmbedder.compute_patch_means)
            ),
            patch.object(
                Segmenter,
                "_compute_coarse_probabilities",
                wrap_with_timer(Segmenter._compute_coarse_probabilities),
            ),
        ):
            total_ms = sum(
                _measure_cpu_ms(services.ingest_pipeline.add_image, DEFAULT_COLLECTION, Upload(file))
                for file in files
            )
        collection, storage_ms = services.repositories.collections.get(DEFAULT_COLLECTION), 0.0
        for index, analysis in enumerate(analyses[:image_count]):
            for sign, variant in (1, analysis), (-1, replace(analysis, signatures={})):
                prepared_image = PreparedImage(
                    ImageUpsert(f"{index} {sign}", ""), (WorkingCopy(b"", 1, 1), variant)
                )
                storage_ms += sign * _measure_cpu_ms(
                    services.repositories.images.upsert_images, collection, [prepared_image]
                )
    signature_ms = sum(compute_times_ms) + storage_ms
    return {
        "add_ms": total_ms / image_count,
        "signing_ms": signature_ms / image_count,
        "added_share": signature_ms / (total_ms - signature_ms),
    }


def _measure_cpu_ms(function: Callable, *arguments: object) -> float:
    start = time.thread_time()
    function(*arguments)
    return 1000 * (time.thread_time() - start)
