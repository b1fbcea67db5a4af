"""The `siglip2-base` model: parity with `transformers`, and text search over images and regions."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from segsearch.core.types import REGION_TEXT_SCALE
from segsearch.core.vectors import l2_normalise, quantise_vector
from segsearch.errors import InvalidRequest, ModelMismatch, ModelUnavailable
from segsearch.vision.backbones import DINOV2_SMALL, SIGLIP_TOKENIZER, SIGLIP_WEIGHTS
from segsearch.vision.image_batch import ImageBatch
from segsearch.vision.model import load_model
from segsearch.vision.onnx_session import Runtime
from segsearch.vision.siglip import ReferenceEncoder
from segsearch.vision.weights import find_weights
from tests.vision.samples import load_image, load_working_copy, to_working_copy
from tests.vision.siglip_reference import REFERENCE_PATH, TEXTS, load_reference_images

MATCH_COSINE = 0.072
"""Text-to-image cosine at which a match is as likely as not."""
IMAGE_NAMES = ["person", "cat", "coffee", "motorcycle"]


@pytest.fixture(scope="module")
def model():
    return load_model("siglip2-base")


@pytest.fixture(scope="module")
def analyses(model):
    return model.analyse_images([load_working_copy(name) for name in IMAGE_NAMES])


def test_text_vectors_match_transformers(model):
    vectors = model.embedder.text_encoder.encode_texts(TEXTS)
    assert np.vecdot(vectors, np.load(REFERENCE_PATH)["texts"]).min() > 0.998


def test_merged_int8_image_vectors_match_transformers(model):
    rows, _ = model.embedder.compute_inputs(ImageBatch(load_reference_images()), [()] * 3)
    assert np.vecdot(np.vstack(rows), np.load(REFERENCE_PATH)["images"]).min() > 0.98


def test_reference_image_vectors_match_transformers():
    vectors = ReferenceEncoder(Runtime()).embed_images(load_reference_images())
    assert np.vecdot(vectors, np.load(REFERENCE_PATH)["images"]).min() > 0.999


def test_texts_in_four_languages_match_only_their_quantised_image(model, analyses):
    texts = model.encode_texts(["an astronaut", "eine Katze", "une tasse de café", "オートバイ"])
    text_rows, image_rows = (
        l2_normalise(np.array([quantise_vector(vector) for vector in vectors]))
        for vectors in (texts, [analysis.vector for analysis in analyses])
    )
    np.testing.assert_array_equal(text_rows @ image_rows.T > MATCH_COSINE, np.eye(4))


def test_unrelated_text_matches_no_image_or_region(model, analyses):
    vectors = [analysis.vector for analysis in analyses]
    vectors += [region.vector / REGION_TEXT_SCALE for analysis in analyses for region in analysis.regions]
    assert (np.array(vectors) @ model.encode_texts(["violin"])[0]).max() < MATCH_COSINE


def test_phrase_is_nearest_to_its_own_region(model):
    composite = Image.new("RGB", (800, 400))
    composite.paste(load_image("cat").resize((400, 400)), (0, 0))
    composite.paste(load_image("motorcycle").resize((400, 400)), (400, 0))
    [analysis] = model.analyse_images([to_working_copy(composite)])
    cosines = (
        np.array(model.encode_texts(["kitten", "moto"])) @ np.array([r.vector for r in analysis.regions]).T
    )
    assert [analysis.regions[index].concept for index in cosines.argmax(axis=1)] == ["cat", "motorcycle"]


def test_vectors_have_unit_length_and_declared_dimensions(model, analyses):
    vectors = [*model.encode_texts(["", "<eos>", "\ud800"]), *(r.vector for r in analyses[2].regions)]
    assert model.info.has_text_encoder
    assert {(vector.shape, vector.dtype.name) for vector in vectors} == {
        ((model.info.dimensions,), "float32")
    }
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert model.encode_texts([]) == []


def test_regions_and_signatures_equal_those_of_dinov2(dinov2_model, analyses):
    [expected], actual = dinov2_model.analyse_images([load_working_copy("coffee")]), analyses[2]
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_equal(actual.signatures, expected.signatures)


def test_region_vector_is_independent_of_other_masks(model, analyses):
    region = analyses[3].regions[0]
    [analysis] = model.analyse_images([replace(load_working_copy("motorcycle"), focus=region.box)])
    np.testing.assert_allclose(analysis.focus.region.vector, region.vector, atol=1e-5)


def test_text_over_64_tokens_raises_invalid_request(model):
    assert len(model.encode_texts([" cat" * 63])) == 1
    with pytest.raises(InvalidRequest, match=r"has 65 tokens; the model's limit is 64"):
        model.encode_texts(["cat", " cat" * 64])


def test_model_without_text_encoder_raises_model_mismatch(dinov2_model):
    assert not dinov2_model.info.has_text_encoder
    with pytest.raises(ModelMismatch, match="reindex --model siglip2-base"):
        dinov2_model.encode_texts(["cat"])


def test_weights_directory_needs_both_networks_and_tokenizer(model, tmp_path):
    for file in DINOV2_SMALL.weights, SIGLIP_WEIGHTS, SIGLIP_TOKENIZER:
        with pytest.raises(ModelUnavailable, match=f"Save {file.url} as"):
            load_model("siglip2-base", weights_directory=tmp_path)
        (tmp_path / file.relative_path).parent.mkdir(exist_ok=True)
        (tmp_path / file.relative_path).symlink_to(find_weights(file, None).path)
    offline_model = load_model("siglip2-base", weights_directory=tmp_path)
    np.testing.assert_array_equal(offline_model.encode_texts(["cat"]), model.encode_texts(["cat"]))
