"""Latency of every endpoint and command, by deployment, image size and collection size."""

import itertools
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from PIL import Image

from benchmarks.ingest import write_jpegs
from benchmarks.scale.sample import load_real_analyses
from benchmarks.scale.synthesis import insert_collection
from benchmarks.soak import METHODS, get_cpu_seconds
from segsearch.bootstrap.database import open_repositories
from segsearch.db.backup import create_backup
from segsearch.imaging.working_copy import create_working_copy
from segsearch.settings import Settings
from segsearch.vision.model import Model, load_model
from segsearch.vision.registry import DEFAULT_MODEL, get_model_info
from tests.support.api_client import ApiClient, assert_ok
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import run_segsearch
from tests.support.services import DistributedDeployment

DEPLOYMENTS = {"embedded": EmbeddedDeployment, "services": DistributedDeployment}
IMAGE_SIZES = {"thumbnail": (160, 120), "640px": (640, 480), "12mp": (4000, 3000)}
REAL_IMAGE_COUNT = 16
"""Number of stored images with pixel data. Synthetic images have only analyses."""
BULK_ROUND_COUNT = 3
IDLE_WINDOW_SECONDS = 2.5
"""Window for sampling CPU use. Longer than a server takes to detect a pending index build."""

Metrics = dict[str, float]
JpegsBySize = dict[str, list[bytes]]


def run(
    sizes: str = "1000,100000",
    deployments: str = "embedded,services",
    parts: str = "calls,model,commands,backup,bulk,teach",
    repeats: int = 9,
    keep: str = "",
) -> dict[str, object]:
    """Time restore, rebuild and start-up, then each of `parts`. `keep` is a directory to cache backups in."""
    with TemporaryDirectory() as temp_name:
        temp_directory, metrics = Path(temp_name), {}
        files = write_jpegs(temp_directory / "images", REAL_IMAGE_COUNT + repeats)
        query_jpegs = {
            size_name: [resize_to_jpeg(file, size) for file in files[REAL_IMAGE_COUNT:]]
            for size_name, size in IMAGE_SIZES.items()
        }
        model = load_model(DEFAULT_MODEL, threads=Settings().cores)
        for size in map(int, sizes.split(",")):
            backup = ensure_collection_backup(Path(keep or temp_directory), size)
            for deployment_name in deployments.split(","):
                deployment_metrics = metrics[f"{deployment_name}_{size}"] = {}
                with (
                    TemporaryDirectory() as directory,
                    DEPLOYMENTS[deployment_name](Path(directory)) as deployment,
                ):
                    benchmark = LatencyBenchmark(
                        deployment, Path(directory), files[:REAL_IMAGE_COUNT], query_jpegs, model
                    )
                    for metric_name, value in benchmark.run(backup, parts.split(",")):
                        deployment_metrics[metric_name] = round(value, 2)
                        print(f"{deployment_name:9}{size:8,}  {metric_name:40}{value:9.2f}", flush=True)
    return metrics


def resize_to_jpeg(file: Path, size: tuple[int, int]) -> bytes:
    with Image.open(file) as image:
        image.resize(size).save(jpeg := BytesIO(), "JPEG", quality=90)
    return jpeg.getvalue()


def ensure_collection_backup(directory: Path, image_count: int) -> Path:
    """Return the backup of a synthetic collection, created if missing. Both deployments can restore it."""
    backup = directory / f"{image_count}-{get_model_info(DEFAULT_MODEL).id}.backup"
    if not backup.exists():
        print(f"Synthesising about {image_count:,} images.")
        directory.mkdir(parents=True, exist_ok=True)
        with (
            TemporaryDirectory() as data_directory,
            open_repositories(Settings(data=data_directory, database_url=None, model=None)) as repositories,
        ):
            insert_collection(repositories, load_real_analyses(), image_count)
            create_backup(repositories.database, backup)
    return backup


def time_call(function: Callable, *arguments: object, **options: object) -> float:
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def wait_until_idle() -> None:
    """Block until the servers' background work ends: CPU use is at most 10% of a core."""
    previous_cpu_seconds = float("-inf")
    while (current_cpu_seconds := get_cpu_seconds()) - previous_cpu_seconds > 0.1 * IDLE_WINDOW_SECONDS:
        previous_cpu_seconds = current_cpu_seconds
        time.sleep(IDLE_WINDOW_SECONDS)


class LatencyBenchmark:
    """Measurements of one deployment with one collection. `run` yields metrics after each stage."""

    def __init__(
        self,
        deployment: EmbeddedDeployment | DistributedDeployment,
        directory: Path,
        real_files: list[Path],
        query_jpegs: JpegsBySize,
        model: Model,
    ) -> None:
        self._deployment = deployment
        self._directory = directory
        self._real_files = real_files
        self._query_jpegs = query_jpegs
        self._model = model

    def run(self, backup: Path, stages: list[str]) -> Iterator[tuple[str, float]]:
        deployment = self._deployment
        for process in deployment.processes:
            process.kill()
        yield "restore_s", time_call(deployment.run, "restore", backup)
        yield "rebuild_s", time_call(deployment.run, "tree", "--rebuild")
        self._api_key = deployment.run(
            "keys", "create", "--scope", "admin", "--rate-limit", 10**9
        ).stdout.strip()
        yield "start_s", time_call(deployment.restart)
        with ApiClient(deployment.url, self._api_key) as self._api:
            self._add_batch(self._api, "real", self._real_files)
            yield "photos", assert_ok(self._api.get("/images"))["total"]
            for stage in stages:
                wait_until_idle()
                yield from getattr(self, f"measure_{stage}")().items()

    def measure_calls(self) -> Metrics:
        """Return median latencies over the query images, and the cold latency of each search method."""
        cold_timings = dict(self._time_endpoints(0))
        wait_until_idle()
        timings = defaultdict(list)
        for index in range(len(self._query_jpegs["640px"])):
            for name, elapsed in self._time_endpoints(index):
                timings[name].append(elapsed)
        metrics = {f"{name}_ms": 1000 * statistics.median(elapsed) for name, elapsed in timings.items()}
        return metrics | {f"first_{method}_ms": 1000 * cold_timings[f"search_{method}"] for method in METHODS}

    def _time_endpoints(self, index: int) -> Iterator[tuple[str, float]]:
        timings = []

        def time_request(name: str, method: str, path: str, **body: object) -> httpx.Response:
            start_time = time.perf_counter()
            response = self._api.request(method, path, **body)
            timings.append((name, time.perf_counter() - start_time))
            return response.raise_for_status()

        for size_name, jpegs in self._query_jpegs.items():
            file = {"file": jpegs[index]}
            query = time_request(f"query_{size_name}", "POST", "/query", files=file).json()
            time_request(f"add_{size_name}", "POST", "/images", files=file, data={"id": "new"})
            time_request("patch", "PATCH", "/images/new", json={"metadata": {"shop": 1}})
            time_request("delete", "DELETE", "/images/new")
        session_path, stored_id = f"/query/{query['session_id']}", f"real/{index % REAL_IMAGE_COUNT}"
        confirm_path = f"{session_path}/confirm"
        time_request("confirm_after_a_change", "POST", confirm_path)
        results = time_request("confirm", "POST", confirm_path).json()["results"]
        result_ids = [result["image_id"] for result in results]
        feedback = {"relevant": result_ids[:3], "irrelevant": result_ids[3:6]}
        time_request("feedback", "POST", f"{session_path}/feedback", json=feedback)
        for name, options in {
            "two_concepts": {"concepts": ["person", "sky"]},
            "exclude": {"concepts": ["sky"], "exclude": ["person"]},
            "filter_one_in_seven": {"filter": {"shop": 3}},
            "filter_six_in_seven": {"filter": {"shop": {"gte": 1}}},
        }.items():
            time_request(f"confirm_{name}", "POST", confirm_path, json=options)
        cursor = None
        for name, limit in [("confirm_240", 240)] * 4 + [("confirm_at_depth_960", 20)]:
            page = time_request(name, "POST", confirm_path, json={"limit": limit, "cursor": cursor})
            cursor = page.json()["next_cursor"]

        file = {"file": self._query_jpegs["640px"][index]}
        time_request("query_box", "POST", "/query", files=file, data={"box": "100,100,400,300"})
        time_request("query_stored", "POST", "/query", data={"image_id": stored_id})
        for method in "regions", *METHODS:
            form = {"image_id": stored_id, "method": method}
            time_request(f"search_{method}", "POST", "/search", data=form)
        time_request("browse", "POST", "/search", data={"concepts": "person"})
        time_request("tags", "POST", "/tags", data={"image_id": stored_id})
        cursor = time_request("list", "GET", "/images").json()["next_cursor"]
        time_request("list", "GET", "/images", params={"cursor": cursor})
        time_request("get", "GET", f"/images/{stored_id}")
        time_request("thumbnail", "GET", f"/thumbnails/{stored_id}")
        for name in "concepts", "tree", "collections", "signatures", "metrics", "readyz":
            time_request(name, "GET", f"/{name}")
        yield from timings

    def measure_model(self) -> Metrics:
        """Time the model in this process, on all cores as for a query, alternating with query and confirm."""
        metrics = {}
        for size_name, jpegs in self._query_jpegs.items():
            working_copies = list(map(create_working_copy, jpegs))
            timings = [
                (
                    time_call(self._model.analyse_images, [working_copy]),
                    time_call(self._query_and_confirm, jpeg),
                )
                for jpeg, working_copy in [*zip(jpegs, working_copies, strict=True)] * 2
            ]
            model_seconds, api_seconds = map(statistics.median, zip(*timings, strict=True))
            metrics |= {
                f"model_{size_name}_ms": 1000 * model_seconds,
                f"two_calls_over_model_{size_name}": api_seconds / model_seconds,
            }
        return metrics

    def measure_commands(self) -> Metrics:
        image_path, run = self._real_files[0], self._deployment.run
        remote_variables = {"SEGSEARCH_URL": self._deployment.url, "SEGSEARCH_API_KEY": self._api_key}
        return {
            "help_s": time_call(run_segsearch, "--help"),
            "keys_list_s": time_call(run, "keys", "list"),
            "tree_s": time_call(run, "tree"),
            "search_s": time_call(run, "search", image_path),
            "search_by_url_s": time_call(run_segsearch, "search", image_path, variables=remote_variables),
            "add_s": time_call(run, "add", image_path),
            "add_by_url_s": time_call(run_segsearch, "add", self._real_files[1], variables=remote_variables),
        }

    def measure_backup(self) -> Metrics:
        elapsed = time_call(self._deployment.run, "backup", file := self._directory / "backup")
        return {"backup_s": elapsed, "backup_mb": file.stat().st_size / 1e6}

    def measure_bulk(self) -> Metrics:
        """Compare idle latency with latency during ingest. Rounds alternate, so noise affects both."""
        idle_timings, busy_timings = [], []
        for round_index in range(BULK_ROUND_COUNT):
            idle_timings += (time_call(self._query_and_confirm, jpeg) for jpeg in self._query_jpegs["640px"])
            with self._run_background_ingest(f"bulk/{round_index}"):
                busy_timings += (
                    time_call(self._query_and_confirm, jpeg) for jpeg in self._query_jpegs["640px"]
                )
        ratio = statistics.median(busy_timings) / statistics.median(idle_timings)
        return {
            "two_calls_idle_ms": 1000 * statistics.median(idle_timings),
            "two_calls_in_bulk_add_over_idle": ratio,
        }

    @contextmanager
    def _run_background_ingest(self, prefix: str) -> Iterator[None]:
        """Upload batches from two clients, so that the cores do not idle between batches."""
        stop, batch_counter = threading.Event(), itertools.count()

        def add_batches(api: ApiClient) -> None:
            with api:
                while not stop.is_set():
                    self._add_batch(api, f"{prefix}/{next(batch_counter)}", self._real_files)

        with ThreadPoolExecutor() as pool:
            clients = [ApiClient(self._deployment.url, self._api_key) for _ in range(2)]
            results = pool.map(add_batches, clients)
            try:
                time.sleep(0.3)
                yield
            finally:
                stop.set()
            list(results)

    def measure_teach(self) -> Metrics:
        body = {"name": "kind", "examples": [{"image_id": f"real/{index}"} for index in range(5)]}
        return {
            "teach_s": time_call(lambda: assert_ok(self._api.post("/concepts", json=body))),
            "forget_s": time_call(lambda: self._api.delete("/concepts/kind").raise_for_status()),
        }

    def _query_and_confirm(self, jpeg: bytes) -> None:
        assert_ok(self._api.confirm(self._api.query(jpeg)))

    @staticmethod
    def _add_batch(api: ApiClient, prefix: str, files: list[Path]) -> None:
        batch = [("files", (f"{prefix}/{index}", file.read_bytes())) for index, file in enumerate(files)]
        assert not any(item["error"] for item in assert_ok(api.post("/images/batch", files=batch))["items"])
