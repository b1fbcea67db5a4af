import json
import sqlite3
from contextlib import closing

import pytest

from tests.support import sample_images
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import SEGSEARCH, Process, run_segsearch, wait_until


@pytest.fixture(params=["--data", "--url"])
def run_cli(request, tmp_path):
    """A function that runs a command on a running server's data, through either --data or --url."""
    with EmbeddedDeployment(tmp_path / "server") as server:
        target = server.data if request.param == "--data" else server.url

        def run_cli(*arguments):
            return run_segsearch(*arguments, request.param, target, check=False)

        run_cli.server = server
        yield run_cli


def parse_result_ids(process):
    return sorted(result["image_id"] for result in json.loads(process.stdout)["results"])


def test_add_does_not_import_unused_large_packages(tmp_path):
    image_directory = sample_images.write_images(tmp_path / "photos", ["cat"])
    run_segsearch("keys", "list", "--data", tmp_path / "data")  # Only a new database needs Alembic.
    process = run_segsearch(
        "add", image_directory, "--data", tmp_path / "data", variables={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "onnxruntime" in imported_modules
    assert not imported_modules & {"alembic", "fastapi", "httpx", "redis", "scipy", "sklearn"}


def test_add_imports_and_updates_directory_without_overwriting_others(run_cli, tmp_path):
    pets_directory = sample_images.write_images(tmp_path / "home" / "pets", ["cat", "coffee"])
    sample_images.write_images(pets_directory / "été", ["cat"])
    (pets_directory / "broken\x1b.jpg").write_bytes(sample_images.make_jpeg("cat")[:5000])
    (pets_directory / "half.jpg").write_bytes(sample_images.make_jpeg("cat")[:5000])
    (pets_directory / ".DS_Store").write_bytes(b"x")
    (pets_directory / "loop").symlink_to(pets_directory)

    first_run = run_cli("add", pets_directory, tmp_path / "absent")
    assert (first_run.returncode, first_run.stdout) == (
        1,
        "3 added, 0 updated, 0 unchanged, 3 failed, 1 skipped (1 hidden)\n",
    )
    assert all(name in first_run.stderr for name in ("half.jpg", "absent", "broken\\x1b.jpg"))

    for name in "half.jpg", "broken\x1b.jpg":
        (pets_directory / name).unlink()
    (pets_directory / "coffee.jpg").write_bytes(sample_images.make_jpeg("cat", 3))
    second_run = run_cli("add", pets_directory)
    assert (second_run.returncode, second_run.stdout[:32]) == (0, "0 added, 1 updated, 2 unchanged,")

    (same_name_directory := tmp_path / "work" / "pets").mkdir(parents=True)
    (same_name_directory / "cat.jpg").write_bytes(sample_images.make_jpeg("rocket"))
    third_run = run_cli("add", same_name_directory)
    assert third_run.returncode == 1
    assert "A different image has the id 'pets/cat.jpg'" in third_run.stderr

    expected_ids = ["pets/cat.jpg", "pets/coffee.jpg", "pets/été/cat.jpg"]
    assert (
        parse_result_ids(
            run_cli("search", pets_directory / "cat.jpg", "--concept", "Cat", "--strict", "--json")
        )
        == expected_ids
    )
    assert (
        parse_result_ids(
            run_segsearch("search", "--concept", "cat", "--strict", "--json", "--url", run_cli.server.url)
        )
        == expected_ids
    )
    assert "cat  images 3" in run_cli("tree", "--rebuild").stdout


def test_add_resumes_after_being_killed(tmp_path):
    (image_directory := tmp_path / "many").mkdir()
    for trim in range(60):
        (image_directory / f"{trim}.jpg").write_bytes(sample_images.make_jpeg("cat", trim))
    run_segsearch("collections", "list", "--data", tmp_path / "data")
    add_process = Process(
        [SEGSEARCH, "add", image_directory, "--data", tmp_path / "data"], {}, tmp_path / "log"
    ).start()
    with closing(sqlite3.connect(tmp_path / "data" / "segsearch.db")) as database:
        wait_until(lambda: database.execute("SELECT count(*) FROM photos").fetchone()[0], poll_interval=0.005)
        add_process.kill()
        [stored_count] = database.execute("SELECT count(*) FROM photos").fetchone()

    assert 0 < stored_count < 60
    summary = run_segsearch("add", image_directory, "--data", tmp_path / "data").stdout
    assert summary.startswith(f"{60 - stored_count} added, 0 updated, {stored_count} unchanged, 0 failed")


@pytest.mark.parametrize(
    ("arguments", "variables", "expected_error"),
    [
        (["search", "--concept", "hors"], {}, "horse"),
        (["search", __file__], {}, "not in a supported image format"),
        (["add", ".", "--model", "nonesuch"], {}, "dinov2-small"),
        (["tree"], {"SEGSEARCH_MAX_PAGE": "many"}, "SEGSEARCH_MAX_PAGE"),
        (["tree", "--collection", "nonesuch"], {}, "no collection"),
        (["collections", "delete", "shop", "--yes"], {"SEGSEARCH_URL": "http://127.0.0.1:1"}, "--data"),
        (["keys", "list"], {"SEGSEARCH_URL": "http://127.0.0.1:1"}, "--data"),
        (["keys", "create", "--scope", "read"], {"SEGSEARCH_COLLECTION": "nonesuch"}, "no collection"),
        (["backup", "never-written"], {}, "contains no collection"),
        (["serve", "--port", "0", "--device", "cuda"], {}, "CUDA"),
    ],
)
def test_user_error_exits_1_with_cause_on_last_line(tmp_path, arguments, variables, expected_error):
    process = run_segsearch(*arguments, variables={"SEGSEARCH_DATA": tmp_path, **variables}, check=False)
    assert process.returncode == 1
    assert expected_error in process.stderr.splitlines()[-1]
