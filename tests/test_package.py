import json
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from tests.support import sample_images
from tests.support.processes import build_environment

ROOT = Path(__file__).parents[1]


def test_wheel_works_without_source_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    # -S keeps the checkout off `sys.path`, where an editable install would put it.
    path = f"{site}:{sysconfig.get_path('purelib')}"

    def run_cli(*arguments):
        command = [sys.executable, "-S", "-c", "from segsearch.cli.main import main; main()", *arguments]
        variables = build_environment({"PYTHONPATH": path, "SEGSEARCH_DATA": tmp_path / "data"})
        return subprocess.run(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, check=True).stdout

    run_cli("add", sample_images.write_images(tmp_path / "photos", ["cat", "coffee"]))
    assert (
        json.loads(run_cli("search", "photos/cat.jpg", "--json"))["results"][0]["image_id"]
        == "photos/cat.jpg"
    )
    web = Path("segsearch", "web")
    assert {file.relative_to(site) for file in (site / web).rglob("*")} == {
        file.relative_to(ROOT / "app") for file in (ROOT / "app" / web).rglob("*")
    }
    assert not {"app", "workers", "migrations", "tests"} & {directory.name for directory in site.iterdir()}
