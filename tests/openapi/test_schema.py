"""The OpenAPI document: its examples, its errors and the API's conformance to it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from segsearch.errors import SegsearchError, UnknownConcept
from tests.support import sample_images
from tests.support.api_client import assert_ok
from tests.support.processes import build_environment

TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="module")
def schema(api):
    return assert_ok(api.get("/openapi.json"))


def list_operations(schema):
    return [operation for path in schema["paths"].values() for operation in path.values()]


def test_operations_have_readable_ids_descriptions_and_valid_examples(schema):
    for operation in list_operations(schema):
        assert re.fullmatch(r"[a-z]+(_[a-z]+)?", operation["operationId"])
        assert operation["description"]
        for body in operation.get("requestBody", {}), *operation["responses"].values():
            if body_schema := body.get("content", {}).get("application/json", {}).get("schema"):
                name = re.search(r"schemas/(\w+)", json.dumps(body_schema))[1]
                [example] = schema["components"]["schemas"][name]["examples"]
                jsonschema.validate(example, body_schema | {"components": schema["components"]})


def test_every_operation_except_probes_documents_api_key(schema):
    public_operations = [op["operationId"] for op in list_operations(schema) if "security" not in op]
    assert public_operations == ["get_health", "get_readiness"]
    assert schema["paths"]["/metrics"]["get"]["security"] == [{"key": []}]


def test_schema_documents_every_error_class(schema):
    error_classes = [SegsearchError, UnknownConcept]
    for error_class in error_classes:
        error_classes += error_class.__subclasses__()
    documented_errors = {
        (code, int(status))
        for operation in list_operations(schema)
        for status, response in operation["responses"].items()
        for code in response.get("content", {}).get("application/problem+json", {}).get("examples", {})
    }
    assert documented_errors == {(error_class.code, error_class.status) for error_class in error_classes}


def test_schemathesis_passes_for_every_operation(server, api, schema, tmp_path):
    assert_ok(api.add_image("farm/17.jpg", sample_images.make_jpeg("cat")))
    session_id = api.query(sample_images.make_jpeg("cat"))["session_id"]
    variables = {
        "KEY": server.key,
        "SESSION": session_id,
        "SCHEMATHESIS_HOOKS": TEST_DIRECTORY / "fuzzing.py",
    }
    variables["PYTHONPATH"] = TEST_DIRECTORY.parents[1]
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "--config-file",
        TEST_DIRECTORY / "schemathesis.toml",
    ]
    process = subprocess.run(
        [*command, "run", f"{server.url}/openapi.json"],
        cwd=tmp_path,
        env=build_environment(variables),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert f"Tested: {len(list_operations(schema))}" in process.stdout
