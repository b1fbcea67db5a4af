"""Search by `text` and `phrases` with `siglip2-base`, in both deployments."""

import json
from contextlib import ExitStack

import pytest

from tests.support.api_client import ApiClient, assert_ok, assert_problem, get_result_ids
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import run_segsearch
from tests.support.sample_images import NAMES, make_blank_png, make_jpeg
from tests.support.services import DistributedDeployment, pause_process

CAT_IDS = {"cat", "astronaut-and-cat", "cat-and-motorcycle"}


@pytest.fixture(
    scope="module", params=[EmbeddedDeployment, DistributedDeployment], ids=["embedded", "services"]
)
def text_deployment(request, tmp_path_factory):
    variables = {"SEGSEARCH_MODEL": "siglip2-base"}
    with request.param(tmp_path_factory.mktemp("text"), variables=variables) as deployment:
        deployment.key = deployment.run("keys", "create", "--scope", "admin").stdout.strip()
        yield deployment


@pytest.fixture(scope="module")
def text_api(text_deployment):
    with ApiClient(text_deployment.url, text_deployment.key) as api:
        for index, name in enumerate(NAMES):
            assert_ok(api.add_image(name, metadata={"index": index}))
        assert_ok(api.add_image("blank", make_blank_png()))
        yield api


def search_json(api, **options):
    return api.post("/search", json=options)


@pytest.mark.parametrize(
    ("text", "expected_id"),
    [("a cup of coffee", "coffee"), ("eine Rakete auf der Startrampe", "rocket"), ("一只猫", "cat")],
)
def test_text_ranks_described_image_first(text_api, text, expected_id):
    assert get_result_ids(text_api.search(text=text))[0] == expected_id


def test_each_phrase_matches_own_region_in_given_order(text_api):
    first_result = assert_ok(text_api.search(phrases=["kitten", "astronaut"]))["results"][0]

    kitten, astronaut = first_result["matches"]
    assert first_result["image_id"] == "astronaut-and-cat"
    assert (kitten["concept"], astronaut["concept"]) == ("kitten", "astronaut")
    assert astronaut["box"][2] < 450 < kitten["box"][2]
    assert first_result["score"] == pytest.approx(kitten["score"] * astronaut["score"], abs=1e-4)


def test_phrase_matches_image_without_regions_as_whole(text_api):
    results = assert_ok(search_json(text_api, phrases=["kitten"]))["results"]
    assert {r["image_id"]: r["matches"][0]["box"] for r in results}["blank"] == [0, 0, 200, 150]


def test_min_score_removes_results_of_unmatched_phrase(text_api):
    assert "cat" in get_result_ids(text_api.search(phrases="cat", min_score=0.5))
    assert set(get_result_ids(text_api.search(phrases="cat", min_score=0.5))) <= CAT_IDS
    assert get_result_ids(text_api.search(phrases="giraffe", min_score=0.5)) == []
    assert get_result_ids(text_api.search(phrases=["cat", "giraffe"], min_score=0.5)) == []


@pytest.mark.parametrize("options", [{"text": "a cat"}, {"phrases": ["cat"]}], ids=str)
def test_text_combines_with_concepts_exclude_and_filter(text_api, options):
    with_person = assert_ok(search_json(text_api, concepts=["person"], **options))["results"]
    assert (with_person[0]["image_id"], with_person[0]["matches"][-1]["concept"]) == (
        "astronaut-and-cat",
        "person",
    )
    assert "cat" not in [result["image_id"] for result in with_person]
    assert not CAT_IDS & set(get_result_ids(search_json(text_api, exclude=["cat"], **options)))
    filtered_ids = get_result_ids(search_json(text_api, filter={"index": [3, 8]}, **options))
    assert filtered_ids == ["cat-and-motorcycle", "coffee"]


@pytest.mark.parametrize("method", ["regions", "whole", "bosw"])
@pytest.mark.parametrize("options", [{"text": "a motorcycle"}, {"phrases": ["motorcycle"]}], ids=str)
def test_text_modifies_image_query(text_api, options, method):
    query = assert_ok(text_api.post("/query", data={"image_id": "cat"}))
    result_ids = get_result_ids(text_api.confirm(query, method=method, **options))

    assert result_ids[0] == "cat-and-motorcycle"
    assert result_ids == get_result_ids(search_json(text_api, image_id="cat", method=method, **options))


def test_concatenated_text_pages_equal_single_page(text_api):
    options = {"text": "outdoors", "phrases": ["vehicle"]}
    pages = [assert_ok(search_json(text_api, limit=4, **options))]
    while cursor := pages[-1]["next_cursor"]:
        pages.append(assert_ok(search_json(text_api, limit=4, cursor=cursor, **options)))

    result_ids = [result["image_id"] for page in pages for result in page["results"]]
    assert result_ids == get_result_ids(search_json(text_api, **options))
    assert_problem(
        search_json(text_api, text="indoors", cursor=pages[0]["next_cursor"]), 422, "invalid_request"
    )


@pytest.mark.parametrize("options", [{"text": "a person"}, {"phrases": ["person"]}], ids=str)
def test_text_search_without_image_accepts_feedback(text_api, options):
    page = assert_ok(search_json(text_api, **options))
    labels = {"relevant": ["motorcycle"], "irrelevant": ["astronaut"]}
    reranked_page = assert_ok(text_api.post(f"/query/{page['session_id']}/feedback", json=labels))

    before, after = ({r["image_id"]: r["score"] for r in p["results"]} for p in (page, reranked_page))
    assert after.keys() == before.keys() - {"astronaut"}
    assert after["motorcycle-again"] > before["motorcycle-again"]
    assert assert_ok(text_api.confirm(page, **options))["results"] == reranked_page["results"]


@pytest.mark.parametrize(
    ("options", "expected_detail"),
    [
        ({"text": "cat " * 100}, "64"),
        ({"phrases": ["cat", "dog " * 100]}, "64"),
        ({"text": " "}, "text"),
        ({"phrases": list("abcdefghi")}, "phrases"),
        ({"phrases": ["red car", "Red  car"]}, "more than once"),
        ({"text": "\ud800"}, ""),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_invalid_text_returns_422(text_api, options, expected_detail):
    response = text_api.post(
        "/search", content=json.dumps(options), headers={"content-type": "application/json"}
    )
    assert expected_detail in assert_problem(response, 422, "invalid_request")


def test_cached_text_needs_no_worker(text_api, text_deployment):
    expected_ids = get_result_ids(text_api.search(text="a launch pad"))
    with ExitStack() as stack:
        for worker in getattr(text_deployment, "workers", ()):
            stack.enter_context(pause_process(worker))
        assert get_result_ids(text_api.search(phrases="a launch pad"))[0] == expected_ids[0] == "rocket"


def test_cli_searches_by_phrases(text_api, text_deployment):
    variables = {"SEGSEARCH_URL": text_deployment.url, "SEGSEARCH_API_KEY": text_deployment.key}
    output = run_segsearch(
        "search", "--phrase", "cat", "--phrase", "motorbike", "--json", variables=variables
    )
    assert json.loads(output.stdout)["results"][0]["image_id"] == "cat-and-motorcycle"


def test_text_without_text_encoder_returns_409(sample_api):
    for response in (
        sample_api.search(text="a cat"),
        sample_api.confirm(sample_api.query(make_jpeg("cat")), phrases=["cat"]),
    ):
        assert "segsearch reindex --model siglip2-base" in assert_problem(response, 409, "model_mismatch")
