"""The search service's internal RPC API, for gateways only. `search.remote` is its client."""

import secrets

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from segsearch.api.base_app import create_base_app
from segsearch.api.error_handlers import build_problem_response
from segsearch.api.middleware.auth import PROBE_PATHS
from segsearch.core import serialisation
from segsearch.errors import Unauthorized
from segsearch.search.base import Search
from segsearch.search.remote import RPC_METHODS, decode_message

THREAD_COUNT = 64


class ServiceTokenMiddleware:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._expected_header = f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in PROBE_PATHS:
            header = Headers(scope=scope).get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(header, self._expected_header):
                error = Unauthorized("The search service requires SEGSEARCH_SERVICE_TOKEN. Call a gateway.")
                return await build_problem_response(error)(scope, receive, send)
        return await self._app(scope, receive, send)


def create_search_app(search: Search, token: str) -> FastAPI:
    registry, middleware = CollectorRegistry(), [Middleware(ServiceTokenMiddleware, token)]
    app = create_base_app("The search service", search.check_ready, registry, middleware, THREAD_COUNT)
    app.routes.extend(_create_rpc_route(search, name) for name in RPC_METHODS)
    return app


def _create_rpc_route(search: Search, name: str) -> Route:
    async def handle_request(request: Request) -> Response:
        request.scope["route"] = route  # `TelemetryMiddleware` reads this.
        arguments = decode_message(await request.body(), RPC_METHODS[name].arguments_type)
        result = await run_in_threadpool(getattr(search, name), **arguments)
        return Response(serialisation.encode(result), media_type="application/msgpack")

    # A Starlette route avoids FastAPI's parameter and dependency resolution on every request.
    route = Route(f"/{name}", handle_request, methods=["POST"])
    return route
