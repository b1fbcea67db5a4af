import os

import pytest
from hypothesis import settings

from tests.support.postgres import Postgres

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

DIRECTORIES_BY_DURATION = [
    "evaluation",
    "distributed",
    "search",
    "api",
    "cli",
    "client",
    "web",
    "openapi",
    "training",
    "vision",
    "imaging",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group tests by directory, slowest first. Each group shares servers and data in one xdist worker."""
    ranks = {directory: rank for rank, directory in enumerate(DIRECTORIES_BY_DURATION)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.fixture(scope="session", autouse=True)
def _clean_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SEGSEARCH_")]:
            patch.delenv(name)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    """Postgres with fsync off: tests create many databases, and none needs durability on power loss."""
    with Postgres(tmp_path_factory.mktemp("postgres"), options=["-c", "fsync=off"]) as server:
        yield server
