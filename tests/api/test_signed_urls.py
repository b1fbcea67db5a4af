"""Signed thumbnail URLs, which an <img> element requests without an API key."""

import hashlib
import time
from io import BytesIO
from types import SimpleNamespace

import httpx
from PIL import Image

from segsearch.db.repositories.api_keys import ApiKey
from segsearch.services.thumbnail_urls import UrlSigner, encode_image_id
from tests.support.api_client import ApiClient, assert_ok, assert_problem
from tests.support.sample_images import load_image, make_jpeg

SPECIAL_CHARACTER_ID = "a/../b c?#%é+.jpg"


def test_signed_url_authorises_only_its_thumbnail(deployment, api, sample_api):
    signed_url = httpx.URL(
        deployment.url + assert_ok(api.add_image(SPECIAL_CHARACTER_ID, make_jpeg("cat")))["thumbnail_url"]
    )
    assert_ok(api.add_image("cat"))
    key_id, expires, signature = signed_url.params["token"].split(".")

    response = httpx.get(signed_url)
    assert Image.open(BytesIO(response.content)).width == 320
    assert response.headers["cache-control"] == "private, max-age=3600"
    assert deployment.key.rpartition("_")[2] not in str(signed_url)
    for modified_url in (
        signed_url.copy_with(path=f"/thumbnails/{encode_image_id('cat')}"),
        signed_url.copy_with(path="/images"),
        signed_url.copy_set_param("collection", sample_api.collection_name),
        signed_url.copy_add_param("collection", sample_api.collection_name),
        signed_url.copy_remove_param("version"),
        signed_url.copy_set_param("token", f"{key_id}.{int(expires) + 1}.{signature}"),
        signed_url.copy_set_param("token", "é\0"),
    ):
        assert_problem(httpx.get(modified_url), 401, "unauthorized")
    assert_problem(httpx.delete(signed_url), 401, "unauthorized")

    replaced_image = assert_ok(api.add_image(SPECIAL_CHARACTER_ID, make_jpeg("coffee"), replace=True))
    assert_problem(httpx.get(signed_url), 404, "not_found")
    assert httpx.get(deployment.url + replaced_image["thumbnail_url"]).is_success


def test_signed_url_is_not_rate_limited_and_is_revoked_with_key(deployment, sample_api):
    key = deployment.run("keys", "create", "--scope", "read", "--rate-limit", "1").stdout.strip()
    with ApiClient(deployment.url, key, sample_api.collection_name) as reader:
        signed_url = deployment.url + assert_ok(reader.search(concepts="cat"))["results"][0]["thumbnail_url"]

    assert [httpx.get(signed_url).status_code for _ in range(3)] == [200] * 3
    deployment.run("keys", "revoke", key)
    assert_problem(httpx.get(signed_url), 401, "unauthorized")


def test_signed_url_is_limited_by_expiry_and_key_collection(embedded, create_collection):
    allowed_api, other_api = create_collection(embedded, ["cat"]), create_collection(embedded, ["cat"])
    secret = embedded.run(
        "keys", "create", "--scope", "read", "--collection", allowed_api.collection_name
    ).stdout.strip()
    key = ApiKey(secret.split("_")[1], "read", None, 1, hashlib.sha256(secret.encode()).hexdigest())
    image, now = SimpleNamespace(**assert_ok(allowed_api.get("/images/cat"))), int(time.time())

    def get_status(api, expires):
        return httpx.get(
            embedded.url + UrlSigner(api.collection_name, key, expires).build_thumbnail_url(image)
        ).status_code

    assert [
        get_status(allowed_api, now + 600),
        get_status(allowed_api, now),
        get_status(other_api, now + 600),
    ] == [200, 401, 403]
    assert key.id not in embedded.server.log.read_text()


def test_signed_url_is_stable_for_one_hour_and_valid_for_another(monkeypatch):
    def get_expiry(now):
        monkeypatch.setattr(time, "time", lambda: now)
        return UrlSigner.with_ttl(3600, "default", None).expires_at

    assert [get_expiry(now) for now in (3600, 7199, 7200)] == [10_800, 10_800, 14_400]


def test_preview_returns_jpeg_without_storing_image(api):
    load_image("coffee").save(tiff := BytesIO(), "TIFF")
    preview = Image.open(BytesIO(api.post("/preview", files={"file": tiff.getvalue()}).content))

    assert (preview.format, preview.width, assert_ok(api.get("/images"))["total"]) == ("JPEG", 512, 0)
    assert_problem(api.post("/preview", files={"file": b"not an image"}), 422, "not_a_photo")
