import pytest

from tests.support.redis import Redis


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server
