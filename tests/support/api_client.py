"""HTTP client and response assertions for tests."""

import json
import secrets
from contextlib import contextmanager
from urllib.parse import quote

import httpx

from tests.support.sample_images import make_jpeg


class ApiClient(httpx.Client):
    def __init__(self, url, key=None, collection=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(
            base_url=url,
            headers=headers,
            params={"collection": collection} if collection else {},
            timeout=120,
        )
        self.collection_name = collection

    def build_request(self, method, url, *, params=None, **options):
        """Keep the query of `url`, such as a `thumbnail_url`'s, which httpx replaces with `self.params`."""
        return super().build_request(method, url, params=httpx.URL(url).params.merge(params), **options)

    def add_image(self, image_id, data=None, metadata=None, **fields):
        if metadata is not None:
            fields["metadata"] = json.dumps(metadata)
        files = {"file": ("image.jpg", make_jpeg(image_id) if data is None else data)}
        return self.post("/images", files=files, data={"id": image_id, **fields})

    def query(self, data):
        return assert_ok(self.post("/query", files={"file": ("image.jpg", data)}))

    def confirm(self, query, **options):
        return self.post(f"/query/{query['session_id']}/confirm", json=options)

    def search(self, data=None, **fields):
        return self.post("/search", files={"file": ("image.jpg", data)} if data else None, data=fields)


@contextmanager
def open_empty_collection(url, key=None):
    """Yield a client for a new collection, then delete it so that the server does not rebuild its index."""
    with ApiClient(url, key, name := secrets.token_hex(6)) as api:
        assert_ok(api.post("/collections", json={"name": name}))
        yield api
        api.delete(f"/collections/{name}")


def get_image_path(image_id):
    return f"/images/{quote(image_id, safe='')}"


def assert_ok(response):
    """Assert that `response` has a 2xx status, and return its JSON body."""
    assert response.is_success, response.text
    return response.json()


def get_result_ids(response):
    return [result["image_id"] for result in assert_ok(response)["results"]]


def assert_problem(response, status, code):
    """Assert that `response` is a problem document with `status` and `code`, and return its `detail`."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    document = response.json()
    assert (response.status_code, document["status"], document["code"]) == (status, status, code), document
    return document["detail"]
