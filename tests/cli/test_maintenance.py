import json

from tests.support import sample_images
from tests.support.api_client import ApiClient, assert_ok, get_result_ids
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import run_segsearch

IMAGE_NAMES = ["cat", "astronaut", "astronaut-and-cat"]


def test_live_backup_restored_to_postgres_returns_same_results(tmp_path, postgres):
    image_directory = sample_images.write_images(tmp_path / "photos", IMAGE_NAMES)
    search_arguments = "search", image_directory / "cat.jpg", "--json"
    with EmbeddedDeployment(tmp_path / "live") as server:
        server.run("add", image_directory)
        server.run("tree", "--tune")
        server.run("backup", tmp_path / "backup")
        expected = json.loads(server.run(*search_arguments).stdout)["results"]
        assert "--force" in server.run("backup", tmp_path / "backup", check=False).stderr

    variables = {"SEGSEARCH_DATABASE_URL": postgres.create_database(), "SEGSEARCH_DATA": tmp_path / "cache"}
    assert "Restored 3 images" in run_segsearch("restore", tmp_path / "backup", variables=variables).stderr
    assert json.loads(run_segsearch(*search_arguments, variables=variables).stdout)["results"] == expected


def test_model_change_requires_reindex_and_applies_to_running_server(tmp_path):
    with EmbeddedDeployment(tmp_path) as server, ApiClient(server.url) as api:
        for name in IMAGE_NAMES:
            assert_ok(api.add_image(name))
        serve_process = server.run("serve", "--port", "0", "--model", "resnet50", check=False)
        assert (serve_process.returncode, "reindex --model resnet50" in serve_process.stderr) == (1, True)

        server.run("reindex", "--model", "resnet50")

        assert assert_ok(api.get("/collections"))["items"] == [
            {"name": "default", "model": "resnet50", "images": 3}
        ]
        assert_ok(api.add_image("another cat", sample_images.make_jpeg("cat", 8)))
        assert_ok(api.post("/tree/rebuild"))
        assert get_result_ids(api.search(sample_images.make_jpeg("cat"), strict=True)) == [
            "cat",
            "another cat",
            "astronaut-and-cat",
        ]
