"""API keys, scopes, rate limits and CORS."""

import socket
from urllib.parse import urlsplit

import pytest

from tests.support.api_client import ApiClient, assert_ok, assert_problem, get_result_ids
from tests.support.processes import wait_until
from tests.support.sample_images import make_jpeg

PUBLIC_PATHS = {"/healthz", "/readyz"}


def create_key_and_client(deployment, *options, collection):
    key = deployment.run("keys", "create", *options).stdout.strip()
    return key, ApiClient(deployment.url, key, collection)


@pytest.mark.parametrize("key", [None, "seg_00000000_wrong"])
def test_missing_or_invalid_key_returns_401(deployment, sample_api, key):
    with ApiClient(deployment.url, key, sample_api.collection_name) as client:
        paths = assert_ok(client.get("/openapi.json"))["paths"]
        for path in paths.keys() - PUBLIC_PATHS:
            for method in paths[path]:
                response = client.request(
                    method, path.format(image_id="cat", session_id="x", name=sample_api.collection_name)
                )
                assert_problem(response, 401, "unauthorized")
                assert response.headers["www-authenticate"] == "Bearer"
        assert all(client.get(path).is_success for path in PUBLIC_PATHS)


def test_key_scope_limits_operations_until_revoked(deployment, api):
    key, reader = create_key_and_client(deployment, "--scope", "read", collection=api.collection_name)
    _, writer = create_key_and_client(deployment, "--scope", "write", collection=api.collection_name)

    assert_problem(reader.add_image("cat"), 403, "forbidden")
    assert_ok(writer.add_image("cat"))
    assert get_result_ids(reader.confirm(reader.query(make_jpeg("cat")))) == ["cat"]
    assert_problem(reader.delete("/images/cat"), 403, "forbidden")
    assert_problem(reader.patch("/images/cat", json={"metadata": {}}), 403, "forbidden")
    assert_problem(writer.post("/tree/rebuild"), 403, "forbidden")
    assert_problem(writer.delete(f"/collections/{api.collection_name}"), 403, "forbidden")

    deployment.run("keys", "revoke", key.split("_")[1])
    assert_problem(reader.get("/images"), 401, "unauthorized")


def test_collections_are_isolated(sample_api, api):
    session = sample_api.query(make_jpeg("cat"))

    assert get_result_ids(api.search(make_jpeg("cat"))) == []
    assert api.query(make_jpeg("cat"))["suggestions"] == []
    assert_problem(api.confirm(session), 404, "not_found")
    assert_problem(api.get("/thumbnails/cat"), 404, "not_found")
    assert api.add_image("cat", make_jpeg("coffee")).status_code == 201
    assert assert_ok(sample_api.get("/images/cat"))["concepts"][0] == "cat"


def test_collection_key_is_restricted_to_and_deleted_with_its_collection(deployment, sample_api, api):
    _, scoped_api = create_key_and_client(
        deployment, "--scope", "admin", "--collection", api.collection_name, collection=api.collection_name
    )

    assert_ok(scoped_api.add_image("cat"))
    assert [item["name"] for item in assert_ok(scoped_api.get("/collections"))["items"]] == [
        api.collection_name
    ]
    assert_problem(
        scoped_api.get("/thumbnails/cat", params={"collection": sample_api.collection_name}), 403, "forbidden"
    )
    assert_problem(
        scoped_api.get("/images", params={"collection": [api.collection_name, sample_api.collection_name]}),
        403,
        "forbidden",
    )
    repeated_parameter = {"collection": [sample_api.collection_name, api.collection_name]}
    assert_problem(scoped_api.get("/images", params=repeated_parameter), 422, "invalid_request")
    assert assert_ok(scoped_api.get("/images"))["total"] == 1
    assert_problem(scoped_api.delete(f"/collections/{sample_api.collection_name}"), 403, "forbidden")
    assert_problem(scoped_api.get("/metrics"), 403, "forbidden")

    session = scoped_api.query(make_jpeg("cat"))
    assert api.delete(f"/collections/{api.collection_name}").status_code == 204
    assert_problem(api.get("/images"), 404, "not_found")
    assert_ok(api.post("/collections", json={"name": api.collection_name}))
    assert_problem(scoped_api.get("/images"), 401, "unauthorized")
    assert_problem(api.confirm(session), 404, "not_found")
    assert get_result_ids(api.search(concepts="cat")) == []


def test_invalid_or_duplicate_collection_name_is_rejected(api):
    assert_problem(api.post("/collections", json={"name": api.collection_name}), 409, "conflict")
    assert_problem(api.post("/collections", json={"name": "<b>"}), 422, "invalid_request")
    assert_problem(api.delete("/collections/default"), 422, "invalid_request")
    assert_problem(api.get("/images", params={"collection": "\0"}), 404, "not_found")


def test_rate_limit_returns_429_with_retry_after(deployment, api):
    _, limited_api = create_key_and_client(
        deployment, "--scope", "read", "--rate-limit", "2", collection=api.collection_name
    )

    assert [limited_api.get("/images").status_code for _ in range(2)] == [200, 200]
    assert_problem(response := limited_api.get("/images"), 429, "rate_limited")
    assert 1 <= int(response.headers["retry-after"]) <= 60
    assert_ok(api.get("/images"))


def test_rate_limiter_reports_redis_at_maxmemory_and_metrics_are_served(services):
    _, api = create_key_and_client(services, "--scope", "read", collection=None)
    services.redis.client.config_set("maxmemory", 1)
    try:
        assert "maxmemory" in assert_problem(api.get("/images"), 503, "unavailable")
        assert api.get("/metrics").status_code == 200
    finally:
        services.redis.client.config_set("maxmemory", 0)


def test_metrics_are_served_while_redis_is_down(services):
    with ApiClient(services.url, services.key) as api:
        services.redis.kill()
        try:
            assert "Redis" in assert_problem(api.get("/images"), 503, "unavailable")
            assert "segsearch_requests_total" in api.get("/metrics").raise_for_status().text
        finally:
            services.redis.start().wait_until(services.redis.is_ready)
        wait_until(lambda: api.search(make_jpeg("cat")).is_success)


def test_cors_allows_only_configured_origins(api):
    def get_allowed_origin(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return api.options("/query", headers=headers).headers.get("access-control-allow-origin")

    assert get_allowed_origin("https://shop.example") == "https://shop.example"
    assert get_allowed_origin("https://slash.example") == "https://slash.example"
    assert get_allowed_origin("https://other.example") is None


@pytest.mark.parametrize(("has_key", "status"), [(True, b"413"), (False, b"401")])
def test_size_and_key_are_checked_before_body_is_read(deployment, has_key, status):
    auth_header = f"Authorization: Bearer {deployment.key}\r\n" if has_key else ""
    with socket.create_connection(("127.0.0.1", urlsplit(deployment.url).port), timeout=20) as connection:
        headers = f"Host: localhost\r\n{auth_header}Content-Length: 90000000\r\n"
        connection.sendall(f"POST /images HTTP/1.1\r\n{headers}\r\n".encode())
        assert connection.recv(100).split()[1] == status
