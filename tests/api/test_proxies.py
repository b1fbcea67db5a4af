"""The API behind real nginx and Apache."""

import json
import socket
import subprocess
from pathlib import Path
from unittest.mock import MagicMock
from urllib.request import urlopen

import httpx
import pytest
from starlette.requests import Request

from segsearch.api import proxy_detection
from segsearch.core.ids import encode_image_id
from tests.support.api_client import ApiClient, assert_ok, assert_problem, get_image_path
from tests.support.embedded import EmbeddedDeployment
from tests.support.programs import find_program
from tests.support.proxies import build_default_block, read_documented_block, run_proxy
from tests.support.sample_images import make_blank_png

BASE64URL = {"id_encoding": "base64url"}
IMAGE_IDS = ["shop//a.jpg", "shop/a.jpg", "/a.jpg", "a.jpg", "https://cdn.example/a b.jpg?w=1#é", "%2F;+\\"]
DOT_SEGMENT_IDS = ["../../../a.jpg", "x/../a.jpg"]
NODE_SCRIPT = """
const url = process.argv[1];
const get = (options) => new Promise((resolve) => require("http").get(url, options, resolve));
const requests = [fetch(url), fetch(url, { method: "HEAD" }), get({}), get({ agent: false })];
Promise.all(requests).then((responses) => {
  console.log(JSON.stringify(responses.map((response) => response.status ?? response.statusCode)));
  process.exit();
});
"""


@pytest.fixture(scope="module")
def keyless_server(tmp_path_factory):
    with EmbeddedDeployment(tmp_path_factory.mktemp("keyless")) as server:
        yield server


def list_image_ids(api):
    return {image["image_id"] for image in assert_ok(api.get("/images"))["items"]}


def create_blank_images(embedded, create_collection, image_ids):
    api = create_collection(embedded)
    files = [("files", ("a.png", make_blank_png()))] * len(image_ids)
    assert_ok(api.post("/images/batch", files=files, data={"ids": image_ids}))
    return api


@pytest.mark.parametrize(
    ("program", "directives"),
    [
        ("nginx", ""),
        ("nginx", "proxy_http_version 1.1;"),
        ("nginx", 'proxy_http_version 1.1; proxy_set_header Connection "";'),  # The defaults since 1.29.7.
        ("nginx", "proxy_http_version 1.1; proxy_set_header Connection keep-alive;"),
        ("apache", ""),
    ],
)
def test_keyless_server_refuses_proxied_requests(keyless_server, program, directives):
    block = build_default_block(program, directives)
    with run_proxy(program, keyless_server.url, block) as url, ApiClient(url) as api:
        for response in api.get("/images"), api.post("/collections", json={"name": "proxied"}), api.get("/"):
            assert "keys create" in assert_problem(response, 403, "forbidden")
        assert_ok(api.get("/readyz"))
    assert len(assert_ok(httpx.get(f"{keyless_server.url}/collections"))["items"]) == 1


def test_keyless_server_serves_direct_clients_while_nginx_runs(keyless_server):
    url = f"{keyless_server.url}/images"
    with run_proxy("nginx", keyless_server.url), urlopen(url) as response:
        assert (response.status, httpx.get(url).status_code) == (200, 200)
        assert json.loads(subprocess.check_output([find_program("curl"), "--silent", url]))["total"] == 0
        assert (
            json.loads(subprocess.check_output([find_program("node"), "-e", NODE_SCRIPT, url])) == [200] * 4
        )


@pytest.mark.parametrize(
    ("method", "headers", "expected"),
    [
        pytest.param("GET", "host connection user-agent accept", True, id="nginx"),
        pytest.param("GET", "accept-encoding host user-agent connection", False, id="urllib"),
        pytest.param("GET", "host connection", False, id="node-http"),
        pytest.param("HEAD", "host connection accept user-agent", False, id="node-fetch"),
    ],
)
def test_header_order_identifies_nginx_without_proc(monkeypatch, tmp_path, method, headers, expected):
    monkeypatch.setattr(proxy_detection, "PROC_DIRECTORY", tmp_path)
    raw_headers = [(name.encode(), b"close") for name in headers.split()]
    request = Request({"type": "http", "http_version": "1.1", "method": method, "headers": raw_headers})
    assert proxy_detection.is_proxied(request) == expected


@pytest.mark.parametrize(("uid", "expected_owners"), [(33, ["uid:33"]), (0, [])])
def test_proxy_with_hidden_descriptors_is_identified_by_user_unless_root(uid, expected_owners):
    process = MagicMock(Path)
    (process / "fd").iterdir.side_effect = PermissionError
    process.stat().st_uid = uid
    assert list(proxy_detection._iter_socket_owners(process)) == expected_owners


def test_closed_connection_counts_as_proxied_while_nginx_runs(keyless_server):
    with run_proxy("nginx", keyless_server.url), socket.create_server(("127.0.0.1", 0)) as listener:

        def is_proxied(client_address):
            scope = {"type": "http", "http_version": "1.1", "headers": [], "server": listener.getsockname()}
            return proxy_detection.is_proxied(Request(scope | {"client": client_address}))

        with socket.create_connection(listener.getsockname()) as connection:
            host, port = connection.getsockname()
            assert not is_proxied((host, port))
        assert is_proxied((host, port))


@pytest.mark.parametrize("program", ["nginx", "apache"])
def test_base64url_id_survives_default_proxy(embedded, create_collection, program):
    remaining_ids = [*IMAGE_IDS, *DOT_SEGMENT_IDS, "😀" * 512]
    direct_api = create_blank_images(embedded, create_collection, remaining_ids)
    with (
        run_proxy(program, embedded.url) as url,
        ApiClient(url, embedded.key, direct_api.collection_name) as api,
        httpx.Client() as browser,
    ):
        while remaining_ids:
            path = f"/images/{encode_image_id(image_id := remaining_ids.pop(0))}"
            assert assert_ok(api.get(path, params=BASE64URL))["image_id"] == image_id
            image = assert_ok(api.patch(path, params=BASE64URL, json={"metadata": {"seen": True}}))
            assert image["image_id"] == image_id
            assert browser.get(url + image["thumbnail_url"]).headers["content-type"] == "image/jpeg"
            assert api.delete(path, params=BASE64URL).status_code == 204
            assert list_image_ids(api) == set(remaining_ids)


@pytest.mark.parametrize("program", ["nginx", "apache"])
def test_documented_block_passes_percent_encoded_ids_and_large_files(embedded, create_collection, program):
    direct_api = create_blank_images(embedded, create_collection, IMAGE_IDS)
    with (
        run_proxy(program, embedded.url, read_documented_block(program)) as url,
        ApiClient(url, embedded.key, direct_api.collection_name) as api,
    ):
        for index, image_id in enumerate(IMAGE_IDS):
            image = assert_ok(api.get(get_image_path(image_id)))
            assert image["image_id"] == image_id
            assert httpx.get(url + image["thumbnail_url"]).is_success
            assert api.delete(get_image_path(image_id)).status_code == 204
            assert list_image_ids(api) == set(IMAGE_IDS[index + 1 :])
        assert_ok(api.add_image("large", make_blank_png() + bytes(3_000_000)))
        assert httpx.get(f"{url}/").headers["content-type"].startswith("text/html")
        assert_problem(httpx.get(f"{url}/images"), 401, "unauthorized")


def test_id_normalised_by_nginx_does_not_modify_another_image(embedded, create_collection):
    image_ids = ["shop//a.jpg", "shop/a.jpg", "/a.jpg", "a.jpg", "x/../b.jpg", "b.jpg", "shop/c.jpg", "c.jpg"]
    direct_api = create_blank_images(embedded, create_collection, image_ids)
    with (
        run_proxy("nginx", embedded.url) as url,
        ApiClient(url, embedded.key, direct_api.collection_name) as api,
    ):
        for path in map(get_image_path, ["shop//a.jpg", "/a.jpg", "x/../b.jpg", "shop//c.jpg"]):
            for response in api.delete(path), api.patch(path, json={"metadata": {"seen": True}}):
                assert "id_encoding=base64url" in assert_problem(response, 422, "invalid_request")
        assert api.delete("/images/c.jpg").status_code == 204
    # An undetectable proxy sends the same request as this client.
    assert_problem(direct_api.delete("/images/shop/a.jpg"), 422, "invalid_request")
    assert list_image_ids(direct_api) == set(image_ids) - {"c.jpg"}
    for path in "/images/shop/c.jpg", "/images/a.jpg", "/images/shop%2Fa.jpg":
        assert direct_api.delete(path).status_code == 204


@pytest.mark.parametrize("segment", ["a", "Y2F0!", "Y2F1x", "_w", "é"])
def test_invalid_base64url_id_returns_422(embedded, segment):
    with ApiClient(embedded.url, embedded.key) as api:
        assert "base64url" in assert_problem(
            api.get(f"/images/{segment}", params=BASE64URL), 422, "invalid_request"
        )
