"""The torch source of the SigLIP 2 graphs, and the fit of the joint projection."""

import numpy as np
import pytest
import torch
from safetensors import safe_open

from segsearch.core.types import REGION_TEXT_SCALE
from segsearch.core.vectors import l2_normalise
from segsearch.vision.backbones import SIGLIP_VISION, SIGLIP_WEIGHTS
from segsearch.vision.onnx_session import Runtime
from segsearch.vision.projection import JointProjection
from segsearch.vision.siglip import preprocess_siglip_image
from segsearch.vision.weights import find_weights
from segsearch_workers.training.joint_projection import fit_joint_projection
from segsearch_workers.training.siglip import VisionEncoder, merge_tokens
from tests.vision.samples import load_image


def test_vision_encoder_matches_bundled_graph():
    with torch.device("meta"):
        encoder = VisionEncoder()
    with safe_open(find_weights(SIGLIP_WEIGHTS, None).path, "pt") as weights:
        state = {key: weights.get_tensor(f"vision_model.{key}") for key in encoder.state_dict()}
    encoder.requires_grad_(False).load_state_dict(state, assign=True)
    pixels = preprocess_siglip_image(load_image("cat"))
    [outputs] = Runtime().load_network(SIGLIP_VISION).run([{"pixels": pixels}])
    expected = encoder(torch.from_numpy(pixels)[None])[0].numpy()
    assert len(np.unique(outputs["tokens"], axis=0)) == len(np.unique(expected, axis=0)) < 196
    assert np.vecdot(l2_normalise(outputs["tokens"]), l2_normalise(expected)).mean() > 0.85


def test_merge_tokens_averages_nearest_pair_of_each_image_by_size():
    tokens = torch.tensor([[0.0, 50, 100, 4], [0, 50, 54, 100]])[..., None]
    merged, sizes, new_indexes = merge_tokens(tokens, torch.tensor([[[3.0, 1, 1, 1]]] * 2), 1)
    assert merged[..., 0].tolist() == [[50, 100, 1], [0, 52, 100]]
    assert sizes[:, 0].tolist() == [[1, 1, 4], [3, 2, 1]]
    assert new_indexes.tolist() == [[2, 0, 1, 2], [0, 1, 1, 2]]


def test_joint_projection_preserves_text_scores(tmp_path):
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(200, 768))
    image_rows, text_rows = (l2_normalise((rng.normal(size=(n, 200)) + 1) @ basis) for n in (600, 50))
    image_rows, text_rows = image_rows.reshape(-1, 2, 768), 0.2 * text_rows
    look_alike_rows = l2_normalise(rng.normal(size=(300, 2, 256)))
    fit_joint_projection(image_rows, look_alike_rows, text_rows).write_file(tmp_path / "projection")
    projection = JointProjection.from_file(tmp_path / "projection")
    rows = np.array(list(map(projection.project_image, image_rows, look_alike_rows, strict=True)))
    vectors = (rows[:, 0] + rows[:, 1] / REGION_TEXT_SCALE) / 2
    expected = image_rows.mean(axis=1) @ (text_rows - projection.text_mean).T
    assert vectors @ projection.project_texts(text_rows).T == pytest.approx(expected, abs=2e-3)
