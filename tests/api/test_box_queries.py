"""Queries by box and by point, and images with two instances of one concept."""

import pytest

from tests.support.api_client import assert_ok, assert_problem, get_result_ids
from tests.support.sample_images import make_jpeg


def post_query(api, image_name, **fields):
    return api.post("/query", files={"file": make_jpeg(image_name)}, data=fields)


@pytest.mark.parametrize(
    "location", [{"box": "400,0,800,400"}, {"box": "[399.5, -3, 900, 400]"}, {"point": "600,200"}]
)
def test_box_or_point_proposes_and_searches_object_at_location(sample_api, location):
    query = assert_ok(post_query(sample_api, "astronaut-and-cat", **location))

    page = assert_ok(sample_api.confirm(query, limit=3))

    proposed_concepts = [candidate["concept"] for candidate in query["candidates"]]
    assert proposed_concepts[:2] == ["object", "cat"]
    assert "person" not in proposed_concepts
    assert page["concepts"] == ["object"]
    boxes = {result["image_id"]: result["matches"][0]["box"] for result in page["results"]}
    assert boxes.keys() == {"astronaut-and-cat", "cat", "cat-and-motorcycle"}
    assert boxes["astronaut-and-cat"][0] > 350 < 450 > boxes["cat-and-motorcycle"][2]


def test_search_accepts_box_in_stored_image(sample_api):
    assert get_result_ids(sample_api.search(image_id="astronaut-and-cat", box="0,0,400,400", limit=1)) == [
        "astronaut"
    ]


@pytest.mark.parametrize(
    ("location", "expected_detail"),
    [
        ({"box": "1,2,3"}, "x0,y0,x1,y1"),
        ({"box": "0,0,nan,5"}, "x0,y0,x1,y1"),
        ({"box": "50,50,20,80"}, "x0 < x1"),
        ({"box": "0.1,0.1,0.8,0.9"}, "pixels"),
        ({"box": "900,0,1e30,50"}, "800 x 400"),
        ({"point": "-1,5"}, "outside"),
        ({"point": "left"}, "x,y"),
        ({"point": "5,5", "box": "0,0,9,9"}, "mutually exclusive"),
    ],
)
def test_invalid_box_or_point_returns_422_with_cause(sample_api, location, expected_detail):
    assert expected_detail in assert_problem(
        post_query(sample_api, "astronaut-and-cat", **location), 422, "invalid_request"
    )


def test_confirm_selects_either_region_of_one_concept(sample_api):
    query = assert_ok(post_query(sample_api, "astronaut-and-cameraman"))
    people = sorted((c for c in query["candidates"] if c["concept"] == "person"), key=lambda c: c["box"][0])
    left_region, right_region = people[0]["region"], people[-1]["region"]

    assert get_result_ids(sample_api.confirm(query, regions=[left_region]))[0].startswith("astronaut")
    assert get_result_ids(sample_api.confirm(query, regions=[right_region]))[0] == "cameraman"
    assert "one per concept" in assert_problem(
        sample_api.confirm(query, regions=[left_region, right_region]), 422, "invalid_request"
    )
    assert "contains 99" in assert_problem(sample_api.confirm(query, regions=[99]), 422, "invalid_request")


def test_excluding_object_concept_returns_422(sample_api):
    assert "every region" in assert_problem(
        sample_api.search(image_id="cat", exclude="object"), 422, "invalid_request"
    )
