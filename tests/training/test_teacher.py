import numpy as np
import pytest

from segsearch_workers.datasets.taxonomy import Vocabulary
from segsearch_workers.training.annotations import read_annotations
from segsearch_workers.training.samples import build_sample
from segsearch_workers.training.teacher import TeacherDetector
from tests.training.datasets import write_voc_dataset
from tests.vision.samples import load_image


def test_teacher_labels_presence_and_boxes_of_non_voc_concepts(tmp_path):
    directory = write_voc_dataset(tmp_path / "voc", 2)
    load_image("coffee").save(directory / "JPEGImages" / "2012_1.jpg")
    vocabulary = Vocabulary(("background", "cup", "zebra", "dog", "sky"))

    _, original = read_annotations(directory, "trainval", vocabulary)
    np.testing.assert_array_equal(build_sample(original).present, [np.nan, np.nan, np.nan, 0, np.nan])

    _, pseudo_labelled = read_annotations(
        directory, "trainval", vocabulary, TeacherDetector(tmp_path / "cache")
    )
    np.testing.assert_array_equal(build_sample(pseudo_labelled).present, [np.nan, 1, 0, 0, np.nan])
    assert pseudo_labelled.boxes[0].box == pytest.approx((170, 15, 412, 305), abs=30)

    cache_only_teacher = TeacherDetector(tmp_path / "cache", weights=tmp_path)
    assert (
        read_annotations(directory, "trainval", vocabulary, cache_only_teacher)[1].boxes
        == pseudo_labelled.boxes
    )
