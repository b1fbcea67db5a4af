from dataclasses import replace

import pytest

from segsearch.vision.model import load_model
from segsearch_workers.evaluation.analysis_cache import CachedAnalyser
from tests.evaluation.dataset_fixtures import MODEL, make_scene


@pytest.fixture(scope="module")
def model():
    return load_model(MODEL)


@pytest.fixture
def cat_path(tmp_path):
    make_scene(0)[0].save(tmp_path / "cat.jpg")
    return tmp_path / "cat.jpg"


def test_cache_hits_for_renamed_file(model, cat_path, tmp_path):
    first = CachedAnalyser(model, tmp_path / "cache").analyse_image(cat_path)
    disabled_model = replace(model, segmenter=None, embedder=None)
    cached = CachedAnalyser(disabled_model, tmp_path / "cache").analyse_image(
        cat_path.rename(tmp_path / "moved.jpg")
    )
    assert (cached.regions[0].vector == first.regions[0].vector).all()


def test_cache_misses_for_modified_file(model, cat_path, tmp_path):
    analysis_cache = CachedAnalyser(model, tmp_path / "cache")
    assert analysis_cache.analyse_image(cat_path).regions[0].concept == "cat"
    make_scene(1)[0].save(cat_path)
    assert analysis_cache.analyse_image(cat_path).regions[0].concept == "person"


def test_cache_is_keyed_by_model_id(model, cat_path, tmp_path):
    CachedAnalyser(model, tmp_path / "cache").analyse_image(cat_path)
    other_model = replace(model, info=replace(model.info, id="other"))
    assert CachedAnalyser(other_model, tmp_path / "cache").analyse_image(cat_path).model == "other"


def test_truncated_cache_file_is_rewritten(model, cat_path, tmp_path):
    analysis_cache = CachedAnalyser(model, tmp_path / "cache")
    analysis_cache.analyse_image(cat_path)
    [file] = (tmp_path / "cache").glob("*/*")
    original_bytes = file.read_bytes()
    file.write_bytes(original_bytes[:100])
    analysis_cache.analyse_image(cat_path)
    assert file.read_bytes() == original_bytes


def test_crop_box_uses_original_image_coordinates(model, cat_path, tmp_path):
    make_scene(2)[0].resize((2000, 1000)).save(tmp_path / "both.jpg")
    analysis_cache = CachedAnalyser(model)
    left, right = (
        analysis_cache.embed_crop(tmp_path / "both.jpg", (x, 0, x + 1000, 1000)) for x in (0, 1000)
    )
    cat_vector = analysis_cache.analyse_image(cat_path).vector
    assert left @ cat_vector > 0.8 > right @ cat_vector
