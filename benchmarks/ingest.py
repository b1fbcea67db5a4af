"""Throughput of `segsearch add`, compared with the paper's models and whole-image embeddings."""

import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from PIL import Image

from segsearch.vision.registry import DEFAULT_MODEL

DEFAULT_IMAGE_COUNT = 400
LONG_SIDE_PIXELS = 640
VOC_IMAGE_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data" / "voc2007" / "JPEGImages"
SAMPLE_FILE_NAMES = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


def run(photos: int = DEFAULT_IMAGE_COUNT, model: str = DEFAULT_MODEL) -> dict[str, float]:
    with TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        files = write_jpegs(temp_directory / "photos", photos)
        # The first run on a machine downloads and prepares the model.
        time_add_command(files[0], temp_directory / "warm-up", model)
        elapsed, peak_mb = time_add_command(temp_directory / "photos", temp_directory / "data", model)

        # Imported late because it loads torch, and a child process inherits its parent's peak RSS.
        from benchmarks import baselines

        paper_throughput = baselines.measure_paper_throughput(files, temp_directory)
        resnet50_throughput = baselines.measure_resnet50_throughput(files, temp_directory)
        siglip_throughput = baselines.measure_siglip_throughput(files)
        network_throughput = baselines.measure_network_throughput(files, model)
    return {
        "photos": photos,
        "photos_per_second": round(photos / elapsed, 2),
        "paper_photos_per_second": round(paper_throughput, 2),
        "speedup_over_paper": round(photos / elapsed / paper_throughput, 2),
        "resnet50_photos_per_second": round(resnet50_throughput, 2),
        "speedup_over_resnet50": round(photos / elapsed / resnet50_throughput, 2),
        "siglip2_photos_per_second": round(siglip_throughput, 2),
        "speedup_over_siglip2": round(photos / elapsed / siglip_throughput, 2),
        "share_outside_networks": round(1 - photos / elapsed / network_throughput, 2),
        "peak_resident_mb": round(peak_mb),
    }


def time_add_command(path: Path, data_directory: Path, model: str) -> tuple[float, float]:
    """Return the elapsed seconds, including start-up, and peak RSS in MB of one `segsearch add`."""
    command: list[str | Path] = [
        Path(sys.executable).with_name("segsearch"),
        "add",
        path,
        "--data",
        data_directory,
        "--model",
        model,
    ]
    with TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            output.seek(0)
            raise RuntimeError(f"segsearch add failed:\n{output.read()}")
    return elapsed, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def write_jpegs(directory: Path, count: int) -> list[Path]:
    """Write `count` JPEG files, each with a different crop so that none is skipped as a duplicate."""
    directory.mkdir()
    rng = random.Random(0)
    files = [directory / f"{index:05}.jpg" for index in range(count)]
    for file, source in zip(files, itertools.cycle(list_source_images())):
        with Image.open(source) as original:
            image = original.convert("RGB")
        left, top, right, bottom = (rng.uniform(0, 0.1) * side for side in image.size * 2)
        size = tuple(round(side * LONG_SIDE_PIXELS / max(image.size)) for side in image.size)
        box = (left, top, image.width - right, image.height - bottom)
        image.resize((size[0], size[1]), box=box).save(file, quality=90)
    return files


def list_source_images() -> list[Path]:
    if VOC_IMAGE_DIRECTORY.is_dir():
        return sorted(VOC_IMAGE_DIRECTORY.iterdir())
    from skimage.data import data_dir

    return [Path(data_dir) / name for name in SAMPLE_FILE_NAMES]
