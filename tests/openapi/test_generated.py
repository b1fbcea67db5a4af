"""Clients generated from the OpenAPI schema with the commands in docs/clients.md."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import sample_images
from tests.support.programs import find_program

TEST_DIRECTORY = Path(__file__).parent
NODE_CLIENT_SCRIPT = """
const [url, key, path] = process.argv.slice(1);
const file = new Blob([require("fs").readFileSync(path)]);
require("./use-client.js").callApi(url, key, file).then((result) => console.log(JSON.stringify(result)));
"""


@pytest.fixture
def run_command(tmp_path):
    sample_images.write_images(tmp_path, ["cat"])

    def run_command(*command):
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_command


def test_generated_python_client_adds_searches_and_deletes(server, run_command, tmp_path):
    (tmp_path / "config.yaml").write_text(
        "content_type_overrides: {image/jpeg: application/octet-stream}\n"
        "post_hooks: []"  # The default hooks only format the code.
    )
    options = "--meta", "none", "--config", "config.yaml", "--fail-on-warning"
    run_command(
        find_program("openapi-python-client"), "generate", "--url", f"{server.url}/openapi.json", *options
    )

    output = run_command(
        sys.executable,
        shutil.copy(TEST_DIRECTORY / "use_client.py", tmp_path),
        server.url,
        server.key,
        "cat.jpg",
    )
    assert json.loads(output) == ["added", ["cat"], ["python/1"], "not_found"]


def test_generated_typescript_client_compiles_adds_searches_and_deletes(server, run_command, tmp_path):
    node = find_program("node")
    run_command(
        node, find_program("openapi-ts"), "--input", f"{server.url}/openapi.json", "--output", "./segsearch"
    )
    options = "--strict", "--skipLibCheck", "--target", "es2022", "--module", "commonjs"
    run_command(node, find_program("tsc"), *options, shutil.copy(TEST_DIRECTORY / "use-client.ts", tmp_path))

    output = run_command(node, "--eval", NODE_CLIENT_SCRIPT, server.url, server.key, "cat.jpg")
    assert json.loads(output) == ["added", ["cat"], ["typescript/1"], "not_found", [["typescript/2"]] * 2]
