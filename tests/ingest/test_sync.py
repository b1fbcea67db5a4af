import errno
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from segsearch.ingest.metadata_file import MetadataRow
from segsearch.ingest.sync import ImportFiles, SourceImage
from tests.support import sample_images


@pytest.fixture
def shop_directory(tmp_path):
    sample_images.write_images(tmp_path / "shop" / "été", ["cat", "rocket"])
    return sample_images.write_images(tmp_path / "shop", ["cat", "coffee"])


def make_rows(*file_id_pairs):
    return [MetadataRow(line, file, image_id, {}) for line, (file, image_id) in enumerate(file_id_pairs, 2)]


def create_plan(directory, rows=(), stored_images=()):
    return ImportFiles([directory], rows).create_plan(stored_images, sync=True)


def list_stored_images(plan):
    """Return what the collection holds after `plan` is carried out."""
    return [
        SourceImage(upload.image_id, upload.source, hashlib.sha256(upload.file.read_bytes()).hexdigest())
        for upload in plan.uploads
    ]


def list_stale_ids(directory, stored_images, rows=()):
    return [image.image_id for image in create_plan(directory, rows, stored_images).stale_images]


def get_paths_by_id(plan, directory):
    return {upload.image_id: upload.file.relative_to(directory).as_posix() for upload in plan.uploads}


@pytest.mark.parametrize(
    "row_path",
    [
        "été/cat.jpg",
        ".\\été\\cat.jpg",
        "e\u0301te\u0301/cat.jpg",
        "shop/été/cat.jpg",
        "été/CAT.JPG",
        "été/cat",
    ],
)
def test_row_matches_image_by_path_variant(shop_directory, row_path):
    files = ImportFiles([shop_directory], make_rows((row_path, "7")))
    assert get_paths_by_id(files.create_plan([]), shop_directory)["7"] == "été/cat.jpg"
    assert (files.unmatched_rows, len(files.rows_by_file)) == ([], 1)


def test_unmatched_or_ambiguous_row_is_reported(shop_directory):
    (shop_directory / "cat.png").write_bytes(sample_images.make_blank_png())
    rows = make_rows(("cat", "1"), ("../x.jpg", "2"), ("coffee", None), ("coffee.jpg", None))
    causes = {row.line: cause for row, cause in ImportFiles([shop_directory], rows).unmatched_rows}
    assert list(causes) == [2, 3, 5]
    assert ("everal" in causes[2], "no " in causes[3].lower(), "earlier" in causes[5]) == (True, True, True)


def test_images_in_unreadable_directory_are_not_stale(shop_directory, monkeypatch):
    stored_images = list_stored_images(create_plan(shop_directory, make_rows(("été/cat.jpg", "7"))))
    (shop_directory / "coffee.jpg").unlink()
    original_iterdir = Path.iterdir

    def fake_iterdir(directory):  # Mocked because the tests may run as root, which can read any directory.
        if directory.name == "été":
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_iterdir(directory)

    monkeypatch.setattr(Path, "iterdir", fake_iterdir)
    assert list_stale_ids(shop_directory, stored_images) == ["shop/coffee.jpg"]


def test_metadata_file_id_is_stale_only_if_file_is_missing_or_reassigned(shop_directory):
    stored_images = list_stored_images(
        create_plan(shop_directory, make_rows(("cat.jpg", "1"), ("coffee.jpg", "2")))
    )

    assert list_stale_ids(shop_directory, stored_images) == []
    assert list_stale_ids(shop_directory, stored_images, make_rows(("cat.jpg", "3"))) == ["1"]
    (shop_directory / "coffee.jpg").rename(shop_directory / "cup.jpg")
    assert list_stale_ids(shop_directory, stored_images, make_rows(("cup.jpg", "2"))) == []
    (shop_directory / "cup.jpg").unlink()
    assert list_stale_ids(shop_directory, stored_images) == ["2"]


def test_new_file_at_old_path_does_not_replace_moved_image(shop_directory):
    stored_images = list_stored_images(create_plan(shop_directory))
    (shop_directory / "coffee.jpg").rename(shop_directory / "cup.jpg")
    [moved_image] = list_stored_images(create_plan(shop_directory, (), stored_images))
    stored_images = [moved_image if i.image_id == moved_image.image_id else i for i in stored_images]
    (shop_directory / "coffee.jpg").write_bytes(sample_images.make_jpeg("astronaut"))

    plan = create_plan(shop_directory, (), stored_images)
    [(new_id, path)] = get_paths_by_id(plan, shop_directory).items()
    assert (new_id.partition("~")[:2], path, plan.stale_images) == (
        ("shop/coffee.jpg", "~"),
        "coffee.jpg",
        [],
    )


@given(st.dictionaries(st.tuples(*[st.sampled_from("abc")] * 3), st.sampled_from([b"1", b"2"]), min_size=1))
def test_renamed_directory_keeps_each_id_even_among_identical_files(tmp_path_factory, contents_by_path):
    root = tmp_path_factory.mktemp("root")
    for components, content in contents_by_path.items():
        path = root.joinpath("old", *components).with_suffix(".jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    old_plan = create_plan(root)
    stored_images = list_stored_images(old_plan)

    (root / "old").rename(root / "new")
    shutil.copy(next(root.rglob("*.jpg")), root / "a copy.jpg")

    expected = {i: path.replace("old/", "new/") for i, path in get_paths_by_id(old_plan, root).items()}
    new_plan = create_plan(root, (), stored_images)
    assert get_paths_by_id(new_plan, root) == expected | {f"{root.name}/a copy.jpg": "a copy.jpg"}
    assert new_plan.stale_images == []


def test_renamed_root_without_record_is_found_by_default_ids(shop_directory):
    stored_images = list_stored_images(create_plan(shop_directory))
    files = ImportFiles([shop_directory.rename(shop_directory.with_name("store"))])
    assert files.create_plan([], lambda _: stored_images).moved_ids == {i.image_id for i in stored_images}


@pytest.mark.parametrize(
    ("renames", "expected"),
    [
        ([("cat", "x"), ("coffee", "cat"), ("x", "coffee")], {"cat": "coffee", "coffee": "cat"}),
        ([("coffee", "third"), ("cat", "coffee")], {"cat": "coffee", "coffee": "third"}),
    ],
)
def test_ids_follow_swapped_and_renumbered_files(tmp_path, renames, expected):
    directory = sample_images.write_images(tmp_path / "shop", ["cat", "coffee"])
    stored_images = list_stored_images(create_plan(directory))
    for old_name, new_name in renames:
        (directory / f"{old_name}.jpg").rename(directory / f"{new_name}.jpg")
    assert get_paths_by_id(create_plan(directory, (), stored_images), directory) == {
        f"shop/{old_name}.jpg": f"{new_name}.jpg" for old_name, new_name in expected.items()
    }


def test_replaced_file_keeps_its_id_beside_a_backup_copy(shop_directory):
    stored_images = list_stored_images(create_plan(shop_directory))
    (shop_directory / "coffee.jpg").rename(shop_directory / "coffee.old.jpg")
    (shop_directory / "coffee.jpg").write_bytes(sample_images.make_jpeg("coffee", 3))
    assert create_plan(shop_directory, (), stored_images).moves == {}


def test_directory_moved_behind_a_symlink_keeps_its_ids(shop_directory):
    stored_images = list_stored_images(create_plan(shop_directory))
    (shop_directory / "été").symlink_to((shop_directory / "été").rename(shop_directory / "summer"))
    plan = create_plan(shop_directory, (), stored_images)
    assert (plan.moved_ids, plan.stale_images) == ({"shop/été/cat.jpg", "shop/été/rocket.jpg"}, [])


def test_file_that_gets_a_new_id_keeps_its_metadata(shop_directory):
    stored_images = [
        replace(i, metadata={"a": 1, "b": 1}) for i in list_stored_images(create_plan(shop_directory))
    ]
    plan = create_plan(shop_directory, [MetadataRow(2, "cat.jpg", "new", {"b": 2})], stored_images)
    assert [upload.metadata for upload in plan.uploads if upload.image_id == "new"] == [{"a": 1, "b": 2}]


def test_unchanged_files_have_no_upload(shop_directory):
    stored_images = list_stored_images(create_plan(shop_directory))
    plan = create_plan(shop_directory, [MetadataRow(2, "cat.jpg", None, {"price": 1})], stored_images)
    assert (get_paths_by_id(plan, shop_directory), len(plan.unchanged_files)) == (
        {"shop/cat.jpg": "cat.jpg"},
        3,
    )
