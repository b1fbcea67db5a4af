"""The base application of every server: health probes, metrics, request ids and error handlers."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version

from anyio.to_thread import current_default_thread_limiter
from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.middleware import Middleware

from segsearch.api.error_handlers import build_error_responses, register_error_handlers
from segsearch.api.middleware.telemetry import TelemetryMiddleware
from segsearch.api.policy import RoutePolicy
from segsearch.errors import Forbidden, Unauthorized, Unavailable
from segsearch.schemas import Health


def create_base_app(
    title: str,
    check_ready: Callable[[], None],
    registry: CollectorRegistry,
    middleware: list[Middleware],
    thread_count: int,
) -> FastAPI:
    """Create an application that runs up to `thread_count` blocking requests concurrently.

    `check_ready` must raise an exception if the server is not ready.
    """

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        current_default_thread_limiter().total_tokens = thread_count
        yield

    app = FastAPI(
        title=title,
        version=version("segsearch"),
        middleware=[Middleware(TelemetryMiddleware, registry), *middleware],
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    register_error_handlers(app)
    add_route = partial(app.get, tags=["operations"])

    @add_route("/healthz", operation_id="get_health")
    @RoutePolicy(None, admission=None)
    async def get_health() -> Health:
        """Liveness probe: return 200 while the process is running."""
        return Health()

    @add_route("/readyz", operation_id="get_readiness", responses=build_error_responses(Unavailable))
    @RoutePolicy(None, admission=None)
    def get_readiness() -> Health:
        """Readiness probe: return 200 if every dependency is available."""
        check_ready()
        return Health()

    @add_route(
        "/metrics",
        operation_id="get_metrics",
        response_class=PlainTextResponse,
        responses=build_error_responses(Unauthorized, Forbidden, Unavailable),
    )
    # Rate limiting uses Redis, and metrics must be available while Redis is down.
    @RoutePolicy("read", collection_keys="none", is_rate_limited=False)
    def get_metrics() -> Response:
        """Return metrics in the Prometheus text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app
