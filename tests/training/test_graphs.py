"""Parity between the bundled ONNX backbone graphs and their torch modules."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from segsearch.vision.backbones import BACKBONES, DINOV2_SMALL
from segsearch.vision.graph_builder import build_graph
from segsearch.vision.graph_cache import get_or_build_graph
from segsearch.vision.onnx_session import Runtime
from segsearch.vision.preprocessing import preprocess_image
from segsearch.vision.weights import find_weights
from segsearch_workers.training.graphs import ARCHITECTURES
from tests.vision.samples import load_image


def assert_parity(module, graph, size):
    pixels = preprocess_image(load_image("cat"), size)
    [outputs] = Runtime().load_graph(graph).run([{"pixels": pixels}])
    with torch.no_grad():
        torch_outputs = module.eval()(torch.from_numpy(pixels)[None])
    for actual, [expected] in zip(outputs.values(), torch_outputs, strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-3 * float(expected.abs().max()))


def test_dinov2_matches_torch_with_pretrained_weights():
    module = ARCHITECTURES["dinov2-small"]()
    assert (
        module.load_state_dict(
            load_file(find_weights(DINOV2_SMALL.weights, None).path), strict=False
        ).missing_keys
        == []
    )
    assert_parity(module, get_or_build_graph(DINOV2_SMALL, "fp32"), (182, 322))


@pytest.mark.parametrize("name", ["resnet101", "resnet101-atrous"])
def test_resnet101_matches_torch_with_random_weights(name, tmp_path):
    torch.manual_seed(0)
    module = ARCHITECTURES[name]()
    for key, tensor in module.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if key.endswith(("weight", "var")) else (-0.1, 0.1)))
    save_file(module.state_dict(), tmp_path / "model.safetensors")
    build_graph(BACKBONES[name].graph_path, tmp_path / "model.safetensors", "fp32", tmp_path / "model.onnx")
    assert_parity(module, tmp_path / "model.onnx", (120, 90))
