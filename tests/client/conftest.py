"""The `client` fixture runs each test against a data directory and against a URL."""

import secrets
from contextlib import closing

import pytest

import segsearch
from tests.support.embedded import EmbeddedDeployment


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with EmbeddedDeployment(tmp_path_factory.mktemp("client")) as server:
        yield server


@pytest.fixture(scope="package", params=["directory", "url"])
def location(request, server):
    return server.data if request.param == "directory" else server.url


@pytest.fixture
def client(location):
    with closing(segsearch.connect(location, collection=secrets.token_hex(6))) as client:
        client.create_collection(client.collection)
        yield client
        client.delete_collection(client.collection)
