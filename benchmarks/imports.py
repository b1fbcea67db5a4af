"""A repeated `segsearch add` by the number of stored files, and query latency during large uploads."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.calls import resize_to_jpeg, time_call
from benchmarks.ingest import write_jpegs
from segsearch.bootstrap.database import open_repositories
from segsearch.core.uploads import compute_sha256
from segsearch.db.repositories.images import ImageUpsert, PreparedImage
from segsearch.imaging.working_copy import create_working_copy
from segsearch.ingest.sync import ImportFiles
from segsearch.settings import Settings
from segsearch.vision.model import load_model
from segsearch.vision.registry import DEFAULT_MODEL
from tests.support.api_client import ApiClient, assert_ok
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import run_segsearch


def run(sizes: str = "10000,100000", uploads: int = 40) -> dict[str, float]:
    """Repeat an import of each of `sizes` unchanged files, then query during `uploads` concurrent adds."""
    with TemporaryDirectory() as name:
        [image] = write_jpegs(Path(name, "image"), 1)
        metrics = {
            f"repeated_add_{size}_s": time_repeated_add(
                Path(name, size), int(size), resize_to_jpeg(image, (32, 24))
            )
            for size in filter(None, sizes.split(","))
        }
        metrics |= time_queries_during_uploads(Path(name, "server"), image, uploads)
    return {metric: round(value, 2) for metric, value in metrics.items()}


def time_repeated_add(directory: Path, file_count: int, jpeg: bytes) -> float:
    """The files are stored with one shared analysis, since a repeated import runs no model."""
    for index in range(file_count):
        path = directory / "images" / str(index // 1000) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg + str(index).encode())
    working_copy = create_working_copy(jpeg)
    content = PreparedImage(
        ImageUpsert("", ""), (working_copy, *load_model(DEFAULT_MODEL).analyse_images([working_copy]))
    ).content
    with open_repositories(Settings(data=directory / "data")) as repositories:
        collection = repositories.collections.get("default")
        for batch in batched(ImportFiles([directory / "images"]).create_plan([]).uploads, 2000, strict=False):
            entries = []
            for upload in batch:
                with upload.open() as file:
                    sha256 = compute_sha256(file)
                entries.append(
                    PreparedImage(
                        ImageUpsert(upload.image_id, sha256, source=upload.source, stamp=upload.version_tag),
                        None,
                    )
                )
                entries[-1].content = content
            repositories.images.upsert_images(collection, entries)
    start_time = time.perf_counter()
    summary = run_segsearch("add", directory / "images", "--data", directory / "data").stdout
    assert f" {file_count} unchanged" in summary, summary
    return time.perf_counter() - start_time


def time_queries_during_uploads(directory: Path, image: Path, upload_count: int) -> dict[str, float]:
    large_jpeg, query_jpeg = resize_to_jpeg(image, (6000, 4000)), resize_to_jpeg(image, (4000, 3000))
    with (
        EmbeddedDeployment(directory) as server,
        ApiClient(server.url) as api,
        ThreadPoolExecutor(upload_count) as pool,
    ):
        idle_timings = [time_call(api.query, query_jpeg) for _ in range(7)]
        adds = [pool.submit(api.add_image, str(index), large_jpeg) for index in range(upload_count)]
        busy_timings = []
        while not all(add.done() for add in adds):
            busy_timings.append(time_call(api.query, query_jpeg))
        for add in adds:
            assert_ok(add.result())
    return {
        "query_idle_s": statistics.median(idle_timings),
        "query_during_uploads_median_s": statistics.median(busy_timings),
        "query_during_uploads_max_s": max(busy_timings),
    }
