"""Request ids, access logging and Prometheus metrics for each request."""

import logging
import re
import secrets
import time
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from segsearch import logging_config
from segsearch.api.error_handlers import build_problem_response

log = logging.getLogger("segsearch.requests")

DEBUG_LOG_ROUTES = {"/healthz", "/readyz", "/check_ready"}
"""Successful probes are logged at DEBUG level, because they arrive every few seconds."""


class TelemetryMiddleware:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        ProcessCollector(registry=registry)
        labels = ["method", "route"]
        self._request_counter = Counter(
            "segsearch_requests", "Number of responses sent.", [*labels, "status"], registry=registry
        )
        self._duration_histogram = Histogram(
            "segsearch_request_seconds", "Request latency in seconds.", labels, registry=registry
        )
        self._in_flight_gauge = Gauge(
            "segsearch_requests_in_flight", "Number of requests in progress.", registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = Headers(scope=scope).get("x-request-id", "")
        if not re.fullmatch(r"[\w.-]{1,64}", request_id, re.ASCII):
            request_id = secrets.token_hex(8)
        logging_config.request_id.set(request_id)
        start_time, status = time.perf_counter(), 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers.update({"X-Request-ID": request_id, "X-Content-Type-Options": "nosniff"})
            await send(message)

        try:
            with self._in_flight_gauge.track_inprogress():
                await self._app(scope, receive, send_with_id)
        except Exception as error:
            log.exception("Request %s failed.", request_id)
            if not status:
                await build_problem_response(error)(scope, receive, send_with_id)
        return self._record_request(scope, status, time.perf_counter() - start_time)

    def _record_request(self, scope: Scope, status: int, duration_seconds: float) -> None:
        # The route pattern keeps image and session ids out of the log, and bounds label cardinality.
        route = getattr(scope.get("route"), "path_format", "other")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        self._request_counter.labels(method, route, status).inc()
        self._duration_histogram.labels(method, route).observe(duration_seconds)
        level = logging.DEBUG if status == 200 and route in DEBUG_LOG_ROUTES else logging.INFO
        fields = {"method": method, "route": route, "status": status, "ms": round(duration_seconds * 1000, 1)}
        log.log(level, "request", extra=fields)
