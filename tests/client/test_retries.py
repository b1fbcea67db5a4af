"""The HTTP client against a service that fails, restarts or stalls."""

import json
import signal
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import segsearch
from tests.support.embedded import EmbeddedDeployment
from tests.support.processes import SEGSEARCH, Process, wait_until
from tests.support.sample_images import make_jpeg

PROBLEM = {"title": "", "status": 503, "code": "unavailable", "detail": "Overloaded."}
EMPTY_PAGE = {"items": [], "total": 0, "next_cursor": None}


@contextmanager
def serve_responses(get_response):
    """Yield the URL of a server that replies with `get_response(method)`, or disconnects if that is None."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            if response := get_response(self.command):
                self.send_response(response[0])
                self.end_headers()
                self.wfile.write(json.dumps(response[1]).encode())

        do_GET = do_POST = do_DELETE = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_overload_gateway_errors_and_disconnects_are_retried():
    responses = [(503, PROBLEM), (502, "Bad Gateway"), None, (200, EMPTY_PAGE)]
    with serve_responses(lambda _: responses.pop(0)) as url, segsearch.connect(url) as client:
        assert (client.list_images().total, responses) == (0, [])


def test_last_error_is_raised_after_retry_seconds():
    with (
        serve_responses(lambda _: (503, PROBLEM)) as url,
        segsearch.connect(url, retry_seconds=0.5) as client,
        pytest.raises(segsearch.Unavailable, match="Overloaded"),
    ):
        client.list_images()


def test_delete_whose_response_was_lost_succeeds():
    responses = [None, (404, PROBLEM | {"status": 404, "code": "not_found"})]
    with serve_responses(lambda _: responses.pop(0)) as url, segsearch.connect(url) as client:
        client.delete_image("a")
    assert responses == []


def test_sign_in_page_raises_unavailable():
    with (
        serve_responses(lambda _: (200, "<html>")) as url,
        segsearch.connect(url) as client,
        pytest.raises(segsearch.Unavailable, match="not from segsearch"),
    ):
        client.list_images()


def write_distinct_images(directory, count):
    directory.mkdir()
    for trim in range(count):
        (directory / f"{trim}.jpg").write_bytes(make_jpeg("cat", trim))
    return directory


def test_add_command_exits_on_sigint_while_service_stalls(tmp_path):
    stalled, released = threading.Event(), threading.Event()

    def get_response(_):
        if len(requests) < 3:  # The requests that plan the import.
            requests.append(None)
            return 200, EMPTY_PAGE
        stalled.set()
        released.wait()
        return None

    requests, directory = [], write_distinct_images(tmp_path / "images", 3)
    with serve_responses(get_response) as url:
        process = Process(
            [SEGSEARCH, "add", directory, "--url", url],
            {},
            tmp_path / "log",
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        ).start()
        try:
            process.wait_until(stalled.is_set)
            process.popen.send_signal(signal.SIGINT)
            assert process.popen.wait(30) == 130
        finally:
            released.set()
            process.kill()


def test_add_command_continues_after_server_restart(tmp_path):
    directory = write_distinct_images(tmp_path / "images", 24)
    with EmbeddedDeployment(tmp_path / "server") as server, segsearch.connect(server.url) as client:
        process = Process([SEGSEARCH, "add", directory, "--url", server.url], {}, tmp_path / "log").start()
        wait_until(lambda: client.list_images().total)
        assert client.list_images().total < 24
        server.restart()
        assert (process.popen.wait(120), client.list_images().total) == (0, 24)
