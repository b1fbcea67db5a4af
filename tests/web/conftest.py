"""Browser fixtures. `open_page` also asserts that the console logged no unexpected error."""

import pytest

from tests.support import sample_images
from tests.support.api_client import ApiClient, assert_ok, open_empty_collection
from tests.support.browser import launch_chromium
from tests.support.embedded import EmbeddedDeployment
from tests.web.page_object import PageObject


@pytest.fixture(scope="package")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """A server with no API key and the sample images in its default collection. Tests must not modify it."""
    variables = {"SEGSEARCH_MODEL": "dinov2-small"}
    with (
        EmbeddedDeployment(tmp_path_factory.mktemp("web"), variables=variables) as server,
        ApiClient(server.url) as api,
    ):
        for price, name in enumerate(sample_images.NAMES):
            assert_ok(api.add_image(name, metadata={"price": price}))
        yield server


@pytest.fixture
def api(server):
    """A client for an empty collection. `api.page_url` is the collection's URL in the web UI."""
    with open_empty_collection(server.url) as api:
        api.page_url = f"{server.url}/?collection={api.collection_name}"
        yield api


@pytest.fixture
def open_page(browser):
    page_objects = []

    def open_page(url, **page_options):
        # Without a GPU, animations would take most of the tests' time.
        page_objects.append(ui := PageObject(browser.new_page(reduced_motion="reduce", **page_options)))
        ui.response = ui.page.goto(url)
        return ui

    yield open_page
    for ui in page_objects:
        ui.page.close()
        assert not ui.unexpected_errors
