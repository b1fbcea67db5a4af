"""Relevance feedback within a session, and concept statistics across sessions."""

from tests.support.api_client import assert_ok, assert_problem, get_result_ids
from tests.support.processes import wait_until
from tests.support.sample_images import make_jpeg


def post_feedback(api, query, **relevance_labels):
    return api.post(f"/query/{query['session_id']}/feedback", json=relevance_labels)


def test_feedback_reranks_last_search_and_accumulates_labels(sample_api):
    query, options = sample_api.query(make_jpeg("astronaut")), {"concepts": ["person"], "exclude": ["cat"]}
    initial_scores = {
        r["image_id"]: r["score"] for r in assert_ok(sample_api.confirm(query, **options))["results"]
    }

    reranked_page = assert_ok(post_feedback(sample_api, query, relevant=["cameraman"]))
    remaining_ids = get_result_ids(post_feedback(sample_api, query, irrelevant=["astronaut"]))

    assert {r["image_id"]: r["score"] for r in reranked_page["results"]}["cameraman"] > initial_scores[
        "cameraman"
    ] + 0.05
    assert (remaining_ids[0], set(remaining_ids)) == ("cameraman", initial_scores.keys() - {"astronaut"})
    assert get_result_ids(sample_api.confirm(query, **options)) == remaining_ids
    assert "astronaut" in get_result_ids(sample_api.confirm(query, concepts=["person"]))


def test_feedback_cursor_continues_through_confirm(sample_api):
    query = sample_api.query(make_jpeg("cat"))
    first_ids = get_result_ids(sample_api.confirm(query, concepts=["cat"], limit=1))

    page = post_feedback(sample_api, query, irrelevant=first_ids)
    remaining_ids = get_result_ids(
        sample_api.confirm(query, concepts=["cat"], cursor=assert_ok(page)["next_cursor"])
    )

    assert sorted(first_ids + get_result_ids(page) + remaining_ids) == [
        "astronaut-and-cat",
        "cat",
        "cat-and-motorcycle",
    ]


def test_relevance_labels_are_independent_of_concept_order(sample_api):
    query = sample_api.query(make_jpeg("astronaut-and-cat"))
    assert_ok(sample_api.confirm(query, concepts=["person", "cat"]))
    assert_ok(post_feedback(sample_api, query, irrelevant=["cat"]))
    assert "cat" not in get_result_ids(sample_api.confirm(query, concepts=["cat", "person"]))


def test_invalid_feedback_is_rejected(sample_api):
    query = sample_api.query(make_jpeg("cat"))
    assert "both" in assert_problem(
        post_feedback(sample_api, query, relevant=["cat"], irrelevant=["cat"]), 422, "invalid_request"
    )
    assert "nobody" in assert_problem(
        post_feedback(sample_api, query, relevant=["nobody"]), 422, "invalid_request"
    )
    assert get_result_ids(sample_api.confirm(query, filter={"price": [*range(9000)]}))
    assert "too long" in assert_problem(
        post_feedback(sample_api, query, relevant=["cat"]), 422, "invalid_request"
    )
    assert_problem(post_feedback(sample_api, {"session_id": "unknown"}, relevant=["cat"]), 404, "not_found")


def test_default_concepts_follow_confirmations_per_collection(api, sample_api):
    def get_default_concepts(client):
        return assert_ok(client.search(image_id="astronaut-and-cat"))["concepts"]

    assert_ok(api.add_image("astronaut-and-cat"))
    assert {"person", "cat"} <= set(get_default_concepts(api))

    for _ in range(8):
        query = assert_ok(api.post("/query", data={"image_id": "astronaut-and-cat"}))
        assert_ok(api.confirm(query, concepts=["cat"]))

    wait_until(lambda: get_default_concepts(api) == ["cat"])
    assert "person" in get_default_concepts(sample_api)
