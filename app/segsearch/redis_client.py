"""Redis client. Redis stores only disposable data: jobs, sessions and rate-limit counters."""

from collections.abc import Iterator
from contextlib import contextmanager

from redis import Redis, RedisError, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from segsearch.errors import InvalidRequest, Unavailable

CONNECT_TIMEOUT_SECONDS = 2
COMMAND_TIMEOUT_SECONDS = 5
BLOCK_TIMEOUT_SECONDS = 1
"""Timeout of blocking commands. It must be well below `COMMAND_TIMEOUT_SECONDS`."""


def connect_redis(url: str) -> Redis:
    """Return a client that does not retry, because a failed command may have taken effect."""
    try:
        return Redis.from_url(
            url,
            protocol=2,
            socket_timeout=COMMAND_TIMEOUT_SECONDS,
            socket_connect_timeout=CONNECT_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            driver_info=None,  # Sending the client version slows every new connection.
            max_connections=1000,
        )
    except ValueError as error:
        raise InvalidRequest(f"SEGSEARCH_REDIS_URL is invalid: {error}") from None


def describe_redis_error(error: RedisError) -> str:
    """Return the cause of `error` without the server's address, which API callers must not see."""
    match error:
        case exceptions.OutOfMemoryError():
            return "Redis has reached its maxmemory limit. Raise it, or lower SEGSEARCH_MAX_SESSIONS."
        case exceptions.ClusterCrossSlotError() | exceptions.ClusterDownError() | exceptions.AskError():
            return "SEGSEARCH_REDIS_URL is a Redis Cluster node. The queue requires a standalone Redis."
        case exceptions.AuthenticationError():
            return "Redis authentication failed. Check SEGSEARCH_REDIS_URL and SEGSEARCH_REDIS_PASSWORD."
        case exceptions.TimeoutError():
            return f"Redis did not respond within {COMMAND_TIMEOUT_SECONDS} s."
        case exceptions.ConnectionError():
            return f"Connection to Redis failed ({type(error).__name__})."
    return f"Redis rejected a command ({type(error).__name__})."


@contextmanager
def translate_redis_errors() -> Iterator[None]:
    """Convert `RedisError` to `Unavailable`."""
    try:
        yield
    except RedisError as error:
        raise Unavailable(describe_redis_error(error)) from error
