from collections import defaultdict
from itertools import groupby

import numpy as np
import pytest
from scipy import ndimage

from segsearch.core.types import OBJECT
from segsearch.vision.region_extraction import Segmentation, compute_bounding_box, extract_regions

NO_BACKGROUND = np.zeros((40, 40), bool)


def make_probability_map(x0, y0, x1, y1, probability=0.9):
    probabilities = np.zeros((40, 40))
    probabilities[y0:y1, x0:x1] = probability
    return probabilities


def run_region_extraction(concepts, background=NO_BACKGROUND, thresholds=(), **options):
    """Extract regions from `concepts`, which maps each name to (probability map, confidence)."""
    probabilities = np.array([probabilities for probabilities, _ in concepts.values()], np.float32).reshape(
        -1, 40, 40
    )
    segmentation = Segmentation(
        ("background", *concepts),
        np.concatenate([[1 - probabilities.sum(axis=0)], probabilities]),
        np.array([1, *(confidence for _, confidence in concepts.values())]),
        **options,
    )
    return extract_regions(segmentation, defaultdict(lambda: 0.5, thresholds), {"sky"}, background)


def extract_boxes(*arguments, **options):
    return [
        (region.concept, compute_bounding_box(region.mask, (40, 40)))
        for region in run_region_extraction(*arguments, **options)
    ]


def test_objects_are_split_noise_is_dropped_and_scenery_is_merged():
    dogs = (
        make_probability_map(10, 10, 20, 20)
        + make_probability_map(30, 30, 34, 34)
        + make_probability_map(39, 39, 40, 40)
    )
    sky = make_probability_map(0, 0, 10, 4) + make_probability_map(30, 0, 40, 4)
    assert extract_boxes({"sky": (sky, 0.8), "dog": (dogs, 0.9)}) == [
        ("dog", (10, 10, 20, 20)),
        ("dog", (30, 30, 34, 34)),
        ("sky", (0, 0, 40, 4)),
    ]


def test_embedding_splits_touching_objects_and_merges_fragments():
    embedding = np.zeros((2, 10, 10), np.float32)
    embedding[0, :5, 3:] = 5
    dogs, horse = (
        make_probability_map(0, 0, 32, 20),
        make_probability_map(0, 24, 16, 40) + make_probability_map(24, 24, 40, 40),
    )
    assert extract_boxes({"dog": (dogs, 0.9), "horse": (horse, 0.8)}, embedding=embedding) == [
        ("dog", (12, 0, 32, 20)),
        ("dog", (0, 0, 12, 20)),
        ("horse", (0, 24, 40, 40)),
    ]


def test_concept_keeps_four_largest_instances():
    crowd = sum(make_probability_map(6 * n, 0, 6 * n + 4, 10 + n) for n in range(6))
    assert [box[3] for _, box in extract_boxes({"person": (crowd, 0.9)})] == [15, 14, 13, 12]


def test_concept_below_threshold_has_no_region():
    assert run_region_extraction({"dog": (make_probability_map(0, 0, 20, 20), 0.3)}) == []
    assert (
        run_region_extraction({"dog": (make_probability_map(0, 0, 20, 20), 0.7)}, thresholds={"dog": 0.8})
        == []
    )


def test_confident_concept_without_argmax_pixels_gets_likeliest():
    table, bottle = (
        make_probability_map(0, 0, 40, 40, probability=0.6),
        make_probability_map(5, 5, 7, 10, probability=0.3),
    )
    assert extract_boxes({"table": (table, 0.9), "bottle": (bottle, 0.9)})[1] == ("bottle", (5, 5, 7, 10))


def test_unnamed_object_overrides_scenery_but_not_named_objects():
    sky, dog, low_confidence = (
        make_probability_map(0, 0, 40, 20),
        make_probability_map(5, 25, 15, 35),
        make_probability_map(25, 25, 30, 30),
    )
    objectness = (
        make_probability_map(20, 5, 30, 15, probability=0.8)
        + make_probability_map(4, 24, 16, 36)
        + low_confidence
    )
    concepts = {"sky": (sky, 0.9), "dog": (dog, 0.8), "cat": (low_confidence, 0.2)}
    regions = run_region_extraction(concepts, objectness=objectness)
    assert [(region.concept, region.mask.sum()) for region in regions] == [
        ("sky", 700),
        ("dog", 100),
        (OBJECT, 100),
        (OBJECT, 25),
    ]
    assert regions[2].confidence == pytest.approx(0.8)


def test_foreground_on_uniform_background_is_object():
    assert extract_boxes({}, background=make_probability_map(10, 10, 20, 30) == 0) == [
        (OBJECT, (10, 10, 20, 30))
    ]
    assert extract_boxes({}, background=~NO_BACKGROUND, objectness=np.ones((40, 40))) == []


@pytest.mark.parametrize("seed", range(20))
def test_regions_are_disjoint_bounded_and_grouped_by_concept(seed):
    rng = np.random.default_rng(seed)
    logits = ndimage.gaussian_filter(rng.normal(size=(5, 40, 40)), (0, 1 + seed % 4, 1 + seed % 4))
    probabilities = np.exp(30 * logits) / np.exp(30 * logits).sum(axis=0)
    concepts = {name: (probabilities[n], rng.uniform(0.3, 1)) for n, name in enumerate(["sky", "dog", "cat"])}
    regions = run_region_extraction(
        concepts, objectness=probabilities[3], embedding=rng.normal(0, 2, (3, 13, 13))
    )
    assert np.max(sum(region.mask.astype(int) for region in regions)) == 1
    runs = [(name, [r.mask.sum() for r in run]) for name, run in groupby(regions, lambda r: r.concept)]
    assert len(runs) == len(dict(runs))
    for name, areas in runs:
        assert len(areas) <= {"sky": 1, OBJECT: 3}.get(name, 4)
        assert areas == sorted(areas, reverse=True)
        assert min(areas) > 0


def test_box_is_not_empty_in_one_pixel_image():
    assert compute_bounding_box(make_probability_map(20, 20, 21, 21) > 0, (1, 1)) == (0, 0, 1, 1)
