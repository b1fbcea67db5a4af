"""Search latency and recall at two sizes 10x apart, compared with general-purpose vector indexes."""

import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.scale.baselines import Baselines, compute_recall, select_tuned_metrics
from benchmarks.scale.sample import load_real_analyses
from benchmarks.scale.serving import measure_in_subprocess
from benchmarks.scale.synthesis import insert_regions, sample_box_queries, sample_queries, synthesise_regions
from benchmarks.scale.texts import list_text_queries, search_texts_exactly
from segsearch.bootstrap.database import open_repositories
from segsearch.core.region_vectors import WHOLE_IMAGE_KEY
from segsearch.settings import Settings
from segsearch.vision.registry import DEFAULT_MODEL
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import run_segsearch

HELD_OUT_COUNT = 300


def run(regions: int = 1_000_000, queries: int = 300, model: str = DEFAULT_MODEL) -> dict:
    small, large = (
        _measure_collection(size, queries, model, with_baselines=size == regions)
        for size in (regions // 10, regions)
    )
    return {**large, "growth_10x": round(large["p95_ms"] / small["p95_ms"], 2), "smaller": small}


def _measure_collection(region_count: int, query_count: int, model: str, with_baselines: bool) -> dict:
    analyses = load_real_analyses(model)
    print(f"Synthesising and storing {region_count:,} regions.")
    regions_by_concept = synthesise_regions(analyses[HELD_OUT_COUNT:], region_count)
    mixed, rare = sample_queries(analyses[:HELD_OUT_COUNT], regions_by_concept, query_count)
    box_queries = sample_box_queries(analyses[:HELD_OUT_COUNT], query_count // 6)
    image_queries = {"rare": rare, "mixed": mixed, "box": box_queries}
    text_queries = list_text_queries(model)
    with TemporaryDirectory() as directory:
        server = EmbeddedDeployment(Path(directory))
        with open_repositories(Settings(data=server.data, database_url=None, model=model)) as repositories:
            insert_regions(repositories, regions_by_concept)
        print("Building the index, restarting and searching.")
        start_time = time.perf_counter()
        run_segsearch("tree", "--rebuild", variables=server.variables)
        built_time = time.perf_counter()
        with server:
            ready_time = time.perf_counter()
        # The rare queries run first as warm-up, and are excluded from the timings.
        results = measure_in_subprocess(server.data, image_queries | text_queries)

    baselines = Baselines(regions_by_concept)
    with threadpool_limits(1):
        exact_results = {name: baselines.search_exact(queries) for name, queries in image_queries.items()}
    expected, exact = exact_results["mixed"]
    expected_by_type = {name: keys for name, (keys, _) in exact_results.items()} | {
        name: search_texts_exactly(regions_by_concept, model, queries)
        for name, queries in text_queries.items()
    }
    metrics = {"regions": region_count, "photos": len(regions_by_concept[WHOLE_IMAGE_KEY].keys)}
    for name, expected_keys in expected_by_type.items():
        suffix = "" if name == "mixed" else f"_{name}"
        recalls = map(compute_recall, results.result_keys[name], expected_keys, strict=True)
        metrics[f"recall_at_10{suffix}"] = fmean(recalls)
        if name != "rare":
            metrics[f"mean_ms{suffix}"] = fmean(results.latencies_ms[name])
    metrics |= {
        "p95_ms": np.percentile(results.latencies_ms["mixed"], 95),
        "resident_mb": results.resident_mb,
        "build_seconds": built_time - start_time,
        "restart_seconds": ready_time - built_time,
        "exact_scan_mean_ms": exact.mean_ms,
    }
    print(metrics)
    for name, build in (
        {"hnsw": baselines.build_hnsw, "ivf_pq": baselines.build_ivf_pq}.items() if with_baselines else ()
    ):
        print(f"Building and tuning {name}.")
        search = build()
        sweeps = []
        for level in 1, 2, 3:
            pairs = [pair for pair in zip(mixed, expected, strict=True) if len(pair[0].concepts) == level]
            with threadpool_limits(1):
                sweeps.append(
                    baselines.sweep_efforts(search, *zip(*pairs, strict=True), metrics["recall_at_10"])
                )
            print(level, *(f"{f.recall:.3f} in {f.mean_ms:.1f} ms" for f in sweeps[-1]), sep=" | ")
        for label, target_recall in (name, metrics["recall_at_10"]), (f"{name}_at_95", 0.95):
            baseline = select_tuned_metrics(sweeps, target_recall)
            metrics |= {f"{label}_recall": baseline.recall, f"{label}_mean_ms": baseline.mean_ms}
            metrics[f"speedup_over_{label}"] = baseline.mean_ms / metrics["mean_ms"]
    return {
        name: round(value if isinstance(value, int) else float(value), 3) for name, value in metrics.items()
    }
