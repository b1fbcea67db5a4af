import errno
import os
import socket
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from segsearch.ingest.file_discovery import FileListing, ImageFile, find_image_files
from tests.imaging.variants import encode_image, encode_jpeg, encode_tiff

IMAGE = Image.new("RGB", (8, 8), "teal")
JPEG = encode_jpeg(IMAGE)


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, data=JPEG):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)


def list_images(*names):
    return find_image_files([Path(name) for name in names])


def list_image_ids(*names):
    return [file.image_id for file in list_images(*names).files]


def test_image_ids_include_directory_name_and_are_sorted():
    for name in ["farm/z.jpg", "farm/b/c/2.jpg", "farm/a b?#%.JPG"]:
        write_file(name)
    expected = ["farm/a b?#%.JPG", "farm/b/c/2.jpg", "farm/z.jpg"]
    assert list_images("farm") == FileListing([ImageFile(Path(name), name) for name in expected], {}, [])


@pytest.mark.parametrize(
    ("working_directory", "argument"),
    [(".", "farm/"), ("farm", "."), ("farm/barn", ".."), (".", "farm/barn/.."), ("farm", "barn/../1.jpg")],
)
def test_equivalent_directory_paths_give_same_image_id(working_directory, argument, monkeypatch):
    write_file("farm/1.jpg")
    Path("farm/barn").mkdir()
    monkeypatch.chdir(working_directory)
    assert list_image_ids(argument) == ["farm/1.jpg"]


def test_same_filename_in_two_directories_gives_distinct_ids():
    write_file("2023/IMG_0001.jpg")
    write_file("2024/IMG_0001.jpg")
    expected = ["2023/IMG_0001.jpg", "2024/IMG_0001.jpg"]
    assert list_image_ids(*expected) == list_image_ids("2023", "2024") == expected


def test_files_with_conflicting_ids_are_both_listed():
    write_file("a/farm/1.jpg")
    write_file("b/farm/1.jpg")
    assert list_image_ids("a/farm", "b/farm") == ["farm/1.jpg", "farm/1.jpg"]


def test_overlapping_arguments_list_file_once():
    write_file("farm/barn/1.jpg")
    assert list_image_ids("farm", "farm/barn", "farm/barn/1.jpg", "farm") == ["farm/barn/1.jpg"]


def test_explicit_file_argument_is_never_skipped():
    write_file("farm/notes.txt", b"hay")
    assert list_image_ids("farm/notes.txt") == ["farm/notes.txt"]


def test_image_ids_are_nfc_normalised():
    write_file("cafe\u0301/e\u0301.jpg")
    assert list_image_ids("cafe\u0301") == ["caf\xe9/\xe9.jpg"]


def test_non_utf8_filenames_get_valid_distinct_ids():
    write_file(os.fsdecode(b"farm/\xe8.jpg"))
    write_file(os.fsdecode(b"farm/\xe9.jpg"))
    assert list_image_ids("farm") == [r"farm/\xe8.jpg", r"farm/\xe9.jpg"]


def test_images_are_detected_by_content():
    for format in ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"]:
        write_file(f"farm/{format}", encode_image(IMAGE, format))
    write_file("farm/heic.txt", (Path(__file__).parents[1] / "imaging/heic/cat-1.heic").read_bytes())
    assert len(list_image_ids("farm")) == 8


def test_corrupt_file_with_image_extension_is_listed():
    write_file("farm/cut.tif", b"II*\0\xff")
    write_file("farm/empty.JPG", b"")
    write_file("farm/garbage.png", b"<html>")
    assert list_image_ids("farm") == ["farm/cut.tif", "farm/empty.JPG", "farm/garbage.png"]


def test_skipped_files_are_counted_by_kind():
    non_image_files = {
        ".DS_Store": b"\0\0\0\1Bud1",
        "._1.jpg": b"\0\5\x16\7",
        "1.jpg.xmp": b"<x:xmpmeta/>",
        "empty": b"",
        "clip.mp4": b"\0\0\0\x18ftypmp42\0\0\0\0mp42isomheic",
        "clip.MOV": b"\0\0\0\x14ftypqt  \0\0\0\0qt  ",
        "other.mov": b"",
    }
    for name, data in non_image_files.items():
        write_file(f"farm/{name}", data)
    os.mkfifo("farm/pipe.jpg")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("farm/socket.jpg")
    expected = {"hidden": 2, ".xmp": 1, "no extension": 1, ".mp4": 1, ".mov": 2, "special file": 2}
    assert list_images("farm") == FileListing([], expected, [])


def test_camera_raw_files_are_listed():
    values = np.asarray(IMAGE)
    raw_files = {
        "canon": b"II*\0\x10\0\0\0CR\2\0",
        "canon-cr3": b"\0\0\0\x18ftypcrx \0\0\0\1crx isom",
        "dng.tif": encode_tiff(values, byteorder=">", extratags=[(50706, "B", 4, (1, 4, 0, 0))]),
        "fujifilm": b"FUJIFILMCCD-RAW 0201",
        "nikon": encode_tiff(values, subfiletype=1),
        "olympus": b"IIRO\x08\0\0\0",
        "panasonic": b"IIU\0\x18\0\0\0",
        "sony.ARW": encode_tiff(values),
    }
    for name, data in raw_files.items():
        write_file(f"farm/{name}", data)
    assert list_image_ids("farm") == [f"farm/{name}" for name in raw_files]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("$RECYCLE.BIN/S-1-5-21/$R1.jpg", "trash"),
        ("$Recycle.Bin/S-1-5-21/$R1.jpg", "trash"),
        ("RECYCLER/S-1-5-21/Dc1.jpg", "trash"),
        (".Trash-1000/files/1.jpg", "trash"),
        ("share/Trash/files/1.jpg", "trash"),
        ("#recycle/1.jpg", "trash"),
        ("Camera/.trashed-1712345678-1.jpg", "trash"),
        ("Camera/.pending-1712345678-1.jpg", "hidden"),
        ("__MACOSX/1.jpg", "hidden"),
        ("#snapshot/daily/1.jpg", "snapshot"),
        ("MVI_1.THM", "preview"),
        ("M4ROOT/THMBNL/C0001T01.JPG", "preview"),
        ("Family.photoslibrary/resources/derivatives/1.jpeg", "preview"),
        ("iPhoto Library.photolibrary/Thumbnails/1.jpg", "preview"),
        ("Catalog Smart Previews.lrdata/0/1.dng", "preview"),
        ("CaptureOne/Cache/Thumbnails/1.cot", "preview"),
    ],
)
def test_trash_and_previews_are_skipped_unless_explicit(name, kind):
    write_file(f"farm/{name}")
    assert list_images("farm") == FileListing([], {kind: 1}, [])
    assert len(list_image_ids(f"farm/{name}")) == 1


@pytest.mark.parametrize(
    "name", ["Family.photoslibrary/originals/A/1.jpeg", "Trash/bin.jpg", "resources/previews/1.jpg", ".1.jpg"]
)
def test_originals_with_similar_paths_are_listed(name):
    write_file(f"farm/{name}")
    assert list_image_ids("farm") == [f"farm/{name}"]


def test_hidden_and_nas_directories_are_skipped_unless_explicit():
    for name in ["farm/1.jpg", "farm/.cache/2.jpg", "farm/@eaDir/1.jpg/SYNOPHOTO_THUMB_M.jpg"]:
        write_file(name)
    assert list_image_ids("farm") == ["farm/1.jpg"]
    assert list_image_ids("farm/.cache") == [".cache/2.jpg"]


def test_symlinked_directories_are_visited_once_by_real_path():
    write_file("farm/z/deep/1.jpg")
    write_file("elsewhere/2.jpg")
    Path("farm/a").symlink_to("z/deep")
    Path("farm/z/loop").symlink_to("..")
    Path("farm/out").symlink_to("../elsewhere")
    Path("farm/out-again").symlink_to("../elsewhere")
    Path("farm/3.jpg").symlink_to("../elsewhere/2.jpg")
    assert list_image_ids("farm") == ["farm/3.jpg", "farm/out/2.jpg", "farm/z/deep/1.jpg"]


def test_unreadable_paths_are_reported_without_stopping_scan():
    write_file("farm/1.jpg")
    Path("farm/dangling.jpg").symlink_to("gone.jpg")
    Path("farm/self").symlink_to("self")
    os.mkfifo("pipe")
    listing = list_images("missing", "farm", "pipe")
    assert [file.image_id for file in listing.files] == ["farm/1.jpg"]
    assert listing.unreadable_paths == [
        (Path("missing"), os.strerror(errno.ENOENT)),
        (Path("farm/dangling.jpg"), os.strerror(errno.ENOENT)),
        (Path("farm/self"), os.strerror(errno.ELOOP)),
        (Path("pipe"), "Not a regular file"),
    ]


@pytest.mark.parametrize(("method", "denied_path"), [("iterdir", "farm/barn"), ("open", "farm/barn/2.jpg")])
def test_permission_error_is_reported_as_unreadable(method, denied_path, monkeypatch):
    write_file("farm/1.jpg")
    write_file("farm/barn/2.jpg")
    original_method = getattr(Path, method)

    # Permission bits do not apply to root, which runs the tests in a container.
    def deny_access(path, *arguments):
        if path == Path(denied_path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_method(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Path, method, deny_access)
        listing = list_images("farm")
    assert [file.image_id for file in listing.files] == ["farm/1.jpg"]
    assert listing.unreadable_paths == [(Path(denied_path), "Permission denied")]
