"""Search sessions: the state stored between a query and its confirmation."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from cachetools import TTLCache

from segsearch.core import serialisation
from segsearch.db.repositories.collections import Collection
from segsearch.errors import InvalidRequest
from segsearch.schemas import SearchOptions
from segsearch.services.query_planner import QueryVectors, get_search_identity

MAX_STORED_OPTIONS_LENGTH = 32_000
"""Characters of JSON. The limit bounds the memory of a session."""


@dataclass(frozen=True, eq=False)
class Session:
    collection_id: str
    model_id: str
    vectors: QueryVectors
    version: tuple[int, str] = 0, ""
    """The collection's version and its token when an image key was last stored in the session."""
    options_json: str | None = "{}"
    """The last search's `SearchOptions`, or None if they exceeded `MAX_STORED_OPTIONS_LENGTH`."""
    relevance_labels: dict[int, bool] = field(default_factory=dict)
    """Whether each image labelled for the last search is relevant, by key."""
    is_counted: bool = False
    """Whether a confirmation from this session has been added to the concept statistics."""

    @staticmethod
    def from_collection(collection: Collection, vectors: QueryVectors) -> Session:
        version = collection.version, collection.version_token
        return Session(collection.id, collection.model.id, vectors, version)

    def get_options(self) -> SearchOptions:
        if self.options_json is None:
            raise InvalidRequest(
                f"The last search's options are too long for feedback: over {MAX_STORED_OPTIONS_LENGTH:,} "
                "characters as JSON. Use a shorter filter."
            )
        return SearchOptions.model_validate_json(self.options_json)

    def get_relevance_labels(self, options: SearchOptions) -> dict[int, bool]:
        """Return the relevance labels if `options` repeat the last search, otherwise none."""
        if self.relevance_labels and get_search_identity(options) == get_search_identity(self.get_options()):
            return self.relevance_labels
        return {}

    def with_options(self, options: SearchOptions) -> Session:
        """Return a copy whose last search is `options`."""
        if len(options_json := options.model_dump_json(exclude_defaults=True)) > MAX_STORED_OPTIONS_LENGTH:
            return replace(self, options_json=None, relevance_labels={})
        return replace(self, options_json=options_json, relevance_labels=self.get_relevance_labels(options))


class SessionStore(Protocol):
    """Stores sessions until they expire. When the store is full, the oldest is evicted."""

    def put_session(self, session_id: str, session: Session) -> None: ...

    def update_session(
        self, session_id: str, transform: Callable[[Session], Session]
    ) -> tuple[Session, Session] | None:
        """Apply `transform` atomically and return (previous, current). The TTL is not extended."""


class MemorySessionStore:
    """In-process session store.

    Sessions are stored encoded, to save memory, and in a one-item list, because assigning to the cache
    would reset the TTL.
    """

    def __init__(self, max_sessions: int, ttl_seconds: int) -> None:
        self._sessions = TTLCache[str, list[bytes]](max_sessions, ttl_seconds, time.time)
        self._lock = threading.Lock()

    def put_session(self, session_id: str, session: Session) -> None:
        with self._lock:
            self._sessions[session_id] = [serialisation.encode(session)]

    def update_session(
        self, session_id: str, transform: Callable[[Session], Session]
    ) -> tuple[Session, Session] | None:
        with self._lock:
            if not (entry := self._sessions.get(session_id)):
                return None
            previous = serialisation.decode(entry[0], Session)
            entry[0] = serialisation.encode(current := transform(previous))
        return previous, current
