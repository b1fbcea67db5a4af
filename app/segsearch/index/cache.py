"""Cache of each collection's indexes, updated from the database before every use."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from segsearch.core.search_methods import SIGNATURES
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.errors import NotFound, Unavailable
from segsearch.index.base import Index, IndexBuilder, IndexStore
from segsearch.index.faiss_index import SignatureIndex

log = logging.getLogger(__name__)

UPDATE_TIMEOUT_SECONDS = 15.0
"""How long a search waits while another thread loads or updates the index."""


@dataclass
class _CacheEntry[T: Index]:
    index: T | None = None
    update_lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _CollectionIndexes:
    regions: _CacheEntry[Index] = field(default_factory=_CacheEntry)
    signatures: dict[str, _CacheEntry[SignatureIndex]] = field(default_factory=dict)
    build_lock: threading.Lock = field(default_factory=threading.Lock)


class IndexCache:
    def __init__(self, repositories: Repositories, index_store: IndexStore, builder: IndexBuilder) -> None:
        self._repositories = repositories
        self._index_store = index_store
        self._builder = builder
        self._indexes: dict[tuple[str, str], _CollectionIndexes] = {}
        self.unready_reason: str | None = None
        """Why searches may fail or wait for an index to load. `IndexMaintenance` sets it."""

    def check_ready(self) -> None:
        if self.unready_reason:
            raise Unavailable(self.unready_reason)

    def get_index(self, collection: Collection) -> Index:
        """Return the collection's region index at `collection.version` or later."""
        store = self._index_store
        return self._update_entry(
            self._get_indexes(collection).regions,
            collection,
            lambda: store.load_index(collection) or store.create_empty_index(collection),
        )

    def get_signature_index(self, collection: Collection, name: str) -> SignatureIndex:
        """Return the index of signature `name` at `collection.version` or later, loading it on first use."""
        entries = self._get_indexes(collection).signatures
        entry = entries.get(name) or entries.setdefault(name, _CacheEntry())
        # A change of features renames a signature, so keep only as many indexes as there are methods.
        for oldest_name in list(entries)[: -len(SIGNATURES)]:
            entries.pop(oldest_name, None)
        return self._update_entry(entry, collection, lambda: SignatureIndex(name=name))

    def rebuild_index(
        self, collection: Collection, *, keep_tree: bool = False, builder: IndexBuilder | None = None
    ) -> Index:
        """Build a new region index while the current one serves searches, then swap it in."""
        indexes = self._get_indexes(collection)
        with indexes.build_lock:
            (builder or self._builder).build_index(self._reload_collection(collection), keep_tree=keep_tree)
            collection = self._reload_collection(collection)
            if new_index := self._index_store.load_index(collection):
                new_index = self._apply_changes(new_index, collection)
                with indexes.regions.update_lock:
                    indexes.regions.index = new_index
        return self.get_index(collection)

    def rebuild_signature_indexes(self, collection: Collection, is_due: Callable[[Index], bool]) -> None:
        for entry in list(self._get_indexes(collection).signatures.values()):
            if (index := entry.index) and is_due(index):
                new_index = index.rebuild(self._repositories, collection)
                with entry.update_lock:
                    entry.index = new_index

    def is_building(self, collection: Collection) -> bool:
        return self._get_indexes(collection).build_lock.locked()

    def evict_all_except(self, collections: Iterable[Collection]) -> None:
        for cache_key in set(self._indexes) - {(c.id, c.model.id) for c in collections}:
            del self._indexes[cache_key]

    def _get_indexes(self, collection: Collection) -> _CollectionIndexes:
        cache_key = collection.id, collection.model.id
        return self._indexes.get(cache_key) or self._indexes.setdefault(cache_key, _CollectionIndexes())

    def _update_entry[T: Index](
        self, entry: _CacheEntry[T], collection: Collection, load_index: Callable[[], T]
    ) -> T:
        index = entry.index
        if index and (index.version, index.version_token) == (collection.version, collection.version_token):
            return index
        history = self._repositories.history
        with _acquire_update_lock(entry.update_lock):
            if history.get_token(collection, collection.version) != collection.version_token:
                self._reload_collection(collection)
                raise Unavailable(
                    f"The database does not have version {collection.version} of collection "
                    f"{collection.name!r}: it lags behind or has just been restored. Retry the request."
                )
            index = entry.index
            if index and not history.is_ancestor(collection, index.version, index.version_token):
                log.warning(
                    "The database no longer has version %d of collection %r. Reloading its index.",
                    index.version,
                    collection.name,
                )
                index = entry.index = None
            index = entry.index = self._apply_changes(index or load_index(), collection)
        return index

    def _apply_changes[T: Index](self, index: T, collection: Collection) -> T:
        if index.version >= collection.version:
            return index
        index = index.apply_changes(self._repositories, collection)
        return replace(index, version=collection.version, version_token=collection.version_token)

    def _reload_collection(self, collection: Collection) -> Collection:
        latest_collection = self._repositories.collections.get(collection.name)
        if (latest_collection.id, latest_collection.model.id) != (collection.id, collection.model.id):
            raise NotFound(f"Collection {collection.name!r} was deleted or reindexed during the request.")
        return latest_collection


@contextmanager
def _acquire_update_lock(lock: threading.Lock) -> Iterator[None]:
    if not lock.acquire(timeout=UPDATE_TIMEOUT_SECONDS):
        raise Unavailable(
            f"The index is still loading after {UPDATE_TIMEOUT_SECONDS:g} s. Retry the request."
        )
    try:
        yield
    finally:
        lock.release()
