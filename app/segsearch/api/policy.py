"""Route policies: the API key scope, admission class and body limit that each route declares."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.routing import RouteContext, iter_route_contexts
from starlette.types import ASGIApp, Receive, Scope, Send

AdmissionClass = Literal["adds", "queries", "thumbnails", "requests"]
"""Each class has its own concurrency limit, so that a burst of adds cannot block queries."""


@dataclass(frozen=True)
class RoutePolicy:
    """Decorator that declares a route's policy. The middleware enforces it before the body is parsed."""

    scope: Literal["read", "write", "admin"] | None
    """The API key scope that the route requires. None makes it public."""
    admission: AdmissionClass | None = "requests"
    """None is for probes, which bypass admission control and the database."""
    body_limit: Literal["fields", "file", "batch"] = "fields"
    """`fields` is 1 MiB. `file` adds `max_file_bytes` to that, and `batch` adds `max_batch_bytes`."""
    collection_keys: Literal["matching", "any", "none"] = "matching"
    """Which keys restricted to one collection are accepted. `matching` compares with `?collection=`."""
    accepts_signed_url: bool = False
    is_rate_limited: bool = True

    def __call__[Endpoint: Callable[..., Any]](self, endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["policy"] = self
        return endpoint


PUBLIC_POLICY = RoutePolicy(None)
_UNMATCHED_POLICY = RoutePolicy("read", collection_keys="any")
"""For requests that match no route, and so end in 404 or 405."""


def iter_route_policies(api: FastAPI) -> Iterator[tuple[RouteContext, RoutePolicy]]:
    """Yield each route with its policy. Static files and FastAPI's OpenAPI document are public."""
    for route in iter_route_contexts(api.routes):
        if route.endpoint is None or route.path == api.openapi_url:
            yield route, PUBLIC_POLICY
        elif policy := getattr(route.endpoint, "policy", None):
            yield route, policy
        else:
            raise TypeError(f"The route {route.path} has no @RoutePolicy.")


class PolicyLookupMiddleware:
    """Set `scope["policy"]` to the policy of the route that will handle the request."""

    def __init__(self, app: ASGIApp, api: FastAPI) -> None:
        self._app = app
        self._routes = [(r.methods, r.path_regex, policy) for r, policy in iter_route_policies(api)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            method = "GET" if scope["method"] == "HEAD" else scope["method"]
            matches = (
                policy
                for methods, pattern, policy in self._routes
                if (not methods or method in methods) and pattern.match(scope["path"])
            )
            scope["policy"] = next(matches, _UNMATCHED_POLICY)
        await self._app(scope, receive, send)
