import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import pytest

import segsearch
from tests.support import sample_images
from tests.support.api_client import ApiClient, assert_ok, assert_problem, get_result_ids
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import run_segsearch, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = {"SEGSEARCH_MAX_IN_FLIGHT": 2, "SEGSEARCH_MAX_SESSIONS": 2, "SEGSEARCH_SESSION_SECONDS": 3}
    with EmbeddedDeployment(tmp_path_factory.mktemp("open"), variables=limits) as server:
        yield server


def send_incomplete_add(server, file_content):
    """Send all but the last byte of a POST /images request, and return the open socket."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60)
    request_headers = (
        "POST /images HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    )
    form_body = (
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        + file_content
        + b"\r\n--b--\r\n"
    )
    connection.sendall(f"{request_headers}Content-Length: {len(form_body)}\r\n\r\n".encode() + form_body[:-1])
    return connection


def test_serve_imports_directory_in_background_and_survives_kill(tmp_path):
    with (
        EmbeddedDeployment(tmp_path, sample_images.write_images(tmp_path / "Pictures")) as server,
        ApiClient(server.url) as api,
    ):
        wait_until(lambda: assert_ok(api.get("/images"))["total"] == len(sample_images.NAMES))
        assert_ok(api.add_image("acknowledged", sample_images.make_jpeg("cat", 4)))
        server.restart()
        assert get_result_ids(api.search(sample_images.make_jpeg("cat", 4), limit=2)) == [
            "acknowledged",
            "Pictures/cat.jpg",
        ]


def test_shutdown_completes_in_flight_request(tmp_path):
    with (
        EmbeddedDeployment(tmp_path) as server,
        send_incomplete_add(server, sample_images.make_jpeg("cat")) as connection,
    ):
        wait_until(lambda: "segsearch_requests_in_flight 2.0" in ApiClient(server.url).get("/metrics").text)
        server.server.popen.terminate()
        time.sleep(0.5)
        connection.sendall(b"\n")
        assert connection.recv(100).split()[1] == b"201"
        assert server.server.popen.wait(60) == 0


def test_keyless_server_rejects_other_hosts_and_origins(server):
    with ApiClient(server.url) as api:
        for headers in {"host": "rebound.example"}, {"origin": "https://other.example"}, {"origin": "null"}:
            for path in "/images", "/healthz":
                assert_problem(api.get(path, headers=headers), 403, "forbidden")
        for headers in {"host": "localhost:1"}, {"host": "[::1]:8000"}, {"origin": server.url}:
            assert_ok(api.get("/images", headers=headers))


def test_keyless_server_binds_only_to_loopback(tmp_path):
    process = run_segsearch("serve", "--host", "0.0.0.0", "--port", "0", "--data", tmp_path, check=False)
    assert (process.returncode, "keys create" in process.stderr) == (1, True)


def test_port_in_use_error_names_port_option(server):
    assert "--port" in server.run("serve", "--port", urlsplit(server.url).port, check=False).stderr


def test_incomplete_adds_do_not_block_adds_or_queries(server):
    with send_incomplete_add(server, b"x"), send_incomplete_add(server, b"x"), ApiClient(server.url) as api:
        wait_until(lambda: "segsearch_requests_in_flight 3.0" in api.get("/metrics").text)
        assert_ok(api.add_image("cat"))
        assert api.query(sample_images.make_jpeg("cat"))["candidates"]


def test_session_is_removed_by_expiry_or_eviction(server):
    with ApiClient(server.url) as api:
        oldest, _, newest = (api.query(sample_images.make_blank_png()) for _ in range(3))
        assert_ok(api.confirm(newest))
        assert_problem(api.confirm(oldest), 404, "not_found")
        wait_until(lambda: api.confirm(newest).status_code == 404, poll_interval=0.3)


def test_serve_does_not_import_torch_or_scikit_learn():
    script = (
        "import sys, segsearch.cli.main, segsearch.bootstrap.embedded, segsearch.api.app; print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "sklearn"} & set(modules.split())


def test_image_deleted_through_api_stays_deleted_until_file_changes_or_add(tmp_path):
    directory = sample_images.write_images(tmp_path / "pets", ["cat", "coffee", "rocket"])
    with (
        EmbeddedDeployment(tmp_path / "server", directory) as server,
        segsearch.connect(server.url) as client,
    ):

        def list_ids_after_import(import_count):
            wait_until(lambda: server.server.log.read_text().count(" unchanged, ") == import_count)
            return [image.image_id for image in client.iter_images()]

        assert len(list_ids_after_import(1)) == 3
        client.delete_image("pets/cat.jpg")
        client.delete_image("pets/coffee.jpg")
        (directory / "cat.jpg").rename(directory / "kitten.jpg")
        (directory / "coffee.jpg").write_bytes(sample_images.make_jpeg("coffee", 3))
        server.restart()
        assert list_ids_after_import(2) == ["pets/coffee.jpg", "pets/rocket.jpg"]
        assert server.run("add", directory).stdout.startswith("1 added")
