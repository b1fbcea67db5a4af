import json
import secrets
import subprocess
import sys
from io import BytesIO

import httpx
import pytest
from PIL import ExifTags, Image

import segsearch
from segsearch.client.base import Client
from tests.support.sample_images import load_image, make_jpeg, write_images

NAMES = ["cat", "astronaut-and-cat", "cat-and-motorcycle", "coffee"]


@pytest.fixture(scope="module")
def sample_client(location):
    """A client for a collection that holds `NAMES`. Tests must leave it unchanged."""
    with segsearch.connect(location, collection=secrets.token_hex(6)) as client:
        client.create_collection(client.collection)
        client.add_images(
            {"image": make_jpeg(name), "image_id": name, "metadata": {"price": price, "tags": [name]}}
            for price, name in enumerate(NAMES)
        )
        yield client


def get_ids(results):
    return [result.image_id for result in results]


def test_add_image_accepts_path_bytes_file_and_pillow_image(client, tmp_path):
    path = write_images(tmp_path, ["cat"]) / "cat.jpg"
    outcomes = [
        client.add_image(image) for image in (path, str(path), make_jpeg("cat"), BytesIO(make_jpeg("cat")))
    ]
    assert [outcome.status for outcome in outcomes] == ["added", "unchanged", "unchanged", "unchanged"]

    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    load_image("cat").save(path, exif=exif)
    rotated = Image.open(path)
    for image in rotated, rotated.convert("CMYK"):
        added = client.add_image(image)
        assert ((added.height, added.width), added.concepts[0]) == (rotated.size, "cat")


def test_image_round_trips_through_get_update_list_and_delete(client):
    image_id = "a//b c?#%é/../.jpg"
    added = client.add_image(make_jpeg("cat"), image_id, {"price": 1, "shop": "north"})
    assert client.update_image(image_id, {"price": None, "size": 2}).metadata == {"shop": "north", "size": 2}
    [listed] = client.iter_images(sha256=[added.sha256, "0" * 64])
    assert listed == client.get_image(image_id)
    assert listed.concepts == added.concepts
    assert max(Image.open(BytesIO(client.get_thumbnail(image_id))).size) == 320
    assert client.get_thumbnail(image_id, large=True) == client.create_preview(make_jpeg("cat"))

    client.delete_image(image_id)
    assert client.list_images().total == 0


def test_add_images_returns_error_for_invalid_file_only(client, tmp_path):
    outcomes = client.add_images([b"text", tmp_path / "missing.jpg", make_jpeg("cat")])
    assert [type(outcome).__name__ for outcome in outcomes] == ["NotAPhoto", "UnreadablePhoto", "AddedImage"]


def test_query_session_confirms_pages_and_takes_feedback(sample_client):
    session = sample_client.create_query(make_jpeg("cat"))
    assert session.candidates[0].concept == "cat"
    page = session.confirm(concepts=["cat"], limit=1)
    assert get_ids(page.results) == ["cat"]
    assert sorted(get_ids(page.iter_results())) == sorted(NAMES[:3])

    page = session.give_feedback(irrelevant=["astronaut-and-cat"])
    assert get_ids(page.iter_results()) == ["cat", "cat-and-motorcycle"]
    assert get_ids(session.confirm(concepts=["cat"], filter={"price": {"lt": 1}}).results) == ["cat"]


def test_search_images_takes_file_stored_id_box_or_concepts(sample_client):
    search = sample_client.search_images
    assert len(list(search(BytesIO(make_jpeg("cat")), method="whole", limit=3).iter_results())) == len(NAMES)
    assert get_ids(search(image_id="astronaut-and-cat", box=(400, 0, 800, 400), limit=1).results) != [
        "coffee"
    ]
    assert get_ids(search(concepts=["cat"], exclude=["person"], filter={"price": [0, 1]}).results) == ["cat"]
    assert sample_client.suggest_tags(make_jpeg("coffee", 5), neighbours=1)[0].tag == "coffee"


def test_taught_concept_is_listed_until_deleted(client):
    client.add_image(make_jpeg("coffee"), "coffee")
    concept = client.teach_concept("Espresso", [{"image_id": "coffee", "box": [170, 15, 410, 300]}])
    assert (concept.concept, concept.images) == ("espresso", 1)
    assert "espresso" in client.add_image(make_jpeg("coffee", 4), "later").concepts
    assert "espresso" in client.get_image("later").concepts

    client.delete_concept("espresso")
    assert not any(concept.taught for concept in client.list_concepts())


def test_tree_signatures_and_collections_are_readable(sample_client):
    sample_client.check_ready()
    assert sample_client.rebuild_tree() == sample_client.get_tree()
    assert sample_client.set_signatures() == sample_client.get_signatures()
    image_counts = {collection.name: collection.images for collection in sample_client.list_collections()}
    assert image_counts[sample_client.collection] == len(NAMES)


@pytest.mark.parametrize(
    ("call", "expected_code"),
    [
        (lambda client: client.get_image("absent"), "not_found"),
        (lambda client: client.get_image(".."), "invalid_request"),
        (lambda client: client.delete_image("absent"), "not_found"),
        (lambda client: client.add_image(make_jpeg("rocket"), "cat"), "conflict"),
        (lambda client: client.add_image(b"text"), "not_a_photo"),
        (lambda client: client.add_image("absent.jpg"), "unreadable_photo"),
        (lambda client: client.add_image(7), "invalid_request"),
        (lambda client: client.add_image(b"text", 17), "invalid_request"),
        (lambda client: client.list_images(sha256="ab"), "invalid_request"),
        (lambda _: segsearch.connect("localhost:8000"), "invalid_request"),
        (
            lambda client: client.add_image(make_jpeg("cat"), "new", {"price": float("nan")}),
            "invalid_request",
        ),
        (lambda client: client.update_image("cat", {"sizes": {1, 2}}), "invalid_request"),
        (lambda client: client.list_images(limit=0), "invalid_request"),
        (lambda client: client.create_query(), "invalid_request"),
        (lambda client: client.create_query(image_id="cat", box=(1, 2, 3)), "invalid_request"),
        (lambda client: client.search_images(concepts=["hors"]), "unknown_concept"),
        (lambda client: client.search_images(concept="cat"), "invalid_request"),
        (lambda client: client.search_images(concepts=["cat"], filter={"a": b""}), "invalid_request"),
        (lambda client: client.confirm_query("expired"), "not_found"),
        (lambda client: client.create_collection(client.collection), "conflict"),
    ],
)
def test_error_is_segsearch_error_with_problem_code(sample_client, call, expected_code):
    with pytest.raises(segsearch.SegsearchError) as error:
        call(sample_client)
    assert error.value.code == expected_code


def test_notebook_html_has_thumbnails_and_escaped_ids(client):
    client.add_image(make_jpeg("cat"), "<script>")
    html = client.search_images(concepts=["cat"])._repr_html_()
    assert ("data:image/jpeg;base64," in html, "&lt;script&gt;" in html, "<script>" in html) == (
        True,
        True,
        False,
    )


def test_client_has_method_for_every_api_operation(server):
    renamed = {
        "query": "create_query",
        "confirm": "confirm_query",
        "search": "search_images",
        "tag_photo": "suggest_tags",
        "preview": "create_preview",
        "get_readiness": "check_ready",
    }
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    operation_ids = {operation["operationId"] for path in paths.values() for operation in path.values()}
    missing = {name for name in operation_ids if not hasattr(Client, renamed.get(name, name))}
    assert missing == {"get_health", "get_metrics"}


def run_script(script, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)]))


def test_url_client_imports_no_server_library(server, tmp_path):
    script = """
import json, sys, segsearch
with segsearch.connect(sys.argv[1]) as client:
    client.add_directory(sys.argv[2])
    client.search_images(concepts=["cat"])
print(json.dumps(list(sys.modules)))
"""
    modules = run_script(script, server.url, write_images(tmp_path, ["cat"]))
    assert not {"sqlalchemy", "fastapi", "faiss", "onnxruntime"} & set(modules)


def test_embedded_client_leaves_process_settings_unchanged(tmp_path, monkeypatch):
    script = """
import gc, json, logging, os, signal, sys, warnings
import faiss, numpy, threadpoolctl
from PIL import ExifTags, Image, ImageFile
import segsearch

def get_state():
    return {
        "environment": {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"},
        "pillow": [Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES],
        "threads": sorted((i["filepath"], i["num_threads"]) for i in threadpoolctl.threadpool_info()),
        "warnings": [repr(f) for f in warnings.filters if "PIL" in repr(f) or f[2] in (Warning, UserWarning)],
        "other": repr([gc.isenabled(), logging.root.handlers, signal.getsignal(signal.SIGTERM)]),
    }

before = get_state()
with segsearch.connect(sys.argv[1]) as client:
    client.add_image(sys.argv[2])
    client.rebuild_tree()
    assert client.search_images(sys.argv[2]).results
    after = get_state()
after["threads"] = [pool for pool in after["threads"] if pool[0] in dict(before["threads"])]
print(json.dumps([before, after]))
"""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("SEGSEARCH_DATABASE_URL", "must be ignored")
    before, after = run_script(script, tmp_path / "data", write_images(tmp_path, ["cat"]) / "cat.jpg")
    assert after == before
