"""Soak test: detect resource growth in both deployments under mixed load at a constant image count."""

import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import psutil
import psycopg

from benchmarks.ingest import write_jpegs
from benchmarks.services import populate_deployment
from tests.support.api_client import ApiClient
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import Process
from tests.support.services import DistributedDeployment

SAMPLE_COUNT = 240
SESSION_TTL_SECONDS = 120
"""Sessions accumulate for one TTL, and the default TTL would be half of the run."""
RELATIVE_TOLERANCE = 0.1
ABSOLUTE_TOLERANCES = {"mb": 2, "handles": 4, "threads": 4, "keys": 20, "segments": 5}
"""Allowed growth by unit. Postgres retains five WAL segments for reuse, however few it needs."""
METHODS = "whole", "bosp", "bosl", "bosw"


def run(minutes: float = 60.0, images: int = 300, steps_per_second: float = 0.7) -> dict[str, object]:
    """Run the soak test. A step sends a few requests to each deployment.

    `grown` lists the gauges that ended above their second-quarter median.
    """
    with TemporaryDirectory() as temp_name:
        directory = Path(temp_name)
        for name in "embedded", "services":
            (directory / name / "temp").mkdir(parents=True)
        embedded, distributed = (
            deployment_type(directory / name, variables=build_variables(directory / name))
            for deployment_type, name in (
                (EmbeddedDeployment, "embedded"),
                (DistributedDeployment, "services"),
            )
        )
        files = write_jpegs(directory / "images", 2 * images)
        with embedded, distributed:
            api_keys = [
                populate_deployment(deployment, files[:images]) for deployment in (embedded, distributed)
            ]
            with (
                ApiClient(embedded.url, api_keys[0]) as embedded_api,
                ApiClient(distributed.url, api_keys[1]) as distributed_api,
            ):
                users = {
                    "embedded": SimulatedUser(embedded_api, files, images),
                    "services": SimulatedUser(distributed_api, files, images),
                }
                initial_cpu_seconds = get_cpu_seconds()
                series = run_soak(
                    users, lambda: read_gauges(embedded, distributed), minutes * 60, steps_per_second
                )
                cores_used = (get_cpu_seconds() - initial_cpu_seconds) / (minutes * 60)
                image_counts = {name: user.api.get("/images").json()["total"] for name, user in users.items()}

    quarter_medians = {
        gauge: [round(float(np.median(quarter)), 1) for quarter in np.array_split(values, 4)]
        for gauge, values in series.items()
    }
    grown_gauges = [gauge for gauge, values in quarter_medians.items() if has_grown(gauge, values)]
    error_counts = {name: dict(user.error_counts) for name, user in users.items() if user.error_counts}
    return {
        "minutes": minutes,
        "images": image_counts,
        "requests": {name: user.request_count for name, user in users.items()},
        "cores_used": round(cores_used, 2),
        "median_by_quarter": quarter_medians,
        "grown": grown_gauges,
        "unexpected_responses": error_counts,
        "passed": not grown_gauges and not error_counts and set(image_counts.values()) == {images},
    }


def build_variables(directory: Path) -> dict[str, object]:
    return {"TMPDIR": directory / "temp", "SEGSEARCH_SESSION_SECONDS": SESSION_TTL_SECONDS}


def has_grown(gauge: str, quarter_medians: list[float]) -> bool:
    """Compare the last quarter with the second. The first is warm-up for caches and pools."""
    return (
        quarter_medians[3]
        > quarter_medians[1] * (1 + RELATIVE_TOLERANCE) + ABSOLUTE_TOLERANCES[gauge.rpartition("_")[2]]
    )


def run_soak(
    users: dict[str, SimulatedUser],
    read_values: Callable[[], dict[str, float]],
    duration_seconds: float,
    steps_per_second: float,
) -> dict[str, list[float]]:
    series, start_time, sample_count, step_count = defaultdict(list), time.monotonic(), 0, 0
    while (elapsed := time.monotonic() - start_time) < duration_seconds:
        if elapsed >= sample_count * duration_seconds / SAMPLE_COUNT:
            readings = {gauge: round(value, 1) for gauge, value in read_values().items()}
            print(json.dumps({"seconds": round(elapsed), **readings}), flush=True)
            for gauge, value in readings.items():
                series[gauge].append(value)
            sample_count = int(elapsed * SAMPLE_COUNT / duration_seconds) + 1
        for user in users.values():
            user.run_step(step_count)
        step_count += 1
        time.sleep(max(0, start_time + step_count / steps_per_second - time.monotonic()))
    return series


class SimulatedUser:
    """A client that sends random requests. The seed is fixed, so both deployments get the same ones."""

    def __init__(self, api: ApiClient, files: list[Path], stored_count: int) -> None:
        self.api = api
        self.request_count = 0
        self.error_counts: Counter[str] = Counter()
        self._files = files
        self._image_ids = [file.name for file in files[:stored_count]]
        self._rng = random.Random(0)
        self._action_weights = {
            self._query_and_confirm: 6,
            self._search_whole_image: 2,
            self._browse_collection: 3,
            self._rotate_image: 2,
            self._replace_image: 1,
            self._patch_metadata: 3,
            self._upload_invalid_file: 2,
        }

    def run_step(self, step_index: int) -> None:
        [action] = self._rng.choices(list(self._action_weights), list(self._action_weights.values()))
        try:
            action()
            if step_index % 150 == 20:
                self._teach_concept(f"concept {step_index // 150 % 2}")
            if step_index % 300 == 50:
                self._send_request("POST", "/tree/rebuild")
        except httpx.HTTPError as error:
            self.error_counts[f"{action.__name__.strip('_')}: {error}"] += 1

    def _query_and_confirm(self) -> None:
        fields = {"box": "100,100,300,250"} if self._rng.random() < 0.2 else {}
        query = self._send_request("POST", "/query", files={"file": self._choose_jpeg()}, data=fields).json()
        session_path = f"/query/{query['session_id']}"
        options = {"filter": {"price": {"lte": 80}}} if self._rng.random() < 0.3 else {}
        page = self._send_request("POST", f"{session_path}/confirm", json=options).json()
        if cursor := page["next_cursor"]:
            self._send_request("POST", f"{session_path}/confirm", json=options | {"cursor": cursor})
        result_ids = [result["image_id"] for result in page["results"]]
        self._send_request(
            "POST",
            f"{session_path}/feedback",
            json={"relevant": result_ids[:2], "irrelevant": result_ids[2:4]},
        )
        for result in page["results"][:3]:
            self._send_request("GET", result["thumbnail_url"])

    def _search_whole_image(self) -> None:
        self._send_request(
            "POST", "/search", data={"image_id": self._choose_image_id(), "method": self._rng.choice(METHODS)}
        )

    def _browse_collection(self) -> None:
        self._send_request("POST", "/search", data={"concepts": "person"})
        for path in "/images", "/concepts", "/metrics", "/readyz":
            self._send_request("GET", path)

    def _rotate_image(self) -> None:
        """Add an image with a new id and delete the oldest."""
        new_id = f"{self._rng.getrandbits(64):x}"
        fields = {"ids": new_id, "metadata": json.dumps({"price": self._rng.randrange(100)})}
        self._send_request("POST", "/images/batch", files={"files": self._choose_jpeg()}, data=fields)
        self._send_request("DELETE", f"/images/{self._image_ids.pop(0)}")
        self._image_ids.append(new_id)

    def _replace_image(self) -> None:
        self._send_request(
            "POST",
            "/images",
            files={"file": self._choose_jpeg()},
            data={"id": self._choose_image_id(), "replace": True},
        )

    def _patch_metadata(self) -> None:
        self._send_request(
            "PATCH",
            f"/images/{self._choose_image_id()}",
            json={"metadata": {"price": self._rng.randrange(100)}},
        )

    def _upload_invalid_file(self) -> None:
        """Upload an invalid file. The random bytes are long enough to be spooled to a temporary file."""
        data = self._rng.choice([self._choose_jpeg()[:2000], self._rng.randbytes(2_000_000), b""])
        self._send_request("POST", self._rng.choice(["/images", "/query"]), (415, 422), files={"file": data})

    def _teach_concept(self, name: str) -> None:
        self._send_request("DELETE", f"/concepts/{name}", (404,))
        examples = [{"image_id": self._choose_image_id()} for _ in range(3)]
        self._send_request("POST", "/concepts", json={"name": name, "examples": examples})

    def _choose_image_id(self) -> str:
        return self._rng.choice(self._image_ids)

    def _choose_jpeg(self) -> bytes:
        return self._rng.choice(self._files).read_bytes()

    def _send_request(
        self, method: str, path: str, allowed_statuses: tuple[int, ...] = (), **body: object
    ) -> httpx.Response:
        self.request_count += 1
        response = self.api.request(method, path, **body)
        if not response.is_success and response.status_code not in allowed_statuses:
            raise httpx.HTTPError(f"{response.status_code} {response.text[:200]}")
        return response


def read_gauges(embedded: EmbeddedDeployment, distributed: DistributedDeployment) -> dict[str, float]:
    """Return current resource usage. The last word of each key is its unit."""
    redis = distributed.redis.client
    with psycopg.connect(distributed.postgres.get_url("segsearch")) as database:
        [(database_bytes, wal_segment_count)] = database.execute(
            "SELECT pg_database_size(current_database()), count(*) FROM pg_ls_waldir()"
        )
    return {
        **read_process_usage("embedded", embedded.server),
        **read_process_usage("gateway", distributed.gateways[0]),
        **read_process_usage("worker", distributed.workers[0]),
        **read_process_usage("search", distributed.search_services[0]),
        "postgres_private_mb": get_private_mb(distributed.postgres),
        "redis_memory_mb": redis.info("memory")["used_memory"] / 1e6,
        "redis_keys": redis.dbsize(),
        "embedded_data_mb": get_disk_mb(embedded.data),
        "embedded_temp_mb": get_disk_mb(embedded.variables["TMPDIR"]),
        "search_data_mb": get_disk_mb(distributed.variables["SEGSEARCH_DATA"]),
        "services_temp_mb": get_disk_mb(distributed.variables["TMPDIR"]),
        "postgres_tables_mb": database_bytes / 1e6,
        "postgres_log_segments": wal_segment_count,
    }


def read_process_usage(name: str, server: Process) -> dict[str, float]:
    process = psutil.Process(server.popen.pid)
    return {
        f"{name}_resident_mb": process.memory_info().rss / 1e6,
        f"{name}_handles": process.num_fds(),
        f"{name}_threads": process.num_threads(),
    }


def get_private_mb(server: Process) -> float:
    """Return the total USS of the child processes. RSS would count shared buffers once per child."""
    total = 0
    for child in psutil.Process(server.popen.pid).children():
        with suppress(psutil.NoSuchProcess):
            total += child.memory_full_info().uss
    return total / 1e6


def get_disk_mb(directory: Path | str) -> float:
    total = 0
    for path in Path(directory).rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total / 1e6


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and all its descendants."""
    total = 0.0
    for process in (current := psutil.Process()), *current.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total
