import pytest

from tests.support.api_client import ApiClient
from tests.support.embedded import EmbeddedDeployment


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with EmbeddedDeployment(tmp_path_factory.mktemp("clients")) as server:
        server.key = server.run("keys", "create", "--scope", "admin", "--rate-limit", 10**6).stdout.strip()
        yield server


@pytest.fixture(scope="package")
def api(server):
    with ApiClient(server.url, server.key) as api:
        yield api
