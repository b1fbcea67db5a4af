"""`segsearch add` with --metadata and --sync, on a data directory and through a running server."""

import gc
import json
import platform
import re
import shutil

import pytest
from typer.testing import CliRunner

import segsearch
from segsearch.cli.main import create_cli
from segsearch.ingest.image_analyser import ImageAnalyser
from tests.support import sample_images
from tests.support.api_client import assert_ok, get_result_ids, open_empty_collection
from tests.support.embedded import EmbeddedDeployment
from tests.support.proxies import run_proxy


@pytest.fixture
def api(server):
    with open_empty_collection(server.url) as api:
        yield api


@pytest.fixture
def run_add(location, api, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    options = (
        "--url" if isinstance(location, str) else "--data",
        location,
        "--collection",
        api.collection_name,
    )
    return lambda *arguments: CliRunner().invoke(create_cli(), ["add", *map(str, (*arguments, *options))])


@pytest.fixture
def shop(run_add, tmp_path):
    """An imported directory whose images have metadata. chairs/cat.jpg has the id A."""
    sample_images.write_images(tmp_path / "shop" / "chairs", ["cat", "coffee"])
    sample_images.write_images(tmp_path / "shop", ["rocket"])
    (tmp_path / "stock.csv").write_text(
        "file,id,price,name\nchairs/cat.jpg,A,1,Oak\nchairs/coffee.jpg,,2,Elm\nrocket.jpg,,3,Ash"
    )
    assert run_add(tmp_path / "shop", "--metadata", tmp_path / "stock.csv").exit_code == 0
    return tmp_path / "shop"


def get_metadata_by_id(api):
    return {image["image_id"]: image["metadata"] for image in assert_ok(api.get("/images"))["items"]}


def test_metadata_file_sets_ids_and_updates_metadata(run_add, api, tmp_path):
    shop_directory = sample_images.write_images(tmp_path / "shop", ["cat", "coffee", "rocket"])
    metadata_file = shop_directory / "stock.csv"
    metadata_file.write_text(
        "File;ID;price;zip\r\ncat.jpg;007;9,50;01234\r\ncoffee.jpg;8;120;\r\nlost.jpg;9;1;", "utf-16"
    )

    result = run_add(shop_directory, "--metadata", metadata_file)
    assert (result.exit_code, result.stdout[:43]) == (1, "3 added, 0 updated, 0 unchanged, 1 failed, ")
    assert "3 rows. Numbers: price. Text: zip. Images with no row: 1." in result.stderr
    assert re.search(r"Line 4: .*'lost.jpg'", result.stderr)
    assert get_metadata_by_id(api) == {
        "007": {"price": 9.5, "zip": "01234"},
        "8": {"price": 120},
        "shop/rocket.jpg": {},
    }
    assert get_result_ids(api.search(sample_images.make_jpeg("coffee"), filter='{"price": {"lt": 100}}')) == [
        "007"
    ]

    new_metadata = {"007": {"price": 11}, "8": {"size": {"cm": 8}, "price": None}}
    lines = [
        {"file": file, "id": i, **new_metadata[i]} for file, i in [("cat.jpg", "007"), ("coffee.jpg", "8")]
    ]
    metadata_file.write_text("\n".join(map(json.dumps, lines)))
    assert run_add(shop_directory, "--metadata", metadata_file).exit_code == 0
    assert get_metadata_by_id(api) == {
        "007": {"price": 11, "zip": "01234"},
        "8": {"size": {"cm": 8}},
        "shop/rocket.jpg": {},
    }


def test_sync_removes_only_images_deleted_from_directory(run_add, api, tmp_path):
    pets_directory = sample_images.write_images(
        tmp_path / "home" / "pets", ["cat", "coffee", "rocket", "astronaut"]
    )
    (pets_directory / "drive").symlink_to(
        linked_directory := sample_images.write_images(tmp_path / "drive", ["cat"])
    )
    assert_ok(api.add_image("pets/rocket.jpg", sample_images.make_jpeg("rocket")))
    run_add(sample_images.write_images(tmp_path / "work" / "pets", ["astronaut", "cameraman"]))
    assert run_add(pets_directory, "--sync").stdout.startswith(
        "3 added, 0 updated, 2 unchanged, 0 removed, 0 failed"
    )
    metadata_before = get_metadata_by_id(api)

    for name in "coffee", "rocket", "astronaut":
        (pets_directory / f"{name}.jpg").unlink()
    shutil.rmtree(linked_directory)
    result = run_add(pets_directory, "--sync")

    assert result.stdout.startswith("0 added, 0 updated, 1 unchanged, 1 removed, 1 failed")
    assert metadata_before.keys() - get_metadata_by_id(api).keys() == {"pets/coffee.jpg"}


def test_metadata_file_ids_survive_re_add_conflict_and_file_change(run_add, api, tmp_path):
    shop_directory, metadata_file = (
        sample_images.write_images(tmp_path / "shop", ["cat", "coffee"]),
        tmp_path / "stock.csv",
    )
    assert_ok(api.add_image("taken", sample_images.make_jpeg("astronaut")))
    metadata_file.write_text("file,id,size\ncat.jpg,A,1\ncoffee.jpg,B,2")
    run_add(shop_directory, "--metadata", metadata_file)
    metadata_before = get_metadata_by_id(api)
    assert (run_add(shop_directory).exit_code, get_metadata_by_id(api)) == (0, metadata_before)

    (sample_images.write_images(shop_directory, ["rocket"]) / "coffee.jpg").unlink()
    metadata_file.write_text("file,id,size\ncat.jpg,taken,1\nrocket.jpg,B,2")
    result = run_add(shop_directory, "--metadata", metadata_file, "--sync")

    assert result.stdout.startswith("0 added, 1 updated, 0 unchanged, 0 removed, 1 failed")
    assert get_metadata_by_id(api) == metadata_before


def test_replace_reassigns_images_to_moved_directory(run_add, api, tmp_path):
    run_add(old_directory := sample_images.write_images(tmp_path / "old" / "pets", ["cat", "coffee"]))
    new_directory = old_directory.rename(tmp_path / "pets")
    run_add(new_directory, "--replace")
    (new_directory / "coffee.jpg").unlink()
    run_add(new_directory, "--sync")
    assert list(get_metadata_by_id(api)) == ["pets/cat.jpg"]


def test_sync_rejects_empty_or_missing_directory(run_add, api, tmp_path):
    run_add(pets_directory := sample_images.write_images(tmp_path / "pets", ["cat"]))
    (pets_directory / "cat.jpg").rename(pets_directory / "._cat.jpg")

    assert "No image was found" in str(run_add(pets_directory, "--sync").exception)
    assert "2 paths were given" in str(run_add(pets_directory, tmp_path, "--sync").exception)
    shutil.rmtree(pets_directory)
    assert "is not a directory" in str(run_add(pets_directory, "--sync").exception)
    assert list(get_metadata_by_id(api)) == ["pets/cat.jpg"]


def test_metadata_file_merges_by_column_and_reports_changes(run_add, api, shop, tmp_path):
    (tmp_path / "prices.csv").write_text("file,price\nchairs/cat.jpg,5\nchairs/coffee.jpg,\nrocket.jpg,3")
    (shop / "chairs" / "cat.jpg").write_bytes(sample_images.make_jpeg("cat", 3))

    assert run_add(shop, "--metadata", tmp_path / "prices.csv").stdout.startswith(
        "0 added, 2 updated, 1 unchanged"
    )
    assert get_metadata_by_id(api) == {
        "A": {"price": 5, "name": "Oak"},
        "shop/chairs/coffee.jpg": {"name": "Elm"},
        "shop/rocket.jpg": {"price": 3, "name": "Ash"},
    }


def test_ids_and_metadata_follow_moved_files(run_add, api, shop, monkeypatch):
    expected = get_metadata_by_id(api)
    monkeypatch.setattr(ImageAnalyser, "decode_file", None)

    (shop / "chairs").rename(shop / "seats")
    assert run_add(shop, "--sync").stdout.startswith(
        "0 added, 0 updated, 1 unchanged, 0 removed, 0 failed, 2 moved"
    )
    (shop.parent / "archive").mkdir()
    store = shop.rename(shop.parent / "archive" / "store")
    assert "0 failed, 3 moved" in run_add(store).stdout
    seats = (store / "seats").rename(shop.parent / "seats")
    assert "0 failed, 2 moved" in run_add(seats).stdout
    assert run_add(store, "--sync").stdout.startswith("0 added, 0 updated, 1 unchanged, 0 removed")
    assert get_metadata_by_id(api) == expected

    (seats / "cat.jpg").unlink()
    run_add(seats, "--sync")
    assert expected.keys() - get_metadata_by_id(api).keys() == {"A"}


def test_copied_directory_is_added_separately(run_add, api, shop):
    shutil.copytree(shop / "chairs", shop.parent / "copy")
    assert run_add(shop.parent / "copy", "--sync").stdout.startswith("2 added")
    assert run_add(shop, "--sync").stdout.startswith("0 added, 0 updated, 3 unchanged, 0 removed")


def test_sync_keeps_images_under_empty_mount_point(run_add, api, shop):
    shutil.rmtree(shop / "chairs")
    (shop / "chairs").mkdir()
    (shop / "chairs" / "NOT_MOUNTED").touch()

    result = run_add(shop, "--sync")
    assert ("0 removed" in result.stdout, "--allow-empty" in result.stderr) == (True, True)
    assert "2 removed" in run_add(shop, "--sync", "--allow-empty").stdout
    assert list(get_metadata_by_id(api)) == ["shop/rocket.jpg"]


def test_sync_through_tunnel_keeps_other_machines_images(server, api, tmp_path, monkeypatch):
    directory = sample_images.write_images(tmp_path / "pets", ["cat"])
    with segsearch.connect(server.data, collection=api.collection_name) as client:
        client.add_directory(directory)
    with segsearch.connect(server.url, collection=api.collection_name) as client:
        assert [event.status for event in client.add_directory(directory, sync=True)] == ["unchanged"]
        for host_name, image_name in ("laptop", "coffee"), ("desktop", "rocket"):
            monkeypatch.setattr(platform, "node", lambda host_name=host_name: host_name)
            shutil.rmtree(directory)
            sample_images.write_images(directory, [image_name])
            assert [event.status for event in client.add_directory(directory, sync=True)] == ["added"]


def test_file_over_proxy_body_limit_fails_alone(tmp_path):
    directory = sample_images.write_images(tmp_path / "pets", ["cat", "coffee"])
    (directory / "large.jpg").write_bytes(sample_images.make_jpeg("rocket") + bytes(3_000_000))
    with EmbeddedDeployment(tmp_path / "server") as server, run_proxy("nginx", server.url) as url:
        with segsearch.connect(server.data) as client:
            api_key = client.admin.create_key("write")
        with segsearch.connect(url, api_key=api_key) as client:
            events = client.add_directory(directory)
            for image_id in "a/b", "a//b":
                client.add_image(sample_images.make_blank_png(), image_id)
            client.delete_image("a//b")
            assert [image.image_id for image in client.iter_images()] == [
                "a/b",
                "pets/cat.jpg",
                "pets/coffee.jpg",
            ]

    assert [event.status for event in events] == ["added", "added", "failed"]
    assert (events[2].error.code, "proxy" in str(events[2].error)) == ("too_large", True)


def test_metadata_file_id_replaces_default_id_without_sync(run_add, api, shop, tmp_path):
    (tmp_path / "ids.csv").write_text("file,id\nrocket.jpg,R\nchairs/cat.jpg,second product")
    assert run_add(shop, "--metadata", tmp_path / "ids.csv").exit_code == 0
    assert get_metadata_by_id(api) == {
        "A": {"price": 1, "name": "Oak"},
        "second product": {},
        "R": {"price": 3, "name": "Ash"},
        "shop/chairs/coffee.jpg": {"price": 2, "name": "Elm"},
    }
