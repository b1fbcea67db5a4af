"""Fixtures that run each API test against both deployments, in a separate collection."""

import secrets

import pytest

from tests.support import sample_images
from tests.support.api_client import ApiClient, assert_ok, open_empty_collection
from tests.support.embedded import EmbeddedDeployment
from tests.support.services import DistributedDeployment

ENVIRONMENT_VARIABLES = {
    "SEGSEARCH_CORS_ORIGINS": "https://shop.example, https://Slash.example/",
    "SEGSEARCH_MAX_FILE_BYTES": 4_000_000,
}


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    with EmbeddedDeployment(
        tmp_path_factory.mktemp("embedded"), variables=ENVIRONMENT_VARIABLES
    ) as deployment:
        deployment.key = deployment.run("keys", "create", "--scope", "admin").stdout.strip()
        yield deployment


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    with DistributedDeployment(
        tmp_path_factory.mktemp("services"), variables=ENVIRONMENT_VARIABLES
    ) as deployment:
        yield deployment


@pytest.fixture(scope="session", params=["embedded", "services"])
def deployment(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def create_collection():
    clients = []

    def create_collection(deployment, image_ids=()):
        clients.append(api := ApiClient(deployment.url, deployment.key, name := secrets.token_hex(6)))
        assert_ok(api.post("/collections", json={"name": name}))
        for index, image_id in enumerate(image_ids):
            assert_ok(
                api.add_image(image_id, metadata={"shop": ["north", "south"][index % 2], "price": index})
            )
        return api

    yield create_collection
    for client in clients:
        client.close()


@pytest.fixture
def api(deployment):
    with open_empty_collection(deployment.url, deployment.key) as api:
        yield api


@pytest.fixture(scope="session")
def sample_api(deployment, create_collection):
    """A client for a collection of the sample images. Tests must not modify the collection."""
    return create_collection(deployment, sample_images.NAMES)
