from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from segsearch.vision.colour_histograms import compute_colour_histograms
from tests.vision.samples import load_image, to_working_copy


def compute_region_vector(model, image, concept):
    [analysis] = model.analyse_images([to_working_copy(image)])
    return next(region.vector for region in analysis.regions if region.concept == concept)


def test_moved_object_is_nearer_than_recoloured_object(dinov2_model):
    motorcycle = load_image("motorcycle")
    moved = load_image("rocket")
    small = ImageOps.mirror(load_image("motorcycle again")).crop((30, 50, 660, 470)).resize((380, 250))
    moved.paste(ImageEnhance.Brightness(small).enhance(0.8), (20, 150))
    recoloured = Image.merge("RGB", motorcycle.split()[::-1])

    original, moved_vector, recoloured_vector = (
        compute_region_vector(dinov2_model, i, "motorcycle") for i in (motorcycle, moved, recoloured)
    )
    assert (
        original @ moved_vector
        > original @ recoloured_vector
        > original @ compute_region_vector(dinov2_model, load_image("cat"), "cat") + 0.3
    )


def test_region_vector_is_independent_of_other_regions(dinov2_model):
    [analysis] = dinov2_model.analyse_images(
        [replace(to_working_copy(load_image("person")), focus=(200, 300, 201, 301))]
    )
    assert len(analysis.regions) > 1
    assert max(region.vector @ analysis.focus.region.vector for region in analysis.regions) == pytest.approx(
        1
    )


def test_projection_blocks_are_orthogonal_and_balanced(dinov2_model):
    kind, surface = (b.matrix / np.linalg.norm(b.matrix) for b in dinov2_model.embedder.projection.blocks)
    assert np.abs(kind @ surface.T).max() < 1e-5
    energy = np.square(kind).sum(axis=0) + np.square(surface).sum(axis=0)
    assert energy.max() < 2 * energy.min()


def test_colour_histogram_is_masked_and_robust_to_brightness():
    left = np.tile(np.arange(60) < 30, (45, 1))
    image = Image.new("RGB", (400, 300), (40, 60, 200))
    image.paste((200, 50, 40), (0, 0, 200, 300))
    red, blue = compute_colour_histograms(image, [left, ~left], (60, 45))
    [darker] = compute_colour_histograms(ImageEnhance.Brightness(image).enhance(0.8), [left], (60, 45))
    assert np.linalg.norm([red, blue], axis=1) == pytest.approx(1)
    assert red @ darker > 0.9
    assert red @ blue < 0.01
