"""Run the README's examples verbatim."""

import json
import os
import re
import subprocess
from pathlib import Path

from tests.support import sample_images
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import SEGSEARCH

ROOT = Path(__file__).parents[1]
HTTP_EXAMPLE, CLI_EXAMPLE = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_readme_examples_return_expected_images(tmp_path):
    sample_images.write_images(tmp_path / "Pictures")
    (tmp_path / "photo.jpg").write_bytes(sample_images.make_jpeg("astronaut-and-cat"))
    server = EmbeddedDeployment(tmp_path)
    variables = {"SEGSEARCH_DATA": str(server.data), "PATH": f"{Path(SEGSEARCH).parent}:{os.environ['PATH']}"}

    def run_script(script):
        command = ["bash", "-euc", script.replace("~/", "./")]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables, text=True)

    output = run_script(CLI_EXAMPLE)
    with server:
        responses = run_script(HTTP_EXAMPLE.replace("localhost:8000", server.url))
    confirm_page, end_index = json.JSONDecoder().raw_decode(responses)
    phrase_page = json.loads(responses[end_index:])

    assert "Pictures/cat.jpg" in output
    assert output.splitlines()[-len(sample_images.NAMES)].endswith("Pictures/rocket.jpg")
    assert [result["missing"] for result in confirm_page["results"]][:1] == [[]]
    assert confirm_page["results"][0]["image_id"] == "Pictures/astronaut-and-cat.jpg"
    assert phrase_page["results"][0]["image_id"] == "Pictures/coffee.jpg"
