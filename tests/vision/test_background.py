from io import BytesIO

import pytest
from PIL import Image, ImageOps

from segsearch.core.types import OBJECT
from segsearch.imaging.working_copy import create_working_copy
from tests.support.sample_images import load_image


def detect_concepts(model, image):
    image.save(buffer := BytesIO(), "PNG")
    return [
        region.concept for region in model.analyse_images([create_working_copy(buffer.getvalue())])[0].regions
    ]


@pytest.mark.parametrize("colour", ["white", "gray", "lightblue"])
def test_uniform_background_is_not_scenery(dinov2_model, colour):
    background = Image.new("RGB", (500, 500), colour)
    assert detect_concepts(dinov2_model, background) == []
    background.paste(load_image("cat").resize((240, 180)), (130, 160))
    assert detect_concepts(dinov2_model, background) in (["cat"], ["cat", OBJECT])


def test_image_with_border_keeps_sky_region(dinov2_model):
    assert "sky" in detect_concepts(dinov2_model, ImageOps.expand(load_image("rocket"), 20, "white"))
