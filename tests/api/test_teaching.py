"""Creating, correcting and deleting custom concepts."""

from urllib.parse import quote

import pytest

from tests.support.api_client import assert_ok, assert_problem, get_result_ids
from tests.support.sample_images import NAMES, make_jpeg

CONCEPT_NAME = "<b>tabby</b> =1+1/é"
LEFT_BOX, RIGHT_BOX = [0, 0, 400, 400], [400, 0, 800, 400]


def teach_concept(api, name=CONCEPT_NAME, examples=(), counter_examples=()):
    example_lists = [
        [{"image_id": image_id, "box": box} for image_id, box in pairs]
        for pairs in (examples, counter_examples)
    ]
    return api.post(
        "/concepts", json={"name": name, "examples": example_lists[0], "counter_examples": example_lists[1]}
    )


def find_images_with_concept(api):
    return set(get_result_ids(api.search(concepts=CONCEPT_NAME)))


def test_custom_concept_can_be_searched_corrected_and_deleted(deployment, create_collection):
    api = create_collection(deployment, NAMES)

    custom_concept = assert_ok(
        teach_concept(
            api, CONCEPT_NAME.upper(), [("astronaut-and-cat", RIGHT_BOX), ("cat-and-motorcycle", LEFT_BOX)]
        )
    )

    assert custom_concept == {"concept": CONCEPT_NAME, "images": 3, "taught": True}
    assert custom_concept in assert_ok(api.get("/concepts"))["items"]
    assert find_images_with_concept(api) == {"cat", "astronaut-and-cat", "cat-and-motorcycle"}
    assert CONCEPT_NAME in assert_ok(api.add_image("later", make_jpeg("coffee-and-cat")))["concepts"]
    query = api.query(make_jpeg("cat-and-rocket"))
    [custom_candidate] = (
        candidate for candidate in query["candidates"] if candidate["concept"] == CONCEPT_NAME
    )
    assert custom_candidate["box"][2] < 450
    assert get_result_ids(api.confirm(query, concepts=[CONCEPT_NAME, "motorcycle"], strict=True)) == [
        "cat-and-motorcycle"
    ]
    assert [CONCEPT_NAME] in [node["concepts"] for node in assert_ok(api.post("/tree/rebuild"))["nodes"]]

    assert_ok(teach_concept(api, counter_examples=[("cat", None)]))
    assert find_images_with_concept(api) >= {"astronaut-and-cat", "cat-and-motorcycle"}
    assert "cat" not in find_images_with_concept(api)

    assert api.delete(f"/concepts/{quote(CONCEPT_NAME, safe='')}").status_code == 204
    assert_problem(api.confirm(query, concepts=[CONCEPT_NAME]), 422, "unknown_concept")
    assert CONCEPT_NAME not in assert_ok(api.get("/images/later"))["concepts"]
    assert CONCEPT_NAME not in str(assert_ok(api.get("/tree"))["nodes"]) + str(api.query(make_jpeg("cat")))


@pytest.mark.parametrize(
    ("arguments", "status", "code", "expected_detail"),
    [
        ({"name": "Sofa", "examples": [("cat", None)]}, 409, "conflict", "built in"),
        ({"name": "object", "examples": [("cat", None)]}, 409, "conflict", "built in"),
        ({"name": " ", "examples": [("cat", None)]}, 422, "invalid_request", "1 to 64"),
        ({"name": "..", "examples": [("cat", None)]}, 422, "invalid_request", "dots"),
        ({"counter_examples": [("cat", None)]}, 422, "invalid_request", "at least one"),
        ({"examples": [("cat", None), ("nobody", None)]}, 404, "not_found", "nobody"),
        ({"examples": [("cat", [5000, 0, 6000, 10])]}, 422, "invalid_request", "outside"),
    ],
)
def test_invalid_teach_request_creates_no_concept(sample_api, arguments, status, code, expected_detail):
    assert expected_detail in assert_problem(teach_concept(sample_api, **arguments), status, code)
    assert not any(concept["taught"] for concept in assert_ok(sample_api.get("/concepts"))["items"])


def test_delete_rejects_built_in_and_unknown_concepts(sample_api):
    assert_problem(sample_api.delete("/concepts/cat"), 409, "conflict")
    assert_problem(sample_api.delete("/concepts/unicorn"), 404, "not_found")
