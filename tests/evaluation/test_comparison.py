import json

import pytest

from segsearch.cli.evaluate import evaluate
from segsearch.errors import InvalidRequest
from segsearch_workers.datasets.categories import read_catalogue
from segsearch_workers.datasets.coco import read_coco_dataset
from segsearch_workers.evaluation import comparison
from segsearch_workers.evaluation.comparison import BASELINE
from tests.evaluation.dataset_fixtures import MODEL, TILE_SIZE, make_scene
from tests.support import sample_images

TEXT_MODEL = "siglip2-base"
CAPTIONS = ["a tabby cat", "an astronaut", "an astronaut and a cat"]


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def small_depths(monkeypatch):
    """Lower the depths of precision, so that three images are enough."""
    monkeypatch.setattr(comparison, "PHRASE_DEPTH", 2)
    monkeypatch.setattr(comparison, "PAIR_DEPTH", 1)


def write_coco_dataset(directory, **overrides):
    """Write a cat, a person and both, annotated at twice the files' size. Every image also has a `frame`."""
    (directory / "images").mkdir()
    images, annotations, class_names = [], [], ["cat", "person", "frame"]
    for image_id in range(3):
        image, concepts = make_scene(image_id)
        image.save(directory / "images" / f"{image_id}.jpg")
        images.append(
            {
                "id": image_id,
                "file_name": f"{image_id}.jpg",
                "width": 2 * image.width,
                "height": 2 * image.height,
            }
        )
        for tile_index, name in enumerate([*concepts, "frame"]):
            bbox = [2 * TILE_SIZE * tile_index, 0, 2 * TILE_SIZE, 2 * TILE_SIZE]
            annotations.append({"image_id": image_id, "category_id": class_names.index(name), "bbox": bbox})
    categories = [{"id": index, "name": name} for index, name in enumerate(class_names)]
    instances = {"images": images, "annotations": annotations, "categories": categories} | overrides
    captions = [{"image_id": index, "caption": caption} for index, caption in enumerate(CAPTIONS)]
    (directory / "instances.json").write_text(json.dumps(instances))
    (directory / "captions.json").write_text(json.dumps({"images": images, "annotations": captions}))
    return directory


def test_coco_reader_joins_captions_and_relative_boxes(tmp_path):
    *_, image = read_coco_dataset(write_coco_dataset(tmp_path), None)
    assert (image.path.name, image.captions) == ("2.jpg", CAPTIONS[2:])
    assert (image.boxes["cat"], image.boxes["person"]) == ([(0, 0, 0.5, 1)], [(0.5, 0, 1, 1)])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"categories": []}, "unknown image or category id"),
        ({"annotations": [{"image_id": 0, "bbox": [1]}]}, r"annotations\[0\]\.bbox"),
        ({"images": [{"id": 0, "file_name": "0.jpg"}]}, "no positive width"),
        (
            {"images": [{"id": 0, "file_name": "other.jpg"}], "annotations": []},
            r"other\.jpg .* does not exist",
        ),
    ],
)
def test_invalid_coco_annotations_raise_with_cause(tmp_path, overrides, message):
    with pytest.raises(InvalidRequest, match=message):
        read_coco_dataset(write_coco_dataset(tmp_path, **overrides), None)


def test_eval_scores_captions_phrases_and_pairs_beside_baseline(tmp_path, cache_directory, capsys):
    # The second set swaps the classes, which must lower the scores.
    phrase_sets = {"German": {"cat": "Katze"}, "swapped": {"person": "cat"}}
    (phrase_file := tmp_path / "phrases.json").write_text(json.dumps(phrase_sets))
    evaluate(
        write_coco_dataset(tmp_path),
        phrase_file=phrase_file,
        model=TEXT_MODEL,
        cache=cache_directory,
        json=True,
    )
    tasks = json.loads(capsys.readouterr().out)["tasks"]

    assert {title: task["query_count"] for title, task in tasks.items()} == {
        "captions": 3,
        "one phrase: class names": 2,
        "one phrase: German": 1,
        "one phrase: swapped": 1,
        "two phrases": 1,
    }
    assert tasks["captions"]["scores"] == {
        name: {"R@1": 1, "R@5": 1, "R@10": 1} for name in ("text", BASELINE)
    }
    for title, expected_precision, expected_box_rate in ("German", 1, 1), ("swapped", 0.5, 0):
        assert tasks[f"one phrase: {title}"]["scores"] == {
            "phrases": {"P@2": expected_precision, "box IoU >= 0.3": expected_box_rate},
            "text": {"P@2": expected_precision},
            BASELINE: {"P@2": expected_precision},
        }
    assert tasks["two phrases"]["scores"]["phrases"] == {"P@1": 1, "box IoU >= 0.3": 1}


def test_eval_scores_catalogue_beside_baseline(tmp_path, cache_directory, capsys):
    sample_images.write_images(tmp_path / "catalogue", ["cat"])
    sample_images.write_images(tmp_path / "catalogue" / "drink", ["coffee"])
    sample_images.write_images(tmp_path / "photos" / "cat", ["cat"])
    sample_images.write_images(tmp_path / "photos" / "drink", ["cat", "coffee"])  # The cat is mislabelled.
    evaluate(tmp_path, model=MODEL, cache=cache_directory)
    output = " ".join(capsys.readouterr().out.split())
    for method in "query and confirm", "method=whole", BASELINE:
        assert f"{method} 0.667 1.000 1.000" in output


def test_catalogue_without_queried_product_raises_invalid_request(tmp_path):
    sample_images.write_images(tmp_path / "catalogue", ["cat"])
    sample_images.write_images(tmp_path / "photos" / "dog", ["cat"])
    with pytest.raises(InvalidRequest, match="no image of product 'dog'"):
        read_catalogue(tmp_path, None)


@pytest.mark.parametrize(
    ("model", "message"), [(MODEL, "no text encoder"), (TEXT_MODEL, "no class with 2 images")]
)
def test_unusable_phrase_evaluation_raises_before_analysis(tmp_path, model, message):
    for name in "cat", "coffee":
        sample_images.write_images(tmp_path / name, [name])
    with pytest.raises(InvalidRequest, match=message):
        evaluate(tmp_path, phrases=True, model=model)
