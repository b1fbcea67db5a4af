"""Query latency of the distributed and embedded deployments, and the former's overload behaviour."""

import http.client
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import psutil

from benchmarks.ingest import write_jpegs
from tests.support.api_client import ApiClient, assert_ok
from tests.support.embedded import EmbeddedDeployment
from tests.support.services import DistributedDeployment

OVERLOAD_FACTOR = 4
WARM_UP_QUERY_COUNT = 10
CAPACITY_CLIENT_COUNT = 6
CAPACITY_DURATION_SECONDS = 8
MAX_OPEN_REQUESTS = 400

SendSearch = Callable[[int], int | None]
"""Sends the search with the given index. Returns the HTTP status, or None if there was no response."""


def run(images: int = 300, queries: int = 150, overload_seconds: int = 45) -> dict[str, object]:
    with TemporaryDirectory() as directory, DistributedDeployment(Path(directory, "services")) as distributed:
        files = write_jpegs(Path(directory, "images"), images + queries)
        stored_files, query_jpegs = files[:images], [file.read_bytes() for file in files[images:]]
        with EmbeddedDeployment(Path(directory, "embedded")) as embedded:
            api_keys = [
                populate_deployment(deployment, stored_files) for deployment in (embedded, distributed)
            ]
            with (
                ApiClient(embedded.url, api_keys[0]) as embedded_api,
                ApiClient(distributed.url, api_keys[1]) as distributed_api,
            ):
                embedded_latencies, distributed_latencies = measure_latencies(
                    [embedded_api, distributed_api], query_jpegs
                )
        return {
            "images": images,
            "queries": queries,
            "embedded_ms": compute_percentiles_ms(embedded_latencies),
            "services_ms": compute_percentiles_ms(distributed_latencies),
            "ratio": round(
                statistics.median(distributed_latencies) / statistics.median(embedded_latencies), 3
            ),
            "overload": measure_overload(
                distributed, make_sender(distributed.url, api_keys[1], query_jpegs), overload_seconds
            ),
        }


def populate_deployment(deployment: EmbeddedDeployment | DistributedDeployment, files: list[Path]) -> str:
    """Add `files` and build the tree. Return an admin API key with an effectively unlimited rate."""
    api_key: str = deployment.run("keys", "create", "--scope", "admin", "--rate-limit", 10**9).stdout.strip()
    with ApiClient(deployment.url, api_key) as api:
        for start in range(0, len(files), 100):
            batch = [("files", (file.name, file.read_bytes())) for file in files[start : start + 100]]
            assert not any(
                item["error"] for item in assert_ok(api.post("/images/batch", files=batch))["items"]
            )
        assert_ok(api.post("/tree/rebuild"))
    return api_key


def measure_latencies(apis: list[ApiClient], jpegs: list[bytes]) -> list[list[float]]:
    """Return each API's query-and-confirm latencies in seconds. APIs alternate, so noise affects both."""
    latencies: dict[ApiClient, list[float]] = {api: [] for api in apis}
    for index, jpeg in enumerate(jpegs[:WARM_UP_QUERY_COUNT] + jpegs):
        for api in apis if index % 2 else apis[::-1]:
            start_time = time.perf_counter()
            assert_ok(api.confirm(api.query(jpeg)))
            latencies[api].append(time.perf_counter() - start_time)
    return [times[WARM_UP_QUERY_COUNT:] for times in latencies.values()]


def make_sender(url: str, api_key: str, jpegs: list[bytes]) -> SendSearch:
    """Pre-encode the bodies and use `http.client`, because the load generator shares the services' cores."""
    headers = {
        "Authorization": f"Bearer {api_key}",
        "Content-Type": "multipart/form-data; boundary=next-part",
    }
    bodies = [httpx.Request("POST", url, headers=headers, files={"file": jpeg}).read() for jpeg in jpegs]

    def send_search(index: int) -> int | None:
        connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
        try:
            connection.request("POST", "/search", bodies[index % len(bodies)], headers)
            response = connection.getresponse()
            response.read()
            return response.status
        except OSError, http.client.HTTPException:
            return None
        finally:
            connection.close()

    return send_search


def measure_capacity(send_search: SendSearch) -> float:
    """Return successful searches per second under closed-loop load: each client awaits its response."""
    start_time, counter = time.perf_counter(), itertools.count()

    def run_client(_: int) -> int:
        success_count = 0
        while time.perf_counter() - start_time < CAPACITY_DURATION_SECONDS:
            success_count += send_search(next(counter)) == 200
        return success_count

    with ThreadPoolExecutor(CAPACITY_CLIENT_COUNT) as pool:
        return sum(pool.map(run_client, range(CAPACITY_CLIENT_COUNT))) / (time.perf_counter() - start_time)


def measure_overload(
    distributed: DistributedDeployment, send_search: SendSearch, duration_seconds: int
) -> dict[str, object]:
    """Send searches at a fixed rate (open loop), and measure latency from each one's scheduled time."""
    capacity = measure_capacity(send_search)
    rate = round(OVERLOAD_FACTOR * capacity)

    def time_search(index: int, scheduled_time: float) -> tuple[int | None, float]:
        return send_search(index), time.perf_counter() - scheduled_time

    futures, memory_samples, start_time = [], [], time.perf_counter()
    with ThreadPoolExecutor(MAX_OPEN_REQUESTS) as pool:
        for index in range(rate * duration_seconds):
            scheduled_time = start_time + index / rate
            time.sleep(max(0, scheduled_time - time.perf_counter()))
            futures.append(pool.submit(time_search, index, scheduled_time))
            if index % rate == 0:
                memory_samples.append(get_resident_mb(distributed))
    elapsed, outcomes = time.perf_counter() - start_time, [future.result() for future in futures]
    success_latencies = [latency for status, latency in outcomes if status == 200]
    rejected_latencies = [latency for status, latency in outcomes if status in (429, 503)]
    peak_mb_by_third = [
        round(float(samples.max())) for samples in np.array_split(np.array(memory_samples), 3)
    ]
    return {
        "capacity_per_second": round(capacity, 1),
        "offered_per_second": rate,
        "served_per_second": round(len(success_latencies) / elapsed, 1),
        "responses": dict(Counter(str(status) for status, _ in outcomes)),
        "rejected_fraction": round(len(rejected_latencies) / len(outcomes), 3),
        "rejected_ms": compute_percentiles_ms(rejected_latencies),
        "served_ms": compute_percentiles_ms(success_latencies),
        "peak_resident_mb_by_third": peak_mb_by_third,
        "memory_growth": round(peak_mb_by_third[2] / peak_mb_by_third[0], 3),
    }


def get_resident_mb(distributed: DistributedDeployment) -> float:
    processes = [*distributed.processes, distributed.redis]
    return sum(psutil.Process(process.popen.pid).memory_info().rss for process in processes) / 2**20


def compute_percentiles_ms(latencies: list[float]) -> dict[str, float]:
    return {f"p{q}": round(1000 * float(np.percentile(latencies, q)), 1) for q in (50, 95, 99) if latencies}
