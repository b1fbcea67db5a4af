import json

import pytest

from tests.support.api_client import ApiClient, assert_ok, assert_problem, get_image_path, get_result_ids
from tests.support.processes import run_segsearch, wait_until
from tests.support.sample_images import NAMES, make_blank_png, make_jpeg


def get_tags(api, data=None, **fields):
    response = api.post("/tags", files={"file": ("image.jpg", data)} if data else None, data=fields)
    return [tag["tag"] for tag in assert_ok(response)["tags"]]


@pytest.mark.parametrize("method", ["whole", "bosp", "bosl", "bosw"])
def test_whole_image_method_ranks_copy_first_and_similar_image_second(sample_api, method):
    result_ids = get_result_ids(sample_api.search(make_jpeg("motorcycle"), method=method))

    assert result_ids[:2] == ["motorcycle", "motorcycle-again"]
    assert sorted(result_ids) == sorted(NAMES)
    assert get_result_ids(sample_api.search(image_id="motorcycle", method=method)) == result_ids[1:]
    filtered_page = assert_ok(sample_api.search(make_jpeg("cat"), method=method, semantic_filter=True))
    assert (filtered_page["concepts"], filtered_page["results"][0]["image_id"]) == (["cat"], "cat")
    assert filtered_page["results"][-1]["missing"] == ["cat"]


def test_signature_search_and_tagging_require_whole_image(sample_api):
    assert "image_id" in assert_problem(
        sample_api.search(method="bosp", concepts="cat"), 422, "invalid_request"
    )
    assert "box" in assert_problem(
        sample_api.search(make_jpeg("cat"), method="bosw", point="9,9"), 422, "invalid_request"
    )
    assert "image_id" in assert_problem(
        sample_api.post("/tags", data={"field": "tags"}), 422, "invalid_request"
    )


def test_tags_come_from_nearest_tagged_images(api, deployment):
    assert get_tags(api, make_blank_png()) == []
    assert_ok(
        api.add_image(
            "motorcycle", metadata={"tags": ["garage", "<b>red</b>", 7], "about": {"place": "shed"}}
        )
    )
    assert_ok(api.add_image("cat", metadata={"tags": "pet"}))
    assert_ok(api.add_image("motorcycle-again"))

    assert get_tags(api, make_jpeg("cat", trim=30)) == ["pet"]
    assert get_tags(api, image_id="motorcycle-again") == ["<b>red</b>", "garage"]
    assert get_tags(api, image_id="motorcycle-again", field="about.place") == ["shed"]
    assert get_tags(api, make_jpeg("rocket")) == []

    assert_ok(api.patch(get_image_path("cat"), json={"metadata": {"tags": ["tabby"]}}))
    key = deployment.run("keys", "create", "--scope", "read").stdout.strip()
    with ApiClient(deployment.url, key, api.collection_name) as reader:
        assert get_tags(reader, make_jpeg("cat")) == ["tabby"]
        assert_problem(reader.put("/signatures", json={}), 403, "forbidden")


def test_feature_change_backfills_signatures_in_background(api, deployment):
    def get_scores():
        return [r["score"] for r in assert_ok(api.search(make_jpeg("motorcycle"), method="bosw"))["results"]]

    def run_command(*arguments):
        variables = {"SEGSEARCH_API_KEY": deployment.key, "SEGSEARCH_COLLECTION": api.collection_name}
        return json.loads(
            run_segsearch(*arguments, "--json", "--url", deployment.url, variables=variables).stdout
        )

    for name in "cat", "motorcycle":
        assert_ok(api.add_image(name))
    default_scores = get_scores()

    assert run_command("signatures", "--detector", "fast", "--descriptor", "hog")["detector"] == "fast"
    wait_until(lambda: assert_ok(api.get("/signatures"))["serves"], 60)
    assert get_scores()[0] == 1
    assert get_scores() != default_scores
    confirmed_page = assert_ok(api.confirm(api.query(make_jpeg("motorcycle")), method="bosw"))
    assert [result["score"] for result in confirmed_page["results"]] == get_scores()
    assert_ok(api.add_image("motorcycle-again"))
    assert get_result_ids(api.search(image_id="motorcycle", method="bosl")) == ["motorcycle-again", "cat"]

    api.delete(get_image_path("motorcycle-again"))
    assert assert_ok(api.put("/signatures", json={}))["descriptor"] == "patches"
    assert get_scores() == default_scores
    assert "kaze" in assert_problem(api.put("/signatures", json={"detector": "surf"}), 422, "invalid_request")
