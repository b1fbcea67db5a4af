"""The search service on a real Redis Cluster: recall, shard balance, memory, latency and failover."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cluster.deployment import ClusterDeployment, open_deployment
from benchmarks.cluster.failover import measure_failover
from benchmarks.cluster.queries import GroundTruthQuery, measure_queries, sample_ground_truth_queries
from benchmarks.scale import HELD_OUT_COUNT
from benchmarks.scale.sample import load_real_analyses
from benchmarks.scale.synthesis import synthesise_regions
from segsearch.core.region_vectors import UNIVERSAL_CONCEPTS, WHOLE_IMAGE_KEY
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.schemas import SearchOptions


def run(regions: int = 300_000, queries: int = 150) -> dict:
    start_time = time.monotonic()
    with threadpool_limits(1):
        small_metrics, large_metrics = (
            _measure_collection(size, queries, size == regions) for size in (regions // 10, regions)
        )
    passed = large_metrics["recall_at_10"] >= 0.95 and large_metrics["largest_shard_share"] <= 0.45
    passed &= (
        large_metrics["lost"] == large_metrics["partial_answers"] == 0 < large_metrics["sub_nodes_repaired"]
    )
    return {
        "passed": passed,
        **large_metrics,
        "smaller": small_metrics,
        "seconds": round(time.monotonic() - start_time),
    }


def _measure_collection(region_count: int, query_count: int, with_faults: bool) -> dict:
    analyses = load_real_analyses()
    print(f"Synthesising and storing {region_count:,} regions.")
    regions_by_concept = synthesise_regions(analyses[HELD_OUT_COUNT:], region_count)
    queries_by_type = sample_ground_truth_queries(analyses[:HELD_OUT_COUNT], regions_by_concept, query_count)
    image_count = len(regions_by_concept[WHOLE_IMAGE_KEY].keys)
    most_common_concept = max(
        regions_by_concept.keys() - UNIVERSAL_CONCEPTS,
        key=lambda concept: len(regions_by_concept[concept].keys),
    )
    with (
        TemporaryDirectory() as directory,
        open_deployment(Path(directory), regions_by_concept) as cluster_deployment,
    ):
        print("Building the cluster index.")
        metrics = {
            "regions": region_count,
            "photos": image_count,
            "holders_of_commonest": len(regions_by_concept[most_common_concept].keys),
            **cluster_deployment.build_cluster_index(),
        }
        metrics["cluster_bytes_per_photo"] = round(sum(cluster_deployment.get_shard_bytes()) / image_count)
        metrics["postgres_bytes_per_photo"] = round(cluster_deployment.get_database_bytes() / image_count)
        metrics["largest_shard_share"] = cluster_deployment.get_largest_shard_fraction()
        metrics |= _measure_cluster_search(cluster_deployment, queries_by_type, most_common_concept)
        print(metrics)

        print("Building the FAISS index.")
        cluster_deployment.build_faiss_index()
        with cluster_deployment.open_search_service(clustered=False) as service:
            metrics["faiss"] = measure_queries(service.services, queries_by_type) | {
                "resident_mb": service.get_resident_mb()
            }
        if with_faults:
            metrics |= measure_failover(
                cluster_deployment,
                queries_by_type["mixed"][:30] + queries_by_type["filtered"][:30],
                analyses[:HELD_OUT_COUNT],
            )
    return metrics


def _measure_cluster_search(
    cluster_deployment: ClusterDeployment,
    queries_by_type: dict[str, list[GroundTruthQuery]],
    most_common_concept: str,
) -> dict:
    with cluster_deployment.open_search_service(clustered=True) as service:
        initial_stats = np.array(cluster_deployment.get_scan_stats())
        metrics = measure_queries(service.services, queries_by_type)
        keys_per_query, microseconds = (cluster_deployment.get_scan_stats() - initial_stats) / sum(
            map(len, queries_by_type.values())
        )
        browse_options = SearchOptions(concepts=[most_common_concept], strict=True, limit=10)
        start = time.perf_counter()
        service.services.search_service.search_images(DEFAULT_COLLECTION, None, browse_options)
        return metrics | {
            "browse_commonest_ms": round((time.perf_counter() - start) * 1000),
            "keys_per_query": round(float(keys_per_query), 1),
            "redis_ms_per_query": round(float(microseconds) / 1000, 2),
            "resident_mb": service.get_resident_mb(),
            "restart_seconds": round(service.start_seconds, 1),
        }
