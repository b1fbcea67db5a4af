"""Background maintenance in a server: load every collection's index, and rebuild it as it goes stale."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from segsearch.core.concurrency import RETRY_DELAY_SECONDS, PeriodicTask
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.errors import NotFound, Unavailable
from segsearch.index.base import DELETED_VECTOR_TTL_SECONDS, Index, IndexBuilder, IndexStore
from segsearch.index.cache import IndexCache
from segsearch.index.faiss_index import FaissIndex, SignatureIndex

log = logging.getLogger(__name__)

MAINTENANCE_INTERVAL_SECONDS = 2.0
MAX_RETRY_DELAY_SECONDS = 900.0
"""The delay after a failed build starts at `RETRY_DELAY_SECONDS`, and doubles up to this."""
MIN_PENDING_CHANGES = 200
"""The minimum number of changes that triggers a rebuild while images are being added."""
MAX_PENDING_CHANGES = 20_000
"""The number of changes that always triggers a rebuild of a `FaissIndex`, which scans them exhaustively."""
MAX_PENDING_SIGNATURES = 3000
"""An exact scan of this many signatures takes about as long as probing the sub-nodes."""
MAX_IN_PROCESS_BUILD_SIZE = 300
"""Up to this many (image, concept) pairs, a build costs less CPU time than starting a subprocess."""


def should_rebuild(index: Index, *, is_idle: bool, now: float) -> bool:
    """Return whether `index` is due for a rebuild at Unix time `now`. `is_idle` means no recent writes."""
    pending_count, image_count = index.version - index.built_version, index.built_image_count
    if is_idle and index.taught != index.built_revisions:
        return True
    if not isinstance(index, FaissIndex):
        # Redis Cluster adds and deletes in place, so only the sub-nodes' centroids go stale.
        return pending_count >= max(image_count, 1 if is_idle else MIN_PENDING_CHANGES)
    if index.has_deleted_vectors and now > index.built_time + DELETED_VECTOR_TTL_SECONDS:
        return True
    if isinstance(index, SignatureIndex):
        return pending_count >= max(MAX_PENDING_SIGNATURES, 0 if is_idle else image_count // 10)
    threshold = max(image_count // 10, 1) if is_idle else max(image_count, MIN_PENDING_CHANGES)
    return pending_count >= min(threshold, MAX_PENDING_CHANGES)


@dataclass
class _CollectionState:
    last_version: int | None = None
    next_load_time: float = 0
    next_build_time: float = 0
    build_delay_seconds: float = 0


class IndexMaintenance:
    """Small indexes are built on the maintenance thread. Large ones are built one at a time, by the cache's
    builder on a second thread, so that neither kind waits for the other."""

    def __init__(self, repositories: Repositories, index_store: IndexStore, index_cache: IndexCache) -> None:
        self._repositories = repositories
        self._index_store = index_store
        self._index_cache = index_cache
        self._states: dict[str, _CollectionState] = {}
        self._build_thread = threading.Thread()
        self._task = PeriodicTask("maintain the indexes", self.maintain_indexes, MAINTENANCE_INTERVAL_SECONDS)

    def start(self) -> None:
        self._index_cache.unready_reason = "The indexes are loading. Retry shortly."
        self._task.start()

    def close(self) -> None:
        self._task.close()

    def maintain_indexes(self) -> None:
        """Run one maintenance cycle."""
        collections = self._repositories.collections.list_all()
        self._index_cache.evict_all_except(collections)
        self._states = {c.id: self._states.get(c.id) or _CollectionState() for c in collections}
        indexes, failure_count = [], 0
        for collection in collections:
            with suppress(NotFound):  # The collection has just been deleted.
                if index := self._try_load_index(collection):
                    indexes.append((collection, index))
                failure_count += index is None
        self._index_cache.unready_reason = (
            f"{failure_count} of {len(collections)} indexes failed to load. The log has the cause."
            if failure_count
            else None
        )
        # The index with the most pending changes gains the most from a rebuild, so it goes first.
        indexes.sort(key=lambda pair: pair[1].built_version - pair[1].version)
        # Thousands of small builds must not delay the next cycle.
        deadline = time.monotonic() + MAINTENANCE_INTERVAL_SECONDS
        for collection, _ in indexes:
            if not self._task.is_closed:
                self._maintain_collection(collection, deadline)
        self._index_store.delete_stale_indexes()

    def _try_load_index(self, collection: Collection) -> Index | None:
        state = self._states[collection.id]
        if time.monotonic() < state.next_load_time:
            return None
        try:
            return self._index_cache.get_index(collection)
        except NotFound:
            raise
        except Unavailable:
            return None  # The database is down, so the next cycle retries.
        except Exception:
            log.exception("Could not load the index of collection %r.", collection.name)
            state.next_load_time = time.monotonic() + RETRY_DELAY_SECONDS
            return None

    def _maintain_collection(self, collection: Collection, small_build_deadline: float) -> None:
        state, index_cache = self._states[collection.id], self._index_cache
        is_idle, state.last_version = state.last_version == collection.version, collection.version
        if time.monotonic() < state.next_build_time or index_cache.is_building(collection):
            return
        is_due = partial(should_rebuild, is_idle=is_idle, now=time.time())

        def rebuild_index(keep_tree: bool, builder: IndexBuilder | None = None) -> None:
            with self._back_off_on_error(collection, state):
                index_cache.rebuild_index(collection, keep_tree=keep_tree, builder=builder)
                state.build_delay_seconds = 0

        with self._back_off_on_error(collection, state):
            index_cache.rebuild_signature_indexes(collection, is_due)
            index = index_cache.get_index(collection)
            if index.tree_id == collection.tree and not is_due(index):
                return
            keep_tree = collection.tree not in (None, index.tree_id)
            if sum(map(len, index.keys_by_concept.values())) <= MAX_IN_PROCESS_BUILD_SIZE:
                if time.monotonic() < small_build_deadline:
                    rebuild_index(keep_tree, self._index_store)
            elif not self._build_thread.is_alive():
                self._build_thread = threading.Thread(target=rebuild_index, args=[keep_tree], daemon=True)
                self._build_thread.start()

    @contextmanager
    def _back_off_on_error(self, collection: Collection, state: _CollectionState) -> Iterator[None]:
        try:
            yield
        except NotFound:
            pass  # The collection has just been deleted or reindexed.
        except Exception:
            delay_seconds = min(2 * state.build_delay_seconds or RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS)
            state.build_delay_seconds, state.next_build_time = delay_seconds, time.monotonic() + delay_seconds
            if not self._task.is_closed:
                message = "Could not rebuild the index of collection %r. Retrying in %d s."
                log.exception(message, collection.name, delay_seconds)
