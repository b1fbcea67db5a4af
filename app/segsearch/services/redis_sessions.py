"""Session store in Redis, shared by all gateways."""

import time
from collections.abc import Callable
from typing import cast

from redis import Redis

from segsearch.core import serialisation
from segsearch.errors import Unavailable
from segsearch.redis_client import translate_redis_errors
from segsearch.services.sessions import Session

SESSION_KEY_PREFIX = "segsearch:session:v2:"
"""Increment the version in a release that changes the fields of `Session`. Older sessions then get 404."""
SESSION_INDEX_KEY = "segsearch:sessions"
MAX_UPDATE_ATTEMPTS = 100

_PUT_SCRIPT = """
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
redis.call('ZADD', KEYS[2], ARGV[3], KEYS[1])
redis.call('EXPIRE', KEYS[2], ARGV[2])
redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, ARGV[3] - ARGV[2])
for _ = ARGV[4] + 1, redis.call('ZCARD', KEYS[2]) do redis.call('DEL', redis.call('ZPOPMIN', KEYS[2])[1]) end
"""
_COMPARE_AND_SWAP_SCRIPT = """
return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('SET', KEYS[1], ARGV[2], 'KEEPTTL')
"""


class RedisSessionStore:
    def __init__(self, redis: Redis, max_sessions: int, ttl_seconds: int) -> None:
        self._redis = redis
        self._max_sessions = max_sessions
        self._ttl_seconds = ttl_seconds
        self._put_script = redis.register_script(_PUT_SCRIPT)
        self._compare_and_swap = redis.register_script(_COMPARE_AND_SWAP_SCRIPT)

    def put_session(self, session_id: str, session: Session) -> None:
        with translate_redis_errors():
            self._put_script(
                [SESSION_KEY_PREFIX + session_id, SESSION_INDEX_KEY],
                [serialisation.encode(session), self._ttl_seconds, time.time(), self._max_sessions],
            )

    def update_session(
        self, session_id: str, transform: Callable[[Session], Session]
    ) -> tuple[Session, Session] | None:
        key = SESSION_KEY_PREFIX + session_id
        with translate_redis_errors():
            for _ in range(MAX_UPDATE_ATTEMPTS):
                if not (old_data := cast(bytes | None, self._redis.get(key))):
                    return None
                previous = serialisation.decode(old_data, Session)
                new_data = serialisation.encode(current := transform(previous))
                if new_data == old_data or self._compare_and_swap([key], [old_data, new_data]):
                    return previous, current
        raise Unavailable(f"Session update conflicted with {MAX_UPDATE_ATTEMPTS} concurrent updates.")
