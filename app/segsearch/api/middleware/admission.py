"""Admission control: limits on concurrency and on request bodies, so that excess load is rejected.

It runs before authentication, whose thread and database query would add to the load. A request does not
count towards the concurrency limit while it waits for its body, so slow clients cannot block others.
"""

import time
from dataclasses import dataclass, field
from typing import get_args

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from segsearch.api.error_handlers import build_problem_response
from segsearch.api.policy import AdmissionClass
from segsearch.errors import RequestTimeout, TooLarge, Unavailable
from segsearch.settings import Settings

TARGET_LATENCY_SECONDS = 3.0
MIN_CONCURRENCY = 8
MAX_FIELD_BYTES = 2**20
"""Maximum size in bytes of a JSON body, or of a form's non-file fields."""
BODY_READ_TIMEOUT_SECONDS = 30
UPLOADS_PER_SLOT = 2
"""Bodies that a class receives at once, as a multiple of `max_in_flight`. It bounds temporary files."""


@dataclass
class ConcurrencyLimit:
    name: AdmissionClass
    max_limit: int
    limit: int
    in_flight_count: int = 0
    uploads: set[AdmittedRequest] = field(default_factory=set)
    """The requests that are receiving their bodies. They are not in `in_flight_count`."""

    def acquire_slot(self) -> None:
        if self.in_flight_count >= self.limit:
            raise Unavailable(f"The server is busy with {self.in_flight_count} {self.name}. Retry later.")
        self.in_flight_count += 1

    def add_upload(self, request: AdmittedRequest) -> None:
        """Add `request` to `uploads`. If that is full, abort the upload with the lowest transfer rate."""
        if len(self.uploads) >= UPLOADS_PER_SLOT * self.max_limit:
            now = time.perf_counter()
            slowest = max(self.uploads, key=lambda other: (now - other.start_time) / (other.byte_count + 1))
            self.uploads.remove(slowest)
            slowest.read_scope.cancel()
        self.uploads.add(request)

    def adjust_limit(self, in_flight_count: int, latency_seconds: float) -> None:
        """Adjust `limit` by Little's law, so that requests complete within `TARGET_LATENCY_SECONDS`.

        The sample is a request that took `latency_seconds` with `in_flight_count` concurrent requests.
        """
        estimated_limit = int(in_flight_count * TARGET_LATENCY_SECONDS / latency_seconds)
        if latency_seconds <= TARGET_LATENCY_SECONDS:
            self.limit += self.limit < min(estimated_limit, self.max_limit)
        elif in_flight_count > MIN_CONCURRENCY:  # At lower concurrency, load is not the cause of the latency.
            self.limit = max(estimated_limit, MIN_CONCURRENCY)


class AdmittedRequest:
    """A request that holds a slot of `concurrency`, except while it receives its body."""

    def __init__(self, concurrency: ConcurrencyLimit, scope: Scope, receive: Receive, max_file_bytes: int):
        self._concurrency, self._receive, self._max_file_bytes = concurrency, receive, max_file_bytes
        self._content_length = int(Headers(scope=scope).get("content-length", 0))
        self._latency_sample: tuple[int, float] | None = None
        self.start_time, self.byte_count, self.read_scope = time.perf_counter(), 0, anyio.CancelScope()
        concurrency.acquire_slot()
        self._has_slot = True

    async def receive(self) -> Message:
        concurrency = self._concurrency
        if self._latency_sample:  # The body is complete, so the caller awaits a disconnect.
            return await self._receive()
        if self._has_slot:
            self._check_size(self._content_length)
            self._has_slot = False
            concurrency.in_flight_count -= 1
            concurrency.add_upload(self)
        with anyio.move_on_after(BODY_READ_TIMEOUT_SECONDS) as self.read_scope:
            message = await self._receive() if self in concurrency.uploads else {}
        if self not in concurrency.uploads:
            raise Unavailable(f"Aborted the slowest of {len(concurrency.uploads)} uploads. Retry later.")
        if self.read_scope.cancelled_caught:
            raise RequestTimeout(f"Request body read timed out after {BODY_READ_TIMEOUT_SECONDS} s.")
        self.byte_count += len(message.get("body", b""))
        self._check_size(self.byte_count)
        if message["type"] == "http.request" and not message.get("more_body"):
            concurrency.uploads.remove(self)
            concurrency.acquire_slot()
            self._has_slot, self._latency_sample = True, (concurrency.in_flight_count, time.perf_counter())
        return message

    def release(self) -> None:
        self._concurrency.uploads.discard(self)
        self._concurrency.in_flight_count -= self._has_slot
        if self._concurrency.name == "queries" and self._latency_sample:
            in_flight_count, received_time = self._latency_sample
            self._concurrency.adjust_limit(in_flight_count, time.perf_counter() - received_time)

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._max_file_bytes + MAX_FIELD_BYTES:
            limit = self._max_file_bytes or MAX_FIELD_BYTES
            raise TooLarge(f"Request body exceeds this route's limit of {limit:,} bytes.")


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._max_bytes = {"fields": 0, "file": settings.max_file_bytes, "batch": settings.max_batch_bytes}
        self._limits = {
            name: ConcurrencyLimit(name, settings.max_in_flight, settings.max_in_flight)
            for name in get_args(AdmissionClass)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (policy := scope["policy"]).admission is None:
            return await self._app(scope, receive, send)
        concurrency = self._limits[policy.admission]
        try:
            request = AdmittedRequest(concurrency, scope, receive, self._max_bytes[policy.body_limit])
        except Unavailable as error:
            return await build_problem_response(error)(scope, receive, send)
        try:
            return await self._app(scope, request.receive, send)
        finally:
            request.release()
