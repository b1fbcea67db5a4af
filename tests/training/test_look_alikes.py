import shutil

import numpy as np
import pytest
from scipy.stats import ortho_group

from segsearch.errors import InvalidRequest
from segsearch.vision.manifest import BUILT_IN_DIRECTORY
from segsearch.vision.model import load_model
from segsearch_workers.training.look_alikes import fit_look_alike_blocks
from segsearch_workers.training.whitening import SURFACE_WEIGHT, fit_blocks
from tests.training.datasets import write_voc_dataset
from tests.vision.samples import load_working_copy


def test_projection_keeps_object_signal_and_removes_scene_noise():
    rng = np.random.default_rng(0)
    mixing = ortho_group.rvs(200, random_state=0)

    def sample_instances(object_ids):
        """Mix 160 object components with 40 scene components of much higher variance."""
        signal = rng.normal(size=(object_ids.max() + 1, 160))[object_ids] + rng.normal(
            0, 0.1, (len(object_ids), 160)
        )
        return (np.hstack([signal, rng.normal(0, 4, (len(object_ids), 40))]) @ mixing).astype(np.float32)

    object_ids = np.arange(1000).repeat(2)
    kind_block, surface_block = fit_blocks(
        sample_instances(object_ids), sample_instances(object_ids), object_ids
    )
    held_out = sample_instances(object_ids[:200])
    vectors = kind_block.project_features(held_out) + surface_block.project_features(held_out)
    cosines = vectors[::2] @ vectors[1::2].T
    assert cosines.diagonal().min() > 0.9
    assert (cosines - np.eye(100)).max() < 0.5
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-4)
    assert np.square(surface_block.project_features(held_out)).sum(axis=1) == pytest.approx(
        SURFACE_WEIGHT, abs=1e-4
    )


def test_training_changes_region_vectors_but_not_image_distances(tmp_path):
    directory = shutil.copytree(BUILT_IN_DIRECTORY / "dinov2-small", tmp_path / "model")
    working_copies = [load_working_copy("cat"), load_working_copy("person")]
    before = load_model(str(directory)).analyse_images(working_copies)
    fit_look_alike_blocks(write_voc_dataset(tmp_path / "voc", 6), directory)
    after = load_model(str(directory)).analyse_images(working_copies)
    assert after[0].vector @ after[1].vector == pytest.approx(before[0].vector @ before[1].vector, abs=1e-3)
    assert after[0].regions[0].vector @ before[0].regions[0].vector < 0.9
    assert np.linalg.norm(after[0].regions[0].vector) == pytest.approx(1)


def test_crop_model_without_projection_raises_invalid_request(tmp_path):
    with pytest.raises(InvalidRequest, match="has no projection"):
        fit_look_alike_blocks(tmp_path, BUILT_IN_DIRECTORY / "resnet50")
