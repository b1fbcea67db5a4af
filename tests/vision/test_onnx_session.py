import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file
from threadpoolctl import threadpool_info, threadpool_limits

from segsearch.core.vectors import l2_normalise
from segsearch.errors import ModelUnavailable
from segsearch.vision.backbones import BACKBONES, DINOV2_SMALL, RESNET101
from segsearch.vision.graph_cache import get_or_build_graph
from segsearch.vision.model import load_model
from segsearch.vision.onnx_session import PROVIDERS, OnnxSession, Runtime
from segsearch.vision.preprocessing import preprocess_image
from segsearch.vision.region_embedding import pool_features
from segsearch.vision.weights import find_weights
from tests.vision.samples import load_image, load_working_copy


def make_inputs(*sizes):
    return [
        {"pixels": preprocess_image(load_image(name), size)}
        for name, size in zip(("cat", "person", "motorcycle"), sizes, strict=False)
    ]


def test_int8_and_fp16_vectors_match_fp32():
    vectors = {}
    for precision in ("fp32", "fp16", "int8"):
        outputs = (
            Runtime()
            .load_graph(get_or_build_graph(DINOV2_SMALL, precision))
            .run(make_inputs((280, 210), (238, 238)))
        )
        vectors[precision] = l2_normalise(np.vstack([pool_features(features, []) for features in outputs]))
    assert (vectors["fp16"] * vectors["fp32"]).sum(axis=1).min() > 0.999
    assert (vectors["int8"] * vectors["fp32"]).sum(axis=1).min() > 0.98


def test_mixed_shape_batches_preserve_order():
    session = onnxruntime.InferenceSession(get_or_build_graph(DINOV2_SMALL, "fp32"))
    inputs = make_inputs((70, 56), (56, 70), (70, 56))
    for batched, single in zip(
        OnnxSession(session, 8).run(inputs), OnnxSession(session, 1).run(inputs), strict=True
    ):
        np.testing.assert_allclose(batched["deep"], single["deep"], atol=1e-3)


def test_cuda_without_device_raises_model_unavailable(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ModelUnavailable, match="CUDA"):
        load_model("dinov2-small", device="cuda")


def test_concurrent_cold_starts_share_one_cached_graph(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").symlink_to(find_weights(DINOV2_SMALL.weights, None).path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(
            lambda _: load_model("dinov2-small", weights_directory=tmp_path), range(2)
        )
    assert len(list((tmp_path / "cache").rglob("*.onnx"))) == 1
    np.testing.assert_array_equal(
        first.embed_images([load_image("cat")]), second.embed_images([load_image("cat")])
    )


def test_missing_weights_error_includes_download_url(tmp_path):
    with pytest.raises(ModelUnavailable, match=r"Save https://huggingface\.co/facebook/dinov2-small/"):
        load_model("dinov2-small", weights_directory=tmp_path)


def test_corrupt_weights_fail_checksum(tmp_path):
    (tmp_path / "dinov2-small").mkdir()
    (tmp_path / "dinov2-small" / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelUnavailable, match="SHA-256"):
        load_model("dinov2-small", weights_directory=tmp_path)


def test_weights_of_other_architecture_raise_model_unavailable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    save_file({"conv1.weight": np.zeros(3, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(ModelUnavailable, match=r"no tensor conv1\.weight of shape \(64, 3, 7, 7\)"):
        get_or_build_graph(RESNET101, "fp32", tmp_path)


def test_unwritable_cache_error_names_xdg_cache_home(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(ModelUnavailable, match="XDG_CACHE_HOME"):
        load_model("dinov2-small")


@pytest.mark.parametrize("module", ["onnx_session", "graph_builder"])
def test_telemetry_is_disabled_before_onnxruntime_import(module, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = f"""
import os, sys
def exit_on_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(exit_on_import)
import segsearch.vision.{module}
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == "1\n"


def test_cuda_session_that_cannot_run_fails_at_load(monkeypatch):
    def fail_convolution(*_):
        raise RuntimeError("libcudnn.so.9: cannot open shared object file")

    monkeypatch.setitem(PROVIDERS, "cuda", "CPUExecutionProvider")
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", fail_convolution)
    with pytest.raises(ModelUnavailable, match=r"failed on device=cuda.*libcudnn"):
        load_model("dinov2-small", device="cuda")


def test_load_model_leaves_blas_thread_count_unchanged():
    with threadpool_limits(2, "blas"):
        expected = threadpool_info()
        load_model("dinov2-small")
        assert threadpool_info() == expected


def test_unpinned_weights_are_identified_by_checksum(dinov2_model, monkeypatch):
    unpinned = replace(DINOV2_SMALL, weights=replace(DINOV2_SMALL.weights, sha256=None))
    monkeypatch.setitem(BACKBONES, unpinned.name, unpinned)
    [analysis] = load_model("dinov2-small").analyse_images([load_working_copy("cat")])
    assert analysis.weights_sha256 == DINOV2_SMALL.weights.sha256
    assert dinov2_model.info.weights_sha256 is None
