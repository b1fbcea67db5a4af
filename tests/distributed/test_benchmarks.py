"""The benchmarks' correctness checks detect faults."""

import subprocess
import sys
import time
from contextlib import nullcontext

import httpx
import pytest

from benchmarks import gpu
from benchmarks.consistency_checker import ConsistencyChecker
from segsearch.imaging.working_copy import PixelLimits, create_working_copy
from segsearch.vision.model import load_model
from segsearch.vision.onnx_session import Runtime, get_or_build_graph
from segsearch.vision.registry import DEFAULT_MODEL
from tests.support.api_client import ApiClient, assert_ok
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import build_environment
from tests.support.programs import ROOT
from tests.support.sample_images import make_jpeg

PROBLEM_HEADERS = {"content-type": "application/problem+json"}


def get_nonzero_faults(checker):
    return {name: count for name, count in checker.get_fault_counts().items() if count}


def test_consistency_checker_detects_lost_and_resurrected_images(tmp_path):
    with EmbeddedDeployment(tmp_path) as server, ApiClient(server.url) as external_client:
        checker = ConsistencyChecker(server.url, "unused", [make_jpeg("cat")])
        assert checker.add_images(1) + checker.add_images(3) == [0, 1, 2, 3]
        assert checker.delete_image(0)
        checker.audit_collection()
        assert get_nonzero_faults(checker) == {}

        external_client.delete("/images/1")
        checker.check_search(1)
        assert get_nonzero_faults(checker) == {"lost": 1}

        external_client.delete("/images/2")
        assert_ok(external_client.add_image("0", make_jpeg("cat")))
        checker.audit_collection()
        assert get_nonzero_faults(checker) == {"lost": 2, "resurrected": 1}


def make_problem_response(status, headers):
    return httpx.Response(
        status, headers=PROBLEM_HEADERS | headers, json={"status": status, "code": "", "detail": ""}
    )


@pytest.mark.parametrize(
    ("response", "is_gateway_down", "expected"),
    [
        (make_problem_response(503, {"retry-after": "1"}), False, {}),
        (make_problem_response(503, {}), False, {"non_problem_errors": 1}),
        (make_problem_response(500, {}), False, {"internal_errors": 1}),
        (httpx.Response(502, text="Bad Gateway"), False, {"non_problem_errors": 1}),
        (httpx.ReadError("reset"), False, {"non_problem_errors": 1}),
        (httpx.ReadError("reset"), True, {}),
        (httpx.ReadTimeout("timeout"), True, {"hung": 1}),
    ],
)
def test_consistency_checker_distinguishes_valid_rejection_from_fault(response, is_gateway_down, expected):
    def handle_request(_):
        if isinstance(response, Exception):
            raise response
        return response

    checker = ConsistencyChecker(
        "http://127.0.0.1", "key", [b""], transport=httpx.MockTransport(handle_request)
    )
    with checker.allow_dropped_requests() if is_gateway_down else nullcontext():
        assert checker.add_images(1) == []
    assert get_nonzero_faults(checker) == expected


def test_consistency_checker_clips_waits_to_interval():
    transport = httpx.MockTransport(lambda _: httpx.Response(200))
    checker = ConsistencyChecker("http://127.0.0.1", "key", [b""], transport=transport)
    checker.probe_readiness()
    [timing] = checker.list_waits(0, end_time := time.monotonic())
    midpoint = timing.start_time + timing.seconds / 2
    [wait] = checker.list_waits(midpoint, end_time)
    assert (wait.path, wait.outcome, wait.start_time, wait.end_time) == (
        "/readyz",
        "200",
        midpoint,
        timing.end_time,
    )
    assert checker.list_waits(end_time, end_time + 1) == []


def test_gpu_agreement_check_accepts_fp16_and_rejects_different_images(monkeypatch):
    names = ["cat", "astronaut", "motorcycle", "astronaut-and-cat"]
    working_copies = [create_working_copy(make_jpeg(name), PixelLimits(10**7, 10**7)) for name in names]
    cpu_model = load_model(DEFAULT_MODEL)
    monkeypatch.setattr(Runtime, "get_graph_path", lambda _, network: get_or_build_graph(network, "fp16"))

    report = gpu.compare_devices(load_model(DEFAULT_MODEL), cpu_model, working_copies, image_count=2, cores=1)
    assert report["agrees"], report
    analyses = cpu_model.analyse_images(working_copies)
    assert not gpu.compute_agreement(analyses, analyses[::-1])["agrees"]


def test_gpu_benchmark_without_cuda_exits_1_with_empty_stdout():
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks", "gpu", "--json"],
        cwd=ROOT,
        env=build_environment({"CUDA_VISIBLE_DEVICES": ""}),
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout, "CUDA" in process.stderr) == (1, "", True)
