"""Adding, listing, updating and deleting images."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import pytest
from PIL import Image

from tests.imaging.variants import VARIANTS
from tests.support.api_client import assert_ok, assert_problem, get_image_path, get_result_ids
from tests.support.sample_images import NAMES, load_image, make_jpeg


def test_added_image_is_returned_and_immediately_searchable(api):
    response = api.add_image("cat", metadata={"shop": "north"})

    assert response.status_code == 201
    image = response.json()
    assert (image["image_id"], image["width"], image["height"]) == ("cat", 451, 300)
    assert image["concepts"][0] == "cat"
    assert image["sha256"] == hashlib.sha256(make_jpeg("cat")).hexdigest()
    assert assert_ok(api.get("/images/cat"))["metadata"] == {"shop": "north"}
    assert get_result_ids(api.search(concepts="cat")) == ["cat"]


def test_add_is_idempotent_and_different_bytes_require_replace(api):
    api.add_image("x", make_jpeg("cat"), {"shop": "north"})

    assert api.add_image("x", make_jpeg("cat")).status_code == 200
    assert "replace" in assert_problem(api.add_image("x", make_jpeg("astronaut")), 409, "conflict")
    assert assert_ok(api.get("/images/x"))["concepts"][0] == "cat"

    replaced_image = assert_ok(api.add_image("x", make_jpeg("astronaut"), replace=True))
    assert "person" in replaced_image["concepts"]
    assert replaced_image["metadata"] == {"shop": "north"}
    assert get_result_ids(api.search(concepts="cat", strict=True)) == []


def test_add_with_same_bytes_updates_metadata(api):
    api.add_image("cat", metadata={"price": 1})
    assert assert_ok(api.add_image("cat", metadata={"price": 2}))["metadata"] == {"price": 2}
    assert get_result_ids(api.search(concepts="cat", filter='{"price": 1}')) == []
    api.add_image("cat", metadata={"price": 1})
    assert assert_ok(api.add_image("cat", metadata={"price": True}))["metadata"]["price"] is True


def test_different_images_with_same_filename_get_separate_ids(api):
    for name in "cat", "coffee", "cat":
        assert_ok(api.post("/images", files={"file": ("IMG_0001.jpg", make_jpeg(name))}))
    assert assert_ok(api.get("/images"))["total"] == 2


def test_concurrent_adds_of_one_id_store_one_image(api):
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda trim: api.add_image("x", make_jpeg("cat", trim)), range(6)))

    assert sorted(response.status_code for response in responses) == [201] + [409] * 5
    [stored_image] = [response.json() for response in responses if response.is_success]
    assert assert_ok(api.get("/images/x"))["sha256"] == stored_image["sha256"]


@pytest.mark.parametrize(
    "image_id",
    [
        "a/b c?#%é.jpg",
        "../x",
        "/etc/passwd",
        "<script>alert(1)</script>",
        "=1+1",
        "%2F/",
        "😀" * 512,
        "batch",
    ],
)
def test_image_id_with_special_characters_round_trips(api, image_id):
    image = assert_ok(api.add_image(image_id, make_jpeg("cat")))

    assert image["image_id"] == assert_ok(api.get(get_image_path(image_id)))["image_id"] == image_id
    assert api.get(image["thumbnail_url"]).headers["content-type"] == "image/jpeg"
    assert assert_ok(api.post("/query", data={"image_id": image_id}))["width"] == 451
    assert api.delete(get_image_path(image_id)).status_code == 204
    assert_problem(api.get(get_image_path(image_id)), 404, "not_found")


@pytest.mark.parametrize("image_id", ["x" * 513, "a\0b", "line\nbreak", ".."])
def test_invalid_image_id_returns_422(api, image_id):
    assert_problem(api.add_image(image_id, make_jpeg("cat")), 422, "invalid_request")


@pytest.mark.parametrize(
    "metadata",
    [
        "[1]",
        "{",
        '{"a": NaN}',
        '{"a": "\\u0000"}',
        '{"\\ud800": 1}',
        json.dumps({"a": "x" * 17000}),
        '{"a":' * 99 + "1" + "}" * 99,
    ],
    ids=lambda text: text[:16],
)
def test_invalid_metadata_returns_422_from_add_and_patch(api, metadata):
    api.add_image("cat")
    assert_problem(
        api.post("/images", files={"file": make_jpeg("cat")}, data={"metadata": metadata}),
        422,
        "invalid_request",
    )
    response = api.patch(
        "/images/cat", content=f'{{"metadata": {metadata}}}', headers={"content-type": "application/json"}
    )
    assert_problem(response, 422, "invalid_request")
    assert [item["metadata"] for item in assert_ok(api.get("/images"))["items"]] == [{}]


def test_patch_merges_metadata_and_updates_filters(api):
    api.add_image("cat", metadata={"shop": "north", "price": 3, "old": True})

    patched_image = assert_ok(
        api.patch("/images/cat", json={"metadata": {"shop": "<b>south</b>", "old": None}})
    )

    assert patched_image["metadata"] == {"shop": "<b>south</b>", "price": 3}
    assert get_result_ids(api.search(concepts="cat", filter='{"shop": "<b>south</b>"}')) == ["cat"]
    assert get_result_ids(api.search(concepts="cat", filter='{"shop": "north"}')) == []


def test_batch_reports_invalid_files_individually(api):
    files = {
        "cat.jpg": make_jpeg("cat"),
        "empty.jpg": b"",
        "half.jpg": make_jpeg("coffee")[:9000],
        "notes.txt": b"hello",
    }
    files |= {"huge.jpg": make_jpeg("cat") + bytes(4_000_000), "sub/rocket.jpg": make_jpeg("rocket")}

    items = assert_ok(api.post("/images/batch", files=[("files", item) for item in files.items()]))["items"]

    assert [(item["image_id"], item["error"] and item["error"]["code"]) for item in items] == [
        ("cat.jpg", None),
        ("empty.jpg", "unreadable_photo"),
        ("half.jpg", "unreadable_photo"),
        ("notes.txt", "not_a_photo"),
        ("huge.jpg", "too_large"),
        ("sub/rocket.jpg", None),
    ]
    assert assert_ok(api.get("/images"))["total"] == 2


@pytest.mark.parametrize("metadata", [["{"], ["[1]", "{}", r'{"a": "\u0000"}']])
def test_batch_reports_invalid_metadata_per_file(api, metadata):
    files = [("files", (str(index), make_jpeg("cat"))) for index in range(len(metadata))]

    items = assert_ok(api.post("/images/batch", files=files, data={"metadata": metadata}))["items"]

    assert [item["status"] or item["error"]["code"] for item in items] == [
        "added" if text == "{}" else "invalid_request" for text in metadata
    ]


def test_batch_with_duplicate_id_stores_first_file(api):
    files = [("files", ("a", make_jpeg("cat"))), ("files", ("b", make_jpeg("coffee")))]
    items = assert_ok(
        api.post("/images/batch", files=files, data={"ids": ["x", "x"], "metadata": ['{"n": 1}', "{}"]})
    )["items"]

    assert [item["status"] or item["error"]["code"] for item in items] == ["added", "conflict"]
    assert assert_ok(api.get("/images/x"))["metadata"] == {"n": 1}


def test_batch_over_limit_or_with_wrong_id_count_returns_422(api):
    assert "128" in assert_problem(
        api.post("/images/batch", files=[("files", ("a", b"x"))] * 129), 422, "invalid_request"
    )
    assert_problem(
        api.post("/images/batch", files=[("files", ("a", b"x"))], data={"ids": ["a", "b"]}),
        422,
        "invalid_request",
    )


def test_list_pagination_returns_each_image_once(sample_api):
    listed_ids, cursor = [], None
    for _ in range(5):
        page = assert_ok(sample_api.get("/images", params={"limit": 2, "cursor": cursor}))
        listed_ids += [item["image_id"] for item in page["items"]]
        cursor = page["next_cursor"]

    assert (listed_ids, cursor, page["total"]) == (sorted(NAMES), None, len(NAMES))
    assert_problem(sample_api.get("/images", params={"cursor": "é"}), 422, "invalid_request")
    assert_problem(sample_api.get("/images", params={"limit": 251}), 422, "invalid_request")


def test_delete_applies_to_open_sessions_and_survives_restart(deployment, api):
    api.add_image("cat")
    thumbnail_url = assert_ok(api.add_image("gone", make_jpeg("cat", 2)))["thumbnail_url"]
    assert_ok(api.post("/tree/rebuild"))
    query = api.query(make_jpeg("cat"))

    assert api.delete("/images/gone").status_code == 204

    assert get_result_ids(api.confirm(query)) == ["cat"]
    deployment.restart()
    assert get_result_ids(api.search(make_jpeg("cat"))) == ["cat"]
    assert_problem(api.get(thumbnail_url), 404, "not_found")
    assert_problem(api.delete("/images/gone"), 404, "not_found")


def test_thumbnail_is_upright_and_stripped_of_metadata(api):
    for variant in "jpeg-gps", "jpeg-orientation-6":
        image = assert_ok(api.add_image(variant, VARIANTS[variant](load_image("cat"))))
        thumbnail = Image.open(BytesIO(api.get(image["thumbnail_url"]).content))

        assert (image["width"], image["height"], thumbnail.size) == (451, 300, (320, 213))
        assert [marker for marker, _ in thumbnail.applist] == ["APP0"]
