"""Conformance tests for both implementations of `SessionStore`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest

from segsearch.errors import Unavailable
from segsearch.redis_client import connect_redis
from segsearch.services.query_planner import QueryVectors
from segsearch.services.redis_sessions import RedisSessionStore
from segsearch.services.sessions import MemorySessionStore, Session
from tests.support.processes import wait_until


@pytest.fixture(params=["memory", "redis"])
def create_store(request):
    if request.param == "memory":
        yield MemorySessionStore
    else:
        with connect_redis(request.getfixturevalue("redis").url) as connection:
            yield partial(RedisSessionStore, connection)


def make_session(query_image_key=None):
    image = np.array([-128, 0, 127], np.int8)
    return Session(
        "collection", "model", QueryVectors(image, candidates=(("cat", image[::-1]),), key=query_image_key)
    )


def read_session(session_store, session_id):
    return session_store.update_session(session_id, lambda session: session)


def test_session_round_trips_on_repeated_reads(create_store):
    session_store = create_store(10, 600)
    session_store.put_session("one", expected := make_session(7))
    for actual in read_session(session_store, "one") + read_session(session_store, "one"):
        np.testing.assert_equal(asdict(actual), asdict(expected))
        assert actual.vectors.image.dtype == np.int8


def test_concurrent_updates_are_atomic_and_do_not_extend_ttl(create_store):
    session_store = create_store(10, 2)
    session_store.put_session("one", make_session(0))

    def increment_key(_=None):
        return session_store.update_session("one", lambda session: make_session(session.vectors.key + 1))

    with ThreadPoolExecutor(4) as pool:
        keys = [(old.vectors.key, new.vectors.key) for old, new in pool.map(increment_key, range(20))]
    assert sorted(keys) == [(key, key + 1) for key in range(20)]
    wait_until(lambda: increment_key() is None)


@pytest.mark.parametrize("session_id", ["", "on", "*", "one\0", "é" * 500])
def test_unknown_session_id_returns_none(create_store, session_id):
    session_store = create_store(10, 600)
    session_store.put_session("one", make_session())
    assert read_session(session_store, session_id) is None


def test_reads_do_not_extend_ttl(create_store):
    session_store = create_store(10, 1)
    session_store.put_session("one", make_session())
    assert wait_until(lambda: read_session(session_store, "one") is None)


def test_oldest_sessions_are_evicted_at_capacity(create_store):
    session_store = create_store(3, 600)
    for session_id in "edcba":
        session_store.put_session(session_id, make_session())
    assert [session_id for session_id in "edcba" if read_session(session_store, session_id)] == [*"cba"]


def test_capacity_is_enforced_under_concurrent_puts(create_store):
    session_store, session_ids = create_store(20, 600), [str(index) for index in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda session_id: session_store.put_session(session_id, make_session()), session_ids))
    assert sum(read_session(session_store, session_id) is not None for session_id in session_ids) == 20


def test_read_raises_unavailable_when_redis_is_down(redis):
    session_store = RedisSessionStore(connect_redis(redis.url), 10, 600)
    redis.kill()
    with pytest.raises(Unavailable):
        read_session(session_store, "one")


def test_update_that_always_conflicts_raises_unavailable(redis):
    session_store = RedisSessionStore(redis.client, 10, 600)
    session_store.put_session("one", make_session(0))

    def overwrite_and_transform(session):
        session_store.put_session("one", make_session(session.vectors.key + 1))
        return make_session(-1)

    with pytest.raises(Unavailable, match="concurrent updates"):
        session_store.update_session("one", overwrite_and_transform)
