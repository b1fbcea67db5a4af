from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from segsearch.core.types import OBJECT
from segsearch.vision.image_batch import ImageBatch
from segsearch.vision.model import load_model
from segsearch.vision.prompt_masks import PromptSegmenter, compute_mask_iou, convert_box_to_mask
from tests.vision.samples import load_image, load_working_copy, to_working_copy


def make_cat_and_motorcycle():
    image = Image.new("RGB", (3000, 1500))
    image.paste(load_image("cat").resize((1500, 1500)), (0, 0))
    image.paste(load_image("motorcycle").resize((1500, 1500)), (1500, 0))
    return to_working_copy(image)


def analyse_with_focus(model, working_copy, box):
    [analysis] = model.analyse_images([replace(working_copy, focus=box)])
    return analysis


def get_concept_mask(analysis, concept):
    return analysis.labels == 1 + [region.concept for region in analysis.regions].index(concept)


def test_analysis_has_focus_only_if_requested(dinov2_model):
    unfocused, focused = dinov2_model.analyse_images(
        [make_cat_and_motorcycle(), replace(make_cat_and_motorcycle(), focus=(700, 700, 701, 701))]
    )
    assert unfocused.focus is None
    assert focused.focus.region.concept == OBJECT
    np.testing.assert_array_equal(unfocused.labels, focused.labels)


def test_point_or_approximate_box_selects_existing_region(dinov2_model):
    [unfocused] = dinov2_model.analyse_images([make_cat_and_motorcycle()])
    region = next(region for region in unfocused.regions if region.concept == "motorcycle")
    x0, y0, x1, y1 = region.box
    edge_distance = ndimage.distance_transform_cdt(get_concept_mask(unfocused, "motorcycle"))
    y, x = (np.argwhere(edge_distance == edge_distance.max())[0] + 0.5) / edge_distance.shape * (1500, 3000)
    for box in [(int(x), int(y), int(x) + 1, int(y) + 1), (x0 - 40, y0 + 30, x1 - 20, y1 + 50)]:
        focus = analyse_with_focus(dinov2_model, make_cat_and_motorcycle(), box).focus
        np.testing.assert_array_equal(focus.mask, get_concept_mask(unfocused, "motorcycle"))
        np.testing.assert_allclose(focus.region.vector, region.vector, atol=1e-5)


def test_box_on_object_part_selects_that_part(dinov2_model):
    face_box = (170, 60, 280, 190)
    analysis = analyse_with_focus(dinov2_model, load_working_copy("person"), face_box)
    assert analysis.focus.region.box == pytest.approx(face_box, abs=25)


def make_cup_on_sky():
    """Return an image of a cup pasted on sky, and the cup's mask.

    The test passes no regions, so only features and colours separate the cup from the sky.
    """
    image, ellipse_mask = load_image("rocket").resize((480, 360)), Image.new("1", (480, 360))
    ImageDraw.Draw(ellipse_mask).ellipse((20, 30, 200, 170), 1)
    image.paste(
        load_image("coffee").crop((150, 0, 430, 320)).resize((180, 140)),
        (20, 30),
        ellipse_mask.crop((20, 30, 200, 170)),
    )
    return image, np.asarray(ellipse_mask.resize((60, 45)))


def test_box_or_point_segments_object_without_region(dinov2_model):
    image, true_mask = make_cup_on_sky()
    [features] = ImageBatch([image]).get_features(dinov2_model.prompt_encoder)
    segmenter = PromptSegmenter(image, features["deep"], [], [])
    box_mask = convert_box_to_mask((0, 10, 220, 190), image.size, true_mask.shape)
    assert (
        compute_mask_iou(segmenter.segment_box(box_mask), true_mask)
        > 0.7
        > compute_mask_iou(box_mask, true_mask)
    )
    point_mask = segmenter.segment_point(
        convert_box_to_mask((110, 110, 111, 111), image.size, true_mask.shape)
    )
    assert point_mask[true_mask].mean() > 0.3
    assert true_mask[point_mask].mean() > 0.8


def test_full_image_box_selects_foreground_object(dinov2_model):
    image = Image.new("RGB", (600, 400), "white")
    image.paste(load_image("cat").crop((50, 0, 350, 300)).resize((200, 200)), (50, 100))
    focus = analyse_with_focus(dinov2_model, to_working_copy(image), (0, 0, 600, 400)).focus
    assert focus.region.box == pytest.approx((50, 100, 250, 300), abs=30)


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (0, 0, 400, 300), (398, 299, 400, 300)])
def test_focus_on_blank_image_has_unit_vector(dinov2_model, box):
    focus = analyse_with_focus(
        dinov2_model, to_working_copy(Image.new("RGB", (400, 300), "black")), box
    ).focus
    assert np.linalg.norm(focus.region.vector) == pytest.approx(1)


def test_crop_model_supports_focus():
    analysis = analyse_with_focus(load_model("resnet50"), load_working_copy("person"), (170, 60, 280, 190))
    assert analysis.focus.region.vector.shape == (2048,)
    assert 0 < analysis.focus.region.area < 0.07


def test_prompt_mask_always_overlaps_box():
    rng, image = np.random.default_rng(0), load_image("cat").resize((90, 60))
    for _ in range(200):
        width, height = (int(side) for side in rng.choice([1, 7, 500, 9000], 2))
        x0, y0 = (int(rng.choice([0, side - 1, rng.integers(side)])) for side in (width, height))
        x1 = int(rng.choice([x0 + 1, width, rng.integers(x0, width) + 1]))
        y1 = int(rng.choice([y0 + 1, height, rng.integers(y0, height) + 1]))
        features = rng.normal(size=(8, 15, 20)).astype(np.float32)
        segmenter = PromptSegmenter(image, features, [rng.random((45, 60)) < 0.01 + rng.random() ** 4], [])
        box_mask = convert_box_to_mask((x0, y0, x1, y1), (width, height), (45, 60))
        mask = segmenter.segment_point(box_mask) if box_mask.sum() == 1 else segmenter.segment_box(box_mask)
        assert mask.shape == (45, 60)
        assert mask[y0 * 45 // height : y1 * 45 // height + 1, x0 * 60 // width : x1 * 60 // width + 1].any()
