from base64 import b64decode
from datetime import UTC, datetime
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from tests.imaging.variants import VARIANTS
from tests.support.api_client import assert_ok, assert_problem, get_result_ids
from tests.support.sample_images import NAMES, load_image, make_blank_png, make_jpeg


@pytest.fixture(scope="session")
def create_person_cat_query(sample_api):
    """A function that starts a session for an image with a person on the left and a cat on the right."""
    return lambda: sample_api.query(make_jpeg("astronaut-and-cat"))


def test_query_returns_box_and_mask_for_each_candidate(create_person_cat_query):
    query = create_person_cat_query()

    candidates = {candidate["concept"]: candidate for candidate in query["candidates"]}
    assert (query["width"], query["height"]) == (800, 400)
    assert datetime.fromisoformat(query["expires_at"]) > datetime.now(UTC)
    assert candidates["person"]["box"][2] < 450 < 700 < candidates["cat"]["box"][2] <= 800
    mask = np.asarray(
        Image.open(BytesIO(b64decode(candidates["cat"]["mask"].partition(",")[2]))).convert("RGBA")
    )
    assert mask[..., 3].mean() / 255 == pytest.approx(candidates["cat"]["area"], abs=0.01)
    assert not mask[:, : mask.shape[1] // 3, 3].any()


def test_suggestions_are_concepts_that_co_occur_with_candidates(sample_api):
    suggested_concepts = {
        suggestion["concept"] for suggestion in sample_api.query(make_jpeg("cat"))["suggestions"]
    }
    assert {"person", "motorcycle"} <= suggested_concepts
    assert "cat" not in suggested_concepts


def test_full_matches_rank_first_and_others_list_missing_concepts(sample_api, create_person_cat_query):
    page = assert_ok(sample_api.confirm(create_person_cat_query(), concepts=["person", "cat"]))

    first_result, *other_results = page["results"]
    assert page["concepts"] == ["person", "cat"]
    assert (first_result["image_id"], first_result["missing"], first_result["score"]) == (
        "astronaut-and-cat",
        [],
        pytest.approx(1, abs=0.01),
    )
    assert [match["concept"] for match in first_result["matches"]] == ["person", "cat"]
    assert {r["image_id"]: r["missing"] for r in other_results}["cat"] == ["person"]
    sort_keys = [(len(r["missing"]), -r["score"]) for r in page["results"]]
    assert sort_keys == sorted(sort_keys)
    assert page["path"][0]["node"] == ["cat", "person"]


def test_session_can_be_confirmed_again_with_other_options(sample_api, create_person_cat_query):
    query = create_person_cat_query()

    assert get_result_ids(sample_api.confirm(query, concepts=["cat", "person"], strict=True)) == [
        "astronaut-and-cat"
    ]
    assert set(
        get_result_ids(sample_api.confirm(query, concepts=["cat"], exclude=["person"], strict=True))
    ) == {
        "cat",
        "cat-and-motorcycle",
    }
    assert get_result_ids(sample_api.confirm(query, concepts=["cat"], min_score=0.98)) == [
        "astronaut-and-cat"
    ]
    assert set(assert_ok(sample_api.confirm(query))["concepts"]) == {"cat", "person"}
    assert assert_ok(sample_api.post(f"/query/{query['session_id']}/confirm"))["results"]


def test_strict_search_requires_concept_absent_from_query_image(sample_api):
    assert get_result_ids(
        sample_api.search(make_jpeg("cat"), concepts=["cat", "motorcycle"], strict=True)
    ) == ["cat-and-motorcycle"]


def test_search_omits_images_with_no_requested_concept(sample_api):
    cat_image_ids = {"cat", "astronaut-and-cat", "cat-and-motorcycle"}
    assert set(get_result_ids(sample_api.search(make_jpeg("cat"), concepts="cat"))) == cat_image_ids
    assert set(get_result_ids(sample_api.search(concepts="cat", min_score=0.8))) == cat_image_ids
    assert get_result_ids(sample_api.search(make_jpeg("cat"), concepts="sheep")) == []
    assert len(get_result_ids(sample_api.search(make_jpeg("cat")))) == len(NAMES)


def test_concepts_filter_whole_image_search_without_changing_scores(sample_api):
    def get_scores(**options):
        return {
            r["image_id"]: r["score"]
            for r in assert_ok(sample_api.search(make_jpeg("rocket"), method="whole", **options))["results"]
        }

    filtered_scores = get_scores(concepts="cat")
    assert len(filtered_scores) == 3
    assert filtered_scores.items() <= get_scores().items()


def test_unknown_form_field_returns_422_and_blank_field_is_ignored(sample_api):
    assert "concept" in assert_problem(
        sample_api.search(make_jpeg("cat"), concept="dog"), 422, "invalid_request"
    )
    assert_problem(sample_api.add_image("cat", meta="{}"), 422, "invalid_request")
    assert (
        get_result_ids(sample_api.search(make_jpeg("cat"), concepts="", cursor="", limit="", image_id=""))[0]
        == "cat"
    )


def test_query_by_id_finds_other_view_and_omits_query_image(sample_api):
    query = assert_ok(sample_api.post("/query", data={"image_id": "motorcycle"}))
    result_ids = get_result_ids(sample_api.confirm(query, concepts=["motorcycle"], strict=True))
    assert result_ids == ["motorcycle-again", "cat-and-motorcycle"]


@pytest.mark.parametrize("method", ["regions", "whole"])
def test_copy_of_stored_image_ranks_first(sample_api, method):
    assert [
        get_result_ids(sample_api.search(make_jpeg(name), method=method, limit=1))[0] for name in NAMES
    ] == NAMES


def test_concept_names_are_normalised_and_typos_get_suggestion(sample_api, create_person_cat_query):
    assert assert_ok(sample_api.confirm(create_person_cat_query(), concepts=[" Motor Bike", "CAT"]))[
        "concepts"
    ] == [
        "motorcycle",
        "cat",
    ]
    assert "horse" in assert_problem(
        sample_api.confirm(create_person_cat_query(), concepts=["hors"]), 422, "unknown_concept"
    )


@pytest.mark.parametrize(
    ("metadata_filter", "expected_prices"),
    [
        ({"shop": "north"}, {0, 2, 4, 6, 8}),
        ({"shop": ["south", "west"], "price": {"gte": 3, "lt": 7}}, {3, 5}),
        ({"price": 4.0}, {4}),
        ({"price": "4"}, set()),
        ({"colour": "red"}, set()),
        ({"colour": {"lt": 5}}, set()),
        ({"price": {"gt": 100}}, set()),
        ({"shop": {"gt": "z"}}, set()),
    ],
)
def test_filter_matches_metadata(sample_api, create_person_cat_query, metadata_filter, expected_prices):
    assert {
        r["metadata"]["price"]
        for r in assert_ok(sample_api.confirm(create_person_cat_query(), filter=metadata_filter))["results"]
    } == expected_prices


@pytest.mark.parametrize(
    "options",
    [
        {"limit": 0},
        {"limit": 251},
        {"concept": ["cat"]},
        {"concepts": "cat"},
        {"concepts": ["person", "person"]},
        {"concepts": ["cat", " CAT"]},
        {"regions": ["0"]},
        {"concepts": ["cat"], "exclude": ["cat"]},
        {"filter": {"price": {"near": 3}}},
        {"cursor": "nonsense"},
        {"min_score": 2},
    ],
    ids=str,
)
def test_invalid_search_options_return_422(sample_api, create_person_cat_query, options):
    assert_problem(sample_api.confirm(create_person_cat_query(), **options), 422, "invalid_request")


@pytest.mark.parametrize(
    ("metadata_filter", "stored_type"),
    [({"price": {"lt": "5"}}, "numbers"), ({"shop": {"gte": 0}}, "strings")],
)
def test_range_on_field_of_other_type_returns_422(
    sample_api, create_person_cat_query, metadata_filter, stored_type
):
    response = sample_api.confirm(create_person_cat_query(), filter=metadata_filter)
    assert f"holds only {stored_type}" in assert_problem(response, 422, "invalid_request")


@pytest.mark.parametrize(
    "options",
    [{"regions": [1]}, {"method": "whole", "rerank": False}, {"method": "bosw", "semantic_filter": True}],
    ids=str,
)
def test_search_and_confirm_accept_same_options(sample_api, options):
    query = assert_ok(sample_api.post("/query", data={"image_id": "astronaut-and-cat"}))
    result_ids = get_result_ids(sample_api.confirm(query, **options))
    assert result_ids == get_result_ids(sample_api.search(image_id="astronaut-and-cat", **options)) != []


def test_query_requires_one_image_and_confirm_requires_session(sample_api):
    assert_problem(sample_api.post("/query"), 422, "invalid_request")
    assert_problem(
        sample_api.post("/query", files={"file": make_jpeg("cat")}, data={"image_id": "cat"}),
        422,
        "invalid_request",
    )
    assert_problem(sample_api.post("/query", data={"image_id": "nobody"}), 404, "not_found")
    assert_problem(sample_api.search(), 422, "invalid_request")
    assert_problem(sample_api.confirm({"session_id": "unknown"}), 404, "not_found")


def test_pagination_of_tied_scores_is_stable_across_adds_and_deletes(api):
    for index in range(7):
        api.add_image(f"copy {index}", make_jpeg("cat"))
    query = api.query(make_jpeg("cat", 9))

    first_page = api.confirm(query, limit=3)
    api.delete(f"/images/{get_result_ids(first_page)[0]}")
    api.delete("/images/copy 6")
    api.add_image("better", make_jpeg("cat", 9))
    assert_ok(api.post("/tree/rebuild"))
    second_page = api.confirm(query, limit=3, cursor=first_page.json()["next_cursor"])

    assert get_result_ids(first_page) + get_result_ids(second_page) == [f"copy {index}" for index in range(6)]
    assert second_page.json()["next_cursor"] is None
    assert_problem(
        api.confirm(query, concepts=["dog"], cursor=first_page.json()["next_cursor"]), 422, "invalid_request"
    )


def test_search_handles_empty_collection_and_blank_image(api):
    assert get_result_ids(api.confirm(api.query(make_jpeg("cat")))) == []
    assert assert_ok(api.post("/tree/rebuild")) == {"sets": [], "nodes": []}

    assert assert_ok(api.add_image("blank", make_blank_png()))["concepts"] == []
    query = api.query(make_blank_png())
    assert query["candidates"] == []
    assert get_result_ids(api.confirm(query)) == ["blank"]
    assert assert_ok(api.post("/tree/rebuild"))["nodes"] == []
    assert get_result_ids(api.search(make_blank_png(), strict=True)) == ["blank"]


def test_concepts_endpoint_lists_full_vocabulary_with_counts(sample_api):
    counts = {item["concept"]: item["images"] for item in assert_ok(sample_api.get("/concepts"))["items"]}
    assert (counts["cat"], counts["sheep"]) == (3, 0)
    assert {"airplane", "couch", "dining table", "sky"} <= counts.keys()


def test_search_uses_tree_after_rebuild_and_returns_same_results(sample_api, create_person_cat_query):
    results_before = assert_ok(sample_api.confirm(create_person_cat_query(), concepts=["cat"]))["results"]

    tree = assert_ok(sample_api.post("/tree/rebuild"))

    assert tree == assert_ok(sample_api.get("/tree"))
    assert any("cat" in subset for concept_set in tree["sets"] for subset in concept_set["subsets"])
    assert {tuple(node["concepts"]): node["images"] for node in tree["nodes"]}["cat",] == 3
    # Eq. 15 can eliminate a node for its farthest image, but never for its nearest.
    assert any(["cat"] in sample_api.query(make_jpeg(name))["nodes"] for name in NAMES if "cat" in name)
    page_after = assert_ok(sample_api.confirm(create_person_cat_query(), concepts=["cat"]))
    assert page_after["results"] == results_before
    assert page_after["path"][0] == {"node": ["cat"], "images": 3, "sub_nodes": [0]}


@pytest.mark.parametrize(
    "variant",
    [
        "avif-orientation-6",
        "webp",
        "gif",
        "tiff-16-bit",
        "jpeg-cmyk-profile",
        "png-display-p3",
        "png-translucent",
    ],
)
def test_image_format_does_not_change_concepts_or_results(sample_api, variant):
    jpeg_query, variant_query = (
        sample_api.query(make_jpeg("cat")),
        sample_api.query(VARIANTS[variant](load_image("cat"))),
    )

    # The blurred wall behind the cat is at its concept's threshold, so any pixel change can flip it.
    confident_concepts = [
        [c["concept"] for c in query["candidates"] if c["confidence"] > 0.85]
        for query in (jpeg_query, variant_query)
    ]
    assert confident_concepts == [["cat"], ["cat"]]
    assert get_result_ids(sample_api.confirm(variant_query, limit=1)) == ["cat"]
