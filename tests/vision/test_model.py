import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from skimage.data import data_dir

from segsearch.core.types import OBJECT
from segsearch.vision.model import load_model
from tests.vision.samples import load_image, load_working_copy, to_working_copy


def index_regions_by_concept(analysis):
    return {region.concept: region for region in reversed(analysis.regions)}


def assert_analyses_equal(first, second):
    assert [(r.concept, r.box) for r in first.regions] == [(r.concept, r.box) for r in second.regions]
    np.testing.assert_array_equal(first.labels, second.labels)
    np.testing.assert_allclose(
        [first.vector, *(r.vector for r in first.regions)],
        [second.vector, *(r.vector for r in second.regions)],
        atol=1e-5,
    )


@pytest.mark.parametrize("concept", ["person", "cat", "motorcycle"])
def test_main_object_is_detected_with_high_confidence(dinov2_model, concept):
    [analysis] = dinov2_model.analyse_images([load_working_copy(concept)])
    assert index_regions_by_concept(analysis)[concept].confidence > 0.9
    assert index_regions_by_concept(analysis)[concept].area > 0.15


def test_dinov2_model_has_100_concepts_for_indoor_and_outdoor(dinov2_model):
    assert len(dinov2_model.info.concepts) >= 100
    outdoors, indoors = dinov2_model.analyse_images(
        [load_working_copy("rocket"), load_working_copy("coffee")]
    )
    assert "sky" in index_regions_by_concept(outdoors).keys() - index_regions_by_concept(indoors).keys()
    assert "cup" in index_regions_by_concept(indoors)


def test_adjacent_people_are_separate_regions(dinov2_model):
    composite = Image.new("RGB", (680, 512))
    composite.paste(load_image("person").crop((20, 0, 360, 512)), (0, 0))
    composite.paste(ImageOps.mirror(load_image("person").crop((20, 0, 360, 512))), (340, 0))
    [analysis] = dinov2_model.analyse_images([to_working_copy(composite)])
    left, right = sorted(region.box for region in analysis.regions if region.concept == "person")
    assert (left[2], right[0]) == pytest.approx((340, 340), abs=90)


def test_unknown_object_is_detected_on_white_and_in_scene(dinov2_model):
    with Image.open(Path(data_dir) / "coins.png") as coins:
        coin = coins.crop((314, 155, 380, 218)).resize((160, 160))
    ellipse_mask = Image.new("1", coin.size)
    ImageDraw.Draw(ellipse_mask).ellipse((4, 4, 156, 156), fill=1)
    for background in Image.new("RGB", (640, 427), "white"), load_image("rocket"):
        background.paste(coin, (100, 100), ellipse_mask)
        [analysis] = dinov2_model.analyse_images([to_working_copy(background)])
        assert index_regions_by_concept(analysis)[OBJECT].box == pytest.approx((100, 100, 260, 260), abs=30)


def test_boxes_use_original_image_coordinates(dinov2_model):
    composite = Image.new("RGB", (3000, 1500))
    composite.paste(load_image("cat").resize((1500, 1500)), (0, 0))
    composite.paste(load_image("motorcycle").resize((1500, 1500)), (1500, 0))
    [analysis] = dinov2_model.analyse_images([to_working_copy(composite)])
    cat, motorcycle = (
        index_regions_by_concept(analysis)["cat"].box,
        index_regions_by_concept(analysis)["motorcycle"].box,
    )
    assert cat[0] < 300
    assert 1200 < cat[2] < 1700
    assert motorcycle[0] > 1400
    assert 2600 < motorcycle[2] <= 3000


def test_analysis_satisfies_invariants(dinov2_model):
    [analysis] = dinov2_model.analyse_images([load_working_copy("motorcycle")])
    assert analysis.model == dinov2_model.info.id
    confidences = [region.confidence for region in analysis.regions if region.concept != OBJECT]
    assert confidences == sorted(confidences, reverse=True)
    for label, region in enumerate(analysis.regions, start=1):
        assert region.area == pytest.approx((analysis.labels == label).mean())
    for vector in (analysis.vector, *(region.vector for region in analysis.regions)):
        assert (vector.shape, vector.dtype) == ((dinov2_model.info.dimensions,), np.float32)
        assert np.linalg.norm(vector) == pytest.approx(1)


def test_region_and_image_vectors_share_embedding_space(dinov2_model):
    left, right, cat = dinov2_model.analyse_images(
        [load_working_copy("motorcycle"), load_working_copy("motorcycle again"), load_working_copy("cat")]
    )
    region_vector = index_regions_by_concept(left)["motorcycle"].vector
    assert region_vector @ index_regions_by_concept(right)["motorcycle"].vector > 0.9
    assert region_vector @ right.vector > 0.5 > region_vector @ cat.vector


def test_embed_matches_whole_image_vector(dinov2_model):
    cat = load_working_copy("cat")
    [analysis] = dinov2_model.analyse_images([cat])
    np.testing.assert_allclose(
        dinov2_model.embed_images([Image.open(BytesIO(cat.jpeg))]), [analysis.vector], atol=1e-5
    )


def test_empty_batch_returns_empty_results(dinov2_model):
    assert dinov2_model.analyse_images([]) == []
    assert dinov2_model.embed_images([]).shape == (0, dinov2_model.info.dimensions)


def test_analysis_is_independent_of_batch_and_thread_count(dinov2_model):
    working_copies = [load_working_copy("cat"), load_working_copy("coffee"), load_working_copy("person")]
    batched = dinov2_model.analyse_images(working_copies)
    with ThreadPoolExecutor(3) as pool:
        individual = [
            analysis
            for [analysis] in pool.map(
                dinov2_model.analyse_images, [[working_copy] for working_copy in working_copies]
            )
        ]
    threaded = load_model("dinov2-small", threads=3).analyse_images(working_copies)
    for first, *others in zip(batched, individual, threaded, strict=True):
        for other in others:
            assert_analyses_equal(first, other)


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGB", (400, 300), "white"),
        Image.new("RGB", (400, 300), "black"),
        Image.new("RGB", (1, 1), "red"),
        Image.new("RGB", (512, 14), "grey"),
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)),
    ],
    ids=["white", "black", "one pixel", "strip", "noise"],
)
def test_blank_or_noise_image_has_only_scenery_regions(dinov2_model, image):
    [analysis] = dinov2_model.analyse_images([to_working_copy(image)])
    assert set(index_regions_by_concept(analysis)) <= set(dinov2_model.info.scenery)
    assert np.linalg.norm(analysis.vector) == pytest.approx(1)


def test_pretrained_resnet50_embeds_same_regions(dinov2_model):
    model = load_model("resnet50")
    left, right, cat = model.analyse_images(
        [load_working_copy("motorcycle"), load_working_copy("motorcycle again"), load_working_copy("cat")]
    )
    np.testing.assert_array_equal(
        cat.labels, dinov2_model.analyse_images([load_working_copy("cat")])[0].labels
    )
    region_vector = index_regions_by_concept(left)["motorcycle"].vector
    assert region_vector.shape == (model.info.dimensions,) == (2048,)
    assert region_vector @ index_regions_by_concept(right)["motorcycle"].vector > 0.8
    assert region_vector @ index_regions_by_concept(cat)["cat"].vector < 0.5


@pytest.mark.usefixtures("dinov2_model")
def test_warm_start_avoids_unneeded_imports():
    script = """
import sys
from segsearch.core.types import OBJECT
from segsearch.vision.registry import get_model_info
get_model_info("dinov2-small")
print(sorted({"onnxruntime", "scipy"} & set(sys.modules)))
from segsearch.vision.model import load_model
load_model("dinov2-small")
print(sorted({"torch", "onnx", "huggingface_hub"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]", "[]"]
