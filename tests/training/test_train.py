import numpy as np
import pytest
import torch
from scipy.special import expit, logit

from segsearch.cli.models import export_model, train_model
from segsearch.core.types import OBJECT
from segsearch.errors import InvalidRequest
from segsearch.vision.backbones import BACKBONES
from segsearch.vision.model import load_model
from segsearch.vision.onnx_session import Runtime
from segsearch.vision.preprocessing import preprocess_image
from segsearch.vision.projection import Projection
from segsearch_workers.training.calibration import (
    find_balanced_operating_point,
    find_precision_threshold,
    fit_calibration,
)
from segsearch_workers.training.checkpoint import Checkpoint
from segsearch_workers.training.head import Head
from tests.training.datasets import make_scene, write_mask_dataset, write_voc_dataset
from tests.vision.samples import to_working_copy


def assert_export_matches_torch(checkpoint_path, model_directory):
    checkpoint = Checkpoint.load(checkpoint_path)
    backbone = Runtime().load_network(BACKBONES[checkpoint.backbone])
    [features] = backbone.run([{"pixels": preprocess_image(make_scene(160), (182, 322))}])
    [outputs] = Runtime().load_graph(model_directory / "segmenter.onnx").run([features])
    with torch.no_grad():
        torch_outputs = checkpoint.head.eval()(
            **{name: torch.from_numpy(x)[None] for name, x in features.items()}
        )
    for actual, [expected] in zip(outputs.values(), torch_outputs, strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-3)


def test_head_trained_on_masks_and_boxes_segments_after_export(tmp_path):
    datasets = [write_mask_dataset(tmp_path / "masks", 3), write_voc_dataset(tmp_path / "voc", 3)]
    (tmp_path / "concepts.txt").write_text("cat\ndog\nsky\n")
    train_model(datasets, tmp_path / "head.pt", concepts=tmp_path / "concepts.txt", steps=40)
    export_model(tmp_path / "head.pt", tmp_path / "model")

    assert_export_matches_torch(tmp_path / "head.pt", tmp_path / "model")
    [analysis] = load_model(str(tmp_path / "model")).analyse_images([to_working_copy(make_scene(200))])
    boxes = {region.concept: region.box for region in analysis.regions}
    assert set(boxes) == {"cat", "sky"}
    assert boxes["cat"] == pytest.approx((0, 0, 200, 240), abs=30)

    (tmp_path / "dropped.txt").write_text("Cat\n")
    export_model(tmp_path / "head.pt", tmp_path / "model", without=tmp_path / "dropped.txt")
    model = load_model(str(tmp_path / "model"))
    assert model.info.concepts == ("dog", "sky")
    assert {
        region.concept for region in model.analyse_images([to_working_copy(make_scene(200))])[0].regions
    } == {"sky", OBJECT}


def test_head_trains_on_resnet_backbone(tmp_path):
    train_model(
        [write_mask_dataset(tmp_path / "masks", 1)], tmp_path / "head.pt", backbone="resnet50", steps=3
    )
    export_model(tmp_path / "head.pt", tmp_path / "model", vectors="resnet50")

    assert_export_matches_torch(tmp_path / "head.pt", tmp_path / "model")
    model = load_model(str(tmp_path / "model"))
    assert model.info.concepts == ("sky", "cat")
    assert model.analyse_images([to_working_copy(make_scene(200))])[0].vector.shape == (2048,)


def test_invalid_dataset_or_checkpoint_raises_invalid_request(tmp_path):
    with pytest.raises(InvalidRequest, match="is not a dataset"):
        train_model([tmp_path], tmp_path / "head.pt")
    (tmp_path / "head.pt").write_text("not a checkpoint")
    with pytest.raises(InvalidRequest, match="not a checkpoint"):
        export_model(tmp_path / "head.pt", tmp_path / "model")


def test_calibration_recovers_probabilities_from_overconfident_logits():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5000, 2))
    present = (rng.random((5000, 2)) < expit(logits)).astype(np.float32)
    weights = fit_calibration(np.stack([4 * logits + (2, -4), np.ones((5000, 2))], axis=2), present)
    np.testing.assert_allclose(weights, [(0.25, -0.5), (0.25, 1)], atol=0.1)


def test_low_precision_concept_gets_higher_threshold():
    logits = logit(np.array([0.95, 0.85, 0.75, 0.65, 0.62]))
    assert find_precision_threshold(logits, np.array([1, 1, 0, 1, np.nan]), min_threshold=0.6) == 0.6
    assert find_precision_threshold(logits, np.array([1, 1, 0, 0, np.nan]), min_threshold=0.6) == 0.8


def test_operating_point_balances_precision_recall_ignoring_nan():
    confidence = np.array([0.9, 0.8, 0.35, 0.25, 0.7])
    point = find_balanced_operating_point(
        np.log(confidence / (1 - confidence)), np.array([1, 1, 1, 0, np.nan])
    )
    assert 0.25 < point.threshold <= 0.35
    assert (point.precision, point.recall) == (1, 1)


def test_checkpoint_with_module_names_of_release_0_1_0_loads(tmp_path):
    head, projection = Head("dinov2-small", 2), Projection(np.zeros(2), np.zeros((1, 1)), 0.7)
    Checkpoint("dinov2-small", ("background", "cat"), head, (0.5, 0.5), projection).save(tmp_path / "head.pt")
    content = torch.load(tmp_path / "head.pt")
    # Release 0.1.0 stored the same tensors in the same order, under these modules.
    old_modules = (
        "aspp.reduce.1 aspp.narrow.0 aspp.branches.0.0 aspp.branches.1.0 aspp.branches.2.0 aspp.whole.1 "
        "aspp.whole.3 aspp.project decoder.detail.0 decoder.narrow decoder.hint decoder.refine.0.0 "
        "decoder.refine.0.1 decoder.refine.1.0 decoder.refine.1.1 embedder.own embedder.shared "
        "embedder.spread.0.0 embedder.spread.1.0 embedder.spread.2.0 embedder.place classify objectness "
        "spot glance.1"
    )
    new_modules = dict.fromkeys(name.rpartition(".")[0] for name, _ in head.named_parameters())
    for old, new in zip(old_modules.split(), new_modules, strict=True):
        for suffix, _ in head.get_submodule(new).named_parameters():
            content["head"][f"{old}.{suffix}"] = content["head"].pop(f"{new}.{suffix}")
    torch.save(content, tmp_path / "head.pt")
    torch.testing.assert_close(Checkpoint.load(tmp_path / "head.pt").head.state_dict(), head.state_dict())
