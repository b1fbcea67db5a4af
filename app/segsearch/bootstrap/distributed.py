"""Construction of the gateway and the search service. Each can run as any number of replicas."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from cachetools.func import ttl_cache
from fastapi import FastAPI
from limits.storage import RedisStorage
from prometheus_client import CollectorRegistry, Gauge
from redis import RedisError
from tenacity import Retrying, retry_if_exception_type, wait_fixed

from segsearch.api.app import create_app
from segsearch.api.search_rpc import create_search_app
from segsearch.bootstrap.database import open_repositories
from segsearch.db.repositories import Repositories
from segsearch.errors import Unavailable
from segsearch.inference.job_queue import JOB_STREAMS, JobQueue
from segsearch.inference.remote import QueueInference
from segsearch.redis_client import connect_redis, translate_redis_errors
from segsearch.search.remote import RemoteSearch
from segsearch.services.container import Services
from segsearch.services.redis_sessions import RedisSessionStore
from segsearch.settings import Settings

log = logging.getLogger(__name__)


class _RateLimitStorage(RedisStorage):
    """Raises `Unavailable` with the cause from the methods that a fixed-window limiter calls."""

    incr = translate_redis_errors()(RedisStorage.incr)
    get = translate_redis_errors()(RedisStorage.get)
    get_expiry = translate_redis_errors()(RedisStorage.get_expiry)


@contextmanager
def wait_for_repositories(settings: Settings) -> Iterator[Repositories]:
    """Open the shared database, retrying every second until it is available."""
    settings.get_required("database_url")
    retrying = Retrying(
        retry=retry_if_exception_type(Unavailable),
        wait=wait_fixed(1),
        before_sleep=lambda _: log.info("Waiting for the database."),
    )
    with ExitStack() as stack:
        yield retrying(lambda: stack.enter_context(open_repositories(settings)))


@contextmanager
def open_gateway_app(settings: Settings) -> Iterator[FastAPI]:
    """Open the public API for a stateless process that loads no model."""
    redis = connect_redis(settings.get_required("redis_url"))
    search = RemoteSearch(settings.get_required("search_url"), settings.get_required("service_token"))
    with wait_for_repositories(settings) as repositories, closing(redis), closing(search):
        queue = JobQueue(redis)
        inference = QueueInference(queue, settings.max_queue, settings.job_seconds)
        sessions = RedisSessionStore(redis, settings.max_sessions, settings.session_seconds)
        rate_limit_storage = _RateLimitStorage("redis://", redis.connection_pool, key_prefix="segsearch:rate")
        with closing(Services(settings, repositories, inference, sessions, search)) as services:
            services.signature_service.start()
            yield create_app(services, rate_limit_storage, _create_queue_metrics(queue))


@contextmanager
def open_search_app(settings: Settings) -> Iterator[FastAPI]:
    # Imported lazily, so that a gateway loads neither FAISS nor ONNX Runtime.
    from segsearch.bootstrap.embedded import open_local_search

    token = settings.get_required("service_token")
    with (
        wait_for_repositories(settings) as repositories,
        open_local_search(settings, repositories, run_maintenance=True) as search,
    ):
        yield create_search_app(search, token)


def _create_queue_metrics(queue: JobQueue) -> CollectorRegistry:
    # Both gauges of a scrape share one call, so a stalled Redis costs a single timeout.
    @ttl_cache(maxsize=1, ttl=0.1)
    def get_lengths() -> Sequence[float]:
        try:
            return [queue.get_length(stream) for stream in JOB_STREAMS]
        except RedisError:
            return math.nan, math.nan

    registry = CollectorRegistry()
    gauge = Gauge("segsearch_queue_length", "Jobs that are queued or running.", ["queue"], registry=registry)
    gauge.labels("urgent").set_function(lambda: get_lengths()[0])
    gauge.labels("bulk").set_function(lambda: get_lengths()[1])
    return registry
