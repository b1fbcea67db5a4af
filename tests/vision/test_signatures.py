from io import BytesIO
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from segsearch.core.search_methods import SIGNATURES, Descriptor, Detector, Features
from segsearch.core.vectors import l2_normalise
from segsearch.imaging.working_copy import create_working_copy
from segsearch.vision.opencv_signatures import compute_opencv_signatures
from segsearch.vision.signatures import (
    FRACTION_EXPONENT,
    compute_bosl,
    compute_bosp,
    compute_bosw,
    detect_corners,
)
from tests.support import sample_images

LABELS = np.array([[0, 0, 0, 2], [0, 0, 0, 1]])
PROBABILITIES = np.equal.outer(np.arange(4), LABELS).astype(np.float32)
FEATURE_COMBINATIONS = [Features(detector, "sift") for detector in get_args(Detector)] + [
    Features(detector, descriptor) for detector in ("kaze", "fast") for descriptor in get_args(Descriptor)
]


def to_fractions(signature):
    return signature ** (1 / FRACTION_EXPONENT) / (signature ** (1 / FRACTION_EXPONENT)).sum()


def test_bosp_encodes_pixel_fraction_per_class():
    assert to_fractions(compute_bosp(PROBABILITIES)) == pytest.approx([6 / 8, 1 / 8, 1 / 8, 0], abs=1e-5)


def test_bosl_encodes_keypoint_fraction_per_class():
    points = np.array([[0.9, 0.1], [0.8, 0.4], [1, 1], [0, 0]], np.float32)
    assert to_fractions(compute_bosl(PROBABILITIES, points)) == pytest.approx(
        [1 / 4, 1 / 4, 2 / 4, 0], abs=1e-5
    )
    assert np.array_equal(compute_bosl(PROBABILITIES, points[:0]), compute_bosp(PROBABILITIES))


@given(st.integers(0, 1000))
def test_bosw_similarity_approximates_per_class_matrix_product(seed):
    rng = np.random.default_rng(seed)
    matrices = l2_normalise(rng.random((2, 5, 2048))) * rng.permuted([[1, 1, 1, 0, 0]] * 2, axis=1)[..., None]
    first, second = (compute_bosw({f"{seed} {n}": row for n, row in enumerate(rows)}) for rows in matrices)
    assert first @ second == pytest.approx(np.sum(matrices[0] * matrices[1]) / 3, abs=0.1)


def test_corner_detector_finds_rectangle_corners():
    image = Image.new("RGB", (400, 200))
    ImageDraw.Draw(image).rectangle((100, 50, 300, 100), "white")
    assert {(round(x * 8), round(y * 8)) for x, y in detect_corners(image).tolist()} == {
        (2, 2),
        (6, 2),
        (2, 4),
        (6, 4),
    }


@pytest.fixture(scope="module")
def analysed_images(dinov2_model):
    one_row_png = BytesIO()
    sample_images.load_image("cat").resize((300, 1)).save(one_row_png, "PNG")
    files = [sample_images.make_jpeg(name) for name in ("motorcycle", "motorcycle-again", "cat")]
    working_copies = [
        create_working_copy(data) for data in (*files, sample_images.make_blank_png(), one_row_png.getvalue())
    ]
    return list(zip(working_copies, dinov2_model.analyse_images(working_copies), strict=True))


def assert_valid_signatures(signatures):
    motorcycle, second_view, cat, *_ = signatures
    assert motorcycle @ second_view > motorcycle @ cat + 0.1
    assert np.linalg.norm(signatures, axis=1) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("method", SIGNATURES)
def test_default_signature_is_normalised_and_matches_same_scene(analysed_images, method):
    assert_valid_signatures([analysis.signatures[method] for _, analysis in analysed_images])


@pytest.mark.parametrize("features", dict.fromkeys(FEATURE_COMBINATIONS), ids=str)
def test_opencv_signature_is_normalised_and_matches_same_scene(analysed_images, dinov2_model, features):
    results = [
        compute_opencv_signatures(features, *pair, dinov2_model.info.concepts) for pair in analysed_images
    ]
    assert tuple(results[0]) == features.non_default_methods
    for method in features.non_default_methods:
        assert_valid_signatures([signatures[method] for signatures in results])
