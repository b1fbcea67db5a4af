"""Disk cache of runnable ONNX graphs, each built from a network's graph and weights on first use."""

import hashlib
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

from filelock import FileLock

from segsearch.errors import ModelUnavailable
from segsearch.vision.backbones import Network
from segsearch.vision.weights import find_weights

Precision = Literal["fp32", "fp16", "int8"]

BUILDER_VERSION = 1
"""Part of every cache key. Increment it with any change to `graph_builder` that alters its output."""

log = logging.getLogger(__name__)


def get_or_build_graph(network: Network, precision: Precision, weights_directory: Path | None = None) -> Path:
    pinned_sha256 = network.weights.sha256 if weights_directory is None else None
    sha256 = pinned_sha256 or find_weights(network.weights, weights_directory).sha256
    digest = hashlib.sha256(network.graph_path.read_bytes() + f"{BUILDER_VERSION} {sha256}".encode())
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "segsearch"
    output_path = directory / f"{network.name}-{precision}-{digest.hexdigest()[:16]}.onnx"
    if output_path.exists():
        return output_path
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(output_path.with_suffix(".lock")):
            if not output_path.exists():
                weights_path = find_weights(network.weights, weights_directory).path
                _run_graph_builder(network, weights_path, precision, output_path)
    except OSError as error:
        raise ModelUnavailable(
            f"Cannot write to {directory}: {error.strerror}. Set XDG_CACHE_HOME to a writable directory."
        ) from error
    return output_path


def _run_graph_builder(network: Network, weights_path: Path, precision: Precision, output_path: Path) -> None:
    log.info("Building the %s graph of %s on first use", precision, network.name)
    command = [sys.executable, "-P", "-m", "segsearch.vision.graph_builder"]
    process = subprocess.run(
        [*command, network.graph_path, weights_path, precision, output_path], capture_output=True, text=True
    )
    if process.returncode != 0:
        cause = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise ModelUnavailable(f"Cannot build the graph of {network.name} from {weights_path}: {cause}")
