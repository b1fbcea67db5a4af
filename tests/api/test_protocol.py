"""Behaviour that all routes share: parsing, limits, errors and telemetry."""

import re
import struct
import zlib

import pytest

from tests.support.api_client import assert_ok, assert_problem, get_result_ids
from tests.support.sample_images import NAMES, make_blank_png, make_jpeg


def test_chunked_body_over_limit_returns_413(api):
    def iter_body_chunks():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        yield from [bytes(1_000_000)] * 6

    response = api.post(
        "/images", content=iter_body_chunks(), headers={"content-type": "multipart/form-data; boundary=b"}
    )
    assert "4,000,000" in assert_problem(response, 413, "too_large")


def test_image_header_over_pixel_limit_returns_413(api):
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + make_blank_png()[24:29]
    oversized_png = (
        make_blank_png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + make_blank_png()[33:]
    )
    assert_problem(api.add_image("giant", oversized_png), 413, "too_large")


def test_routing_and_parsing_errors_return_problem_documents(api):
    assert_problem(api.get("/nowhere"), 404, "not_found")
    assert_problem(api.put("/query"), 405, "method_not_allowed")
    assert api.put("/images/cat").headers["allow"] == "DELETE, GET, HEAD, PATCH"
    json_headers, form_headers = {"content-type": "application/json"}, {"content-type": "multipart/form-data"}
    assert_problem(api.post("/query/x/confirm", content=b"{", headers=json_headers), 422, "invalid_request")
    assert_problem(
        api.post("/query/x/confirm", content=b'{"\\ud800": 1}', headers=json_headers), 422, "invalid_request"
    )
    assert_problem(
        api.post("/query/x/confirm", content=b"[" * 100_000, headers=json_headers), 422, "invalid_request"
    )
    assert_problem(api.post("/query", content=b"junk", headers=form_headers), 422, "invalid_request")


def test_every_operation_rejects_unknown_and_repeated_query_parameters(api):
    paths = assert_ok(api.get("/openapi.json"))["paths"]
    for path in paths.keys() - {"/healthz", "/readyz", "/metrics"}:
        for method in paths[path]:
            url = path.format(image_id="x", session_id="x", name="x")
            response = api.request(method, url, params={"filter": "{}", "colour": "red"})
            assert "colour, filter" in assert_problem(response, 422, "invalid_request")
            response = api.request(method, url, params={"collection": [api.collection_name] * 2})
            assert "Repeated query parameter: collection" in assert_problem(response, 422, "invalid_request")


def test_repeated_form_field_returns_422(api):
    response = api.search(concepts=["cat", "person"], filter=['{"a": 1}', '{"b": 2}'])
    assert "Repeated form field: filter." in assert_problem(response, 422, "invalid_request")
    response = api.post("/images", files=[("file", make_blank_png())] * 2)
    assert "Repeated form field: file." in assert_problem(response, 422, "invalid_request")


@pytest.mark.parametrize(
    ("json_body", "form_fields"),
    [
        ({"concepts": ["cat"], "filter": {"shop": "north"}, "cursor": None}, {"filter": '{"shop": "north"}'}),
        ({"concepts": ["cat", "person"], "exclude": [], "strict": True, "limit": 1}, {}),
        ({"image_id": "astronaut-and-cat", "box": [400, 0, 800, 400]}, {"box": "400,0,800,400"}),
    ],
)
def test_search_with_json_body_equals_search_with_form(sample_api, json_body, form_fields):
    expected_ids = get_result_ids(sample_api.search(**json_body | form_fields))
    assert get_result_ids(sample_api.post("/search", json=json_body)) == expected_ids != []


@pytest.mark.parametrize(
    ("content_type", "body", "expected_detail"),
    [
        ("application/json", b'{"concept": "cat"}', "concept: Extra"),
        ("application/json", b'{"concepts": ["cat"], "limit": true}', "limit: "),
        ("application/json", b'{"file": "cat.jpg"}', "file: "),
        ("application/json", b'{"concepts": ["\\ud800"]}', "JSON object"),
        ("application/json", b"[]", "JSON object"),
        ("application/json", b"\xff", "JSON object"),
        ("application/x-www-form-urlencoded", b'{"concepts": ["cat"]}', "Content-Type"),
        ("image/jpeg", b"\xff\xd8", "Content-Type 'image/jpeg'"),
    ],
)
def test_invalid_search_body_returns_422_with_cause(sample_api, content_type, body, expected_detail):
    response = sample_api.post("/search", content=body, headers={"content-type": content_type})
    assert expected_detail in assert_problem(response, 422, "invalid_request")


def test_openapi_schema_has_operation_ids_and_resolvable_references(api):
    response = api.get("/openapi.json")
    schema = assert_ok(response)

    operations = {op["operationId"]: op for path in schema["paths"].values() for op in path.values()}
    assert {"query", "confirm", "search", "add_image", "delete_image"} <= operations.keys()
    assert (
        set(re.findall(r"#/components/schemas/([\w-]+)", response.text))
        <= schema["components"]["schemas"].keys()
    )
    for status in "404", "422", "503":
        assert list(operations["confirm"]["responses"][status]["content"]) == ["application/problem+json"]


def test_request_id_is_echoed_and_request_is_counted_by_route(sample_api):
    assert sample_api.get("/images/cat", headers={"x-request-id": "abc-1"}).headers["x-request-id"] == "abc-1"
    assert sample_api.get("/images/cat", headers={"x-request-id": "<b>"}).headers["x-request-id"].isalnum()
    assert 'method="GET",route="/images/{image_id}",status="200"' in sample_api.get("/metrics").text


def test_both_deployments_return_identical_responses(embedded, services, create_collection):
    def collect_responses(api):
        tree = assert_ok(api.post("/tree/rebuild"))
        query = api.query(make_jpeg("astronaut-and-cat", 5))
        results = assert_ok(api.confirm(query, concepts=["cat", "person"]))["results"]
        return (
            tree,
            query["candidates"],
            query["nodes"],
            [result | {"thumbnail_url": None} for result in results],
        )

    assert collect_responses(create_collection(embedded, NAMES)) == collect_responses(
        create_collection(services, NAMES)
    )
