from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from segsearch.errors import InvalidRequest
from segsearch.vision.backbones import DINOV2_SMALL
from segsearch.vision.model import load_model
from segsearch.vision.onnx_session import Runtime
from segsearch_workers.datasets.taxonomy import Vocabulary
from segsearch_workers.datasets.voc import VocDataset, VocObject
from segsearch_workers.evaluation.segmentation import score_confusion_matrix
from segsearch_workers.training.annotations import read_annotations
from segsearch_workers.training.feature_cache import ImageView, extract_features
from segsearch_workers.training.pseudo_labels import add_pseudo_labels, assign_cells_to_boxes
from segsearch_workers.training.samples import build_sample, build_whole_image_samples
from tests.evaluation.dataset_fixtures import score_segmentation
from tests.training.datasets import write_mask_dataset, write_voc_dataset

VOCABULARY = Vocabulary(("background", "cat", "dog", "sky", "tree"))


def get_allowed_classes(flags):
    return {name for name, flag in zip(VOCABULARY.classes, flags, strict=True) if flag}


def make_cat_annotation(directory):
    """Return the annotation of a 320 x 240 image with no mask and a cat box on its left half."""
    return read_annotations(write_voc_dataset(directory, 2), "trainval", VOCABULARY)[1]


def test_voc_objects_use_canonical_names_and_ignore_parts(tmp_path):
    assert VocDataset(write_voc_dataset(tmp_path, 1)).read_objects("2012_0") == [
        VocObject("cat", difficult=False, box=(0, 0, 160, 240)),
        VocObject("tv", difficult=True, box=(310, 230, 320, 240)),
    ]


def test_missing_split_error_lists_available_splits(tmp_path):
    with pytest.raises(InvalidRequest, match="splits are: trainval"):
        VocDataset(write_voc_dataset(tmp_path, 1)).read_stems("test")


def test_rgb_mask_raises_invalid_request(tmp_path):
    Image.new("RGB", (320, 240)).save(write_mask_dataset(tmp_path, 1) / "masks" / "0.png")
    with pytest.raises(InvalidRequest, match="class numbers"):
        build_whole_image_samples(read_annotations(tmp_path, "train", VOCABULARY))


def test_background_allows_concepts_not_labelled_by_dataset():
    class_masks = VOCABULARY.build_label_matrix(["background", "cat", "dog", "wall"])
    assert [get_allowed_classes(row) for row in class_masks] == [
        {"background", "sky", "tree"},
        {"cat"},
        {"dog"},
        {"background"},
    ]
    assert get_allowed_classes(VOCABULARY.build_label_matrix(["clouds"])[0]) == {"sky"}


def test_label_maps_to_nearest_known_ancestor_concept():
    assert Vocabulary(("background", "wall", "brick wall")).resolve_label("wall-brick") == ["brick wall"]
    assert Vocabulary(("background", "wall")).resolve_label("wall-brick") == ["wall"]
    assert VOCABULARY.resolve_label("wall-brick") == ["background"]


def test_pseudo_labels_assign_class_only_to_part_of_its_box(tmp_path):
    sample = build_sample(make_cat_annotation(tmp_path))
    np.testing.assert_array_equal(sample.present, [np.nan, 1, 0, np.nan, np.nan])
    rows, columns = sample.labels.shape
    logits = np.zeros((5, rows, columns), np.float32)
    logits[1] = np.linspace(-5, -25, rows)[:, None]
    logits[1:3, :, -1] = 50
    labelled = add_pseudo_labels(sample, logits)
    assert get_allowed_classes(labelled.allowed_classes[labelled.labels[0, 0]]) == {"cat"}
    assert get_allowed_classes(labelled.allowed_classes[labelled.labels[-1, 0]]) == {
        "background",
        "sky",
        "tree",
    }
    assert get_allowed_classes(labelled.allowed_classes[labelled.labels[0, -1]]) == {
        "background",
        "sky",
        "tree",
    }


def test_crop_transforms_boxes_and_marks_truncated_object_unknown(tmp_path):
    cat = make_cat_annotation(tmp_path)
    mirrored = build_sample(cat, ImageView(cat.image_path, mirrored=True, window=(41, 0, 281, 240)))
    np.testing.assert_allclose(mirrored.boxes, [(25.5, 0, 51, 51)])
    mostly_cropped, fully_cropped = (
        build_sample(cat, ImageView(cat.image_path, window=(x, 0, 320, 240))) for x in (140, 170)
    )
    np.testing.assert_array_equal(
        [e.present[1] for e in (mirrored, mostly_cropped, fully_cropped)], [1, np.nan, 0]
    )


def test_small_box_gets_cells_inside_overlapping_large_box(tmp_path):
    boxes = np.array([(0, 0, 60, 45), (10, 10, 20, 20)], np.float32)
    sample = replace(build_sample(make_cat_annotation(tmp_path)), box_classes=np.array([1, 2]), boxes=boxes)
    logits = np.zeros((5, 45, 60), np.float32)
    logits[1], logits[2] = 10, np.linspace(0, -100, 60)
    labelled = add_pseudo_labels(sample, logits)
    assert [get_allowed_classes(labelled.allowed_classes[labelled.labels[15, x]]) for x in (10, 19)] == [
        {"dog"},
        {"cat"},
    ]


def test_cell_is_assigned_to_box_only_if_unambiguous(tmp_path):
    boxes = np.array([(0, 0, 30, 45), (15, 0, 45, 45)], np.float32)
    sample = replace(build_sample(make_cat_annotation(tmp_path)), box_classes=np.array([1, 1]), boxes=boxes)
    labelled = add_pseudo_labels(sample, np.tile(9 * np.eye(5, dtype=np.float32)[1, :, None, None], (45, 60)))
    assert assign_cells_to_boxes(labelled)[7, [2, 7, 12, 18]].tolist() == [0, -1, 1, -1]


def test_segmentation_scores_match_worked_example():
    scores = score_confusion_matrix(
        np.array([[6, 2, 0], [0, 1, 1], [0, 0, 0]]), ["sky", "cat", "background"], image_count=1
    )
    assert scores.iou == {"sky": 6 / 8, "cat": 1 / 4}
    assert (scores.mean_iou, scores.pixel_accuracy) == (0.5, 0.7)


def test_dinov2_model_meets_iou_threshold_in_both_layouts(tmp_path):
    model = load_model("dinov2-small")
    voc_scores = score_segmentation(model, write_voc_dataset(tmp_path / "voc", 1), "trainval")
    mask_scores = score_segmentation(model, write_mask_dataset(tmp_path / "masks", 1), "train")
    assert (set(voc_scores.iou), set(mask_scores.iou)) == ({"background", "cat"}, {"sky", "cat"})
    assert min(voc_scores.mean_iou, mask_scores.mean_iou) > 0.7


def test_training_applies_exif_orientation_and_rejects_sideways_mask(tmp_path):
    directory, exif = write_mask_dataset(tmp_path / "dataset", 1), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    with Image.open(directory / "images" / "0.jpg") as image:
        image.save(tmp_path / "upright.png")
        image.transpose(Image.Transpose.ROTATE_90).save(directory / "images" / "0.png", exif=exif)
    (directory / "images" / "0.jpg").unlink()
    [annotation] = read_annotations(directory, "train", VOCABULARY)
    assert annotation.size == (320, 240)
    views = [build_sample(annotation).view, ImageView(tmp_path / "upright.png")]
    actual, expected = extract_features(views, DINOV2_SMALL, Runtime(), tmp_path, thread_count=1)
    assert actual.read_bytes() == expected.read_bytes()

    Image.new("L", (240, 320)).save(directory / "masks" / "0.png")
    with pytest.raises(InvalidRequest, match="after EXIF orientation"):
        build_sample(annotation)
