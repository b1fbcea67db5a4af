"""Kill a primary that has unreplicated writes, then add a shard, during adds, deletes and searches."""

import itertools
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.cluster.deployment import ClusterDeployment
from benchmarks.cluster.queries import GroundTruthQuery
from segsearch.core.metadata import parse_filter
from segsearch.core.types import Analysis
from segsearch.core.vectors import intersect_keys, l2_normalise, quantise_vector
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.errors import Unavailable
from segsearch.search.base import RankRequest
from segsearch.services.container import Services
from tests.support.processes import wait_until
from tests.support.synthetic import make_prepared_image

UNREPLICATED_ADD_COUNT = 40
REQUEST_INTERVAL_SECONDS = 0.05


@dataclass
class LoadGenerator:
    """Two clients: a reader repeats queries with known results; a writer adds images and finds them."""

    services: Services
    phase: str = "failover"
    stop: threading.Event = field(default_factory=threading.Event)
    added_analyses: dict[int, Analysis] = field(default_factory=dict)
    deleted_keys: set[int] = field(default_factory=set)
    outcomes: list[tuple[str, str, float]] = field(default_factory=list)

    def rank_keys(self, request: RankRequest) -> list[int]:
        ranking = self.services.search.rank_images(
            self.services.repositories.collections.get(DEFAULT_COLLECTION), request
        )
        return [hit.key for hit in ranking.hits]

    def check_ranking(self, request: RankRequest, is_complete: Callable[[list[int]], bool]) -> str:
        """Record and return "full", "partial" or "503". Any error but `Unavailable` aborts the benchmark."""
        start_time = time.monotonic()
        try:
            outcome = "full" if is_complete(self.rank_keys(request)) else "partial"
        except Unavailable:
            outcome = "503"
        self.outcomes.append((self.phase, outcome, time.monotonic() - start_time))
        return outcome

    def check_image(self, key: int) -> str:
        analysis = self.added_analyses[key]
        request = _build_request(analysis, (analysis.regions[0].concept,), max_key=2**31)
        return self.check_ranking(request, lambda keys: (key in keys) != (key in self.deleted_keys))

    def run_reader(self, expected_rankings: list[tuple[RankRequest, list[int]]]) -> None:
        for request, expected_keys in itertools.cycle(expected_rankings):
            if self.stop.wait(REQUEST_INTERVAL_SECONDS):
                return
            self.check_ranking(request, expected_keys.__eq__)

    def run_writer(self, analyses: Sequence[Analysis]) -> None:
        rng, repositories = np.random.default_rng(0), self.services.repositories
        for index, analysis in enumerate(itertools.cycle(a for a in analyses if a.regions)):
            if self.stop.wait(REQUEST_INTERVAL_SECONDS):
                return
            regions = (
                replace(r, vector=l2_normalise(r.vector + 0.03 * rng.normal(size=len(r.vector))))
                for r in analysis.regions
            )
            analysis = replace(analysis, regions=tuple(regions))
            collection = repositories.collections.get(DEFAULT_COLLECTION)
            [result] = repositories.images.upsert_images(
                collection, [make_prepared_image(f"new {index}", analysis)]
            )
            self.added_analyses[result.record.key] = analysis
            if index % 10 == 9:
                repositories.images.delete(collection, result.record.image_id)
                self.deleted_keys.add(result.record.key)
            # The failover loses the first `UNREPLICATED_ADD_COUNT` images, so sample those separately.
            for keys in list(self.added_analyses)[:UNREPLICATED_ADD_COUNT], list(self.added_analyses):
                self.check_image(rng.choice(keys).item())


def measure_failover(
    deployment: ClusterDeployment, queries: Sequence[GroundTruthQuery], analyses: Sequence[Analysis]
) -> dict:
    cluster, max_key = deployment.cluster, deployment.repositories.collections.get(DEFAULT_COLLECTION).version
    with deployment.open_search_service(clustered=True) as service, ThreadPoolExecutor(2) as pool:
        load = LoadGenerator(service.services)
        requests = [
            replace(
                _build_request(q.analysis, tuple(q.options.concepts), max_key),
                exclude=tuple(q.options.exclude),
                conditions=parse_filter(q.options.filter),
            )
            for q in queries
        ]
        expected_rankings = [(request, load.rank_keys(request)) for request in requests]
        primary = cluster.primaries[0]
        cluster.break_replication(cluster.get_replica(primary))
        clients = pool.submit(load.run_reader, expected_rankings), pool.submit(load.run_writer, analyses)
        try:
            wait_until(lambda: deployment.get_sync_state().version > max_key + UNREPLICATED_ADD_COUNT)
            print("Killing a primary.")
            kill_time, unreplicated_version = time.monotonic(), deployment.get_sync_state().version
            cluster.fail_over(primary)
            # Synchronisation of new images resumes only after the lost entries are repaired.
            promotion_version = deployment.repositories.collections.get(DEFAULT_COLLECTION).version
            wait_until(
                lambda: deployment.get_sync_state().version > max(promotion_version, unreplicated_version)
            )
            recovery_time, load.phase = time.monotonic(), "rebalance"
            print("Adding a shard.")
            new_primary = cluster.add_shard()
            rebalance_time = time.monotonic()
        finally:
            load.stop.set()
        for client in clients:
            client.result()

        load.phase, version = (
            "afterwards",
            deployment.repositories.collections.get(DEFAULT_COLLECTION).version,
        )
        wait_until(lambda: deployment.get_sync_state().version == version)
        failed_keys = {key for key in load.added_analyses if load.check_image(key) != "full"}
        for request, expected_keys in expected_rankings:
            load.check_ranking(request, expected_keys.__eq__)
        repair_counts = re.findall(r"lost vectors of (\d+) sub-nodes", service.process.log.read_text())

    return {
        "lost": len(failed_keys | _find_missing_keys(deployment)),
        "partial_answers": sum(outcome == "partial" for _, outcome, _ in load.outcomes),
        "answers": dict(Counter(f"{phase} {outcome}" for phase, outcome, _ in load.outcomes)),
        "slowest_answer_seconds": round(max(latency for *_, latency in load.outcomes), 2),
        "acknowledged_adds": len(load.added_analyses),
        "sub_nodes_repaired": sum(map(int, repair_counts)),
        "recovery_seconds": round(recovery_time - kill_time, 1),
        "rebalance_seconds": round(rebalance_time - recovery_time, 1),
        "keys_moved": new_primary.client.dbsize(),
        "largest_shard_share_of_four": deployment.get_largest_shard_fraction(),
    }


def _build_request(analysis: Analysis, concepts: tuple[str, ...], max_key: int) -> RankRequest:
    vectors = {region.concept: quantise_vector(region.vector) for region in reversed(analysis.regions)}
    return RankRequest(concepts, vectors, limit=10, max_key=max_key, min_matched_concepts=len(concepts))


def _find_missing_keys(deployment: ClusterDeployment) -> set[int]:
    """Return the keys of images that are in Postgres but missing from one of their nodes in Redis."""
    sync_state = deployment.get_sync_state()
    regions_by_concept = deployment.repositories.analyses.get_changes(
        deployment.repositories.collections.get(DEFAULT_COLLECTION), after_version=0
    ).added
    sub_node_keys, missing_keys = list(deployment.iter_sub_node_keys(sync_state)), set()
    for concepts, sub_nodes in sync_state.layout.sub_node_ranges.items():
        missing_keys |= set(intersect_keys(regions_by_concept, concepts).tolist()).difference(
            *(sub_node_keys[n] for n in sub_nodes)
        )
    return missing_keys
