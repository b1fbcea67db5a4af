"""Construction of the in-process components, and of the default single-process deployment."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

from threadpoolctl import threadpool_limits

from segsearch.bootstrap.database import open_repositories
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.errors import InvalidRequest, Unavailable
from segsearch.index.base import IndexStore
from segsearch.index.cache import IndexCache
from segsearch.index.maintenance import IndexMaintenance
from segsearch.index.snapshots import adopt_snapshots
from segsearch.index.subprocess_builder import SubprocessBuilder, create_index_store
from segsearch.inference.local import LocalInference
from segsearch.search.local import LocalSearch
from segsearch.services.container import Services
from segsearch.services.sessions import MemorySessionStore
from segsearch.settings import Settings


def open_index_store(settings: Settings, repositories: Repositories) -> closing[IndexStore]:
    """Open the configured index backend. Its `build_index` runs in this process."""
    return closing(create_index_store(repositories, _prepare_index_location(settings, repositories)))


def _prepare_index_location(settings: Settings, repositories: Repositories) -> str:
    url = urlsplit(repositories.database.url)
    if settings.cluster_url:
        if not url.scheme.startswith("postgres"):
            raise InvalidRequest("SEGSEARCH_CLUSTER_URL requires a Postgres SEGSEARCH_DATABASE_URL.")
        return settings.cluster_url
    settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    if settings.database_url is None:
        return str(settings.data.absolute() / "index")
    # Several databases can share a data directory. Their credentials and options may change.
    address = url.netloc.rpartition("@")[2] + url.path
    directory = settings.data.absolute() / f"index-{hashlib.sha256(address.encode()).hexdigest()[:8]}"
    adopt_snapshots(
        repositories, directory, set(directory.parent.glob("index-" + "[0-9a-f]" * 8)) - {directory}
    )
    return str(directory)


@contextmanager
def open_local_search(
    settings: Settings, repositories: Repositories, *, run_maintenance: bool
) -> Iterator[LocalSearch]:
    """Open in-process search.

    `run_maintenance` is for a server, which owns its process: it preloads the indexes, rebuilds them in the
    background and in subprocesses, and limits BLAS threads.
    """
    location = _prepare_index_location(settings, repositories)
    with ExitStack() as stack:
        store = stack.enter_context(closing(create_index_store(repositories, location)))
        if not run_maintenance:
            yield LocalSearch(IndexCache(repositories, store, store), repositories)
            with suppress(Unavailable):
                store.delete_stale_indexes()
            return
        # Search multiplies small matrices, for which a busy-waiting BLAS thread pool only wastes CPU time.
        stack.enter_context(threadpool_limits(1, "blas"))
        builder = stack.enter_context(closing(SubprocessBuilder(repositories.database.url, location)))
        index_cache = IndexCache(repositories, store, builder)
        stack.enter_context(closing(IndexMaintenance(repositories, store, index_cache))).start()
        store.start()
        yield LocalSearch(index_cache, repositories)


def create_local_inference(settings: Settings) -> LocalInference:
    return LocalInference(settings.device, settings.cores, settings.weights)


@contextmanager
def open_embedded_services(settings: Settings, *, serving: bool = False) -> Iterator[Services]:
    """Open all services in one process. The model is preloaded if `serving`, and otherwise loaded lazily."""
    with (
        open_repositories(settings) as repositories,
        open_local_search(settings, repositories, run_maintenance=serving) as search,
    ):
        inference = create_local_inference(settings)
        if serving:
            inference.warm_up(repositories.collections.get(DEFAULT_COLLECTION).model)
        sessions = MemorySessionStore(settings.max_sessions, settings.session_seconds)
        with closing(Services(settings, repositories, inference, sessions, search)) as services:
            if serving:
                services.signature_service.start()
            yield services
