"""Authentication, authorisation and rate limiting, applied before the request body is read."""

import math
import re
import time

from limits import RateLimitItemPerMinute
from limits.storage import Storage
from limits.strategies import FixedWindowRateLimiter
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from segsearch.api.error_handlers import build_problem_response
from segsearch.api.policy import RoutePolicy
from segsearch.api.proxy_detection import is_loopback, is_proxied
from segsearch.db.repositories.api_keys import ApiKey, ApiKeyRepository
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.errors import Forbidden, RateLimited, SegsearchError, Unauthorized
from segsearch.services.thumbnail_urls import verify_signed_url
from segsearch.settings import Settings

PROBE_PATHS = {"/healthz", "/readyz"}
CREATE_KEY_HINT = "Run `segsearch keys create --scope admin`."


def get_cors_origins(settings: Settings) -> list[str]:
    """Return the origins as a browser sends them: in lower case, with no final slash."""
    return [origin.lower().rstrip("/") for origin in settings.cors_origins]


class AuthMiddleware:
    """Set `request.state.key` to the caller's API key, or to None if no key is required."""

    def __init__(
        self, app: ASGIApp, api_keys: ApiKeyRepository, rate_limit_storage: Storage, settings: Settings
    ) -> None:
        self._app = app
        self._api_keys = api_keys
        self._rate_limiter = FixedWindowRateLimiter(rate_limit_storage)
        self._cors_origins = get_cors_origins(settings)
        self._requires_key = not is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request = Request(scope)
            try:
                request.state.key = await run_in_threadpool(self._authorise_request, request)
            except SegsearchError as error:
                return await build_problem_response(error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _authorise_request(self, request: Request) -> ApiKey | None:
        policy: RoutePolicy = request.scope["policy"]
        is_probe = policy.admission is None
        if self._requires_key and policy.scope is None:
            return None
        if not self._requires_key:
            error = self._find_keyless_error(request, is_probe=is_probe)
            if is_probe and not error:
                return None  # Probes skip the database, which may be down.
            if self._api_keys.has_keys():
                self._requires_key = True
                return self._authorise_request(request)
            if error:
                raise error
            return None
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (key := self._api_keys.find_by_secret(secret.strip())):
            if policy.is_rate_limited:
                self._enforce_rate_limit(key)
        elif policy.accepts_signed_url and "token" in request.query_params:
            # Signed URLs are not rate limited: one result page loads dozens of thumbnails.
            key = verify_signed_url(request.scope["path"], request.query_params, self._api_keys)
        else:
            raise Unauthorized(
                "The API key is missing, unknown or revoked. Send `Authorization: Bearer KEY`, with a key "
                "from `segsearch keys create --scope SCOPE`."
            )
        _check_permissions(key, policy, request.query_params.get("collection", DEFAULT_COLLECTION))
        return key

    def _find_keyless_error(self, request: Request, *, is_probe: bool) -> Forbidden | None:
        """Return an error if `request` may come from another machine or site, and so needs an API key.

        A proxy connects from loopback, and so does a browser that is subject to CSRF or DNS rebinding.
        """
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not is_loopback(re.sub(r":\d+$", "", host).strip("[]").lower()):
            return Forbidden(f"Host {host!r} is not loopback, so an API key is required. {CREATE_KEY_HINT}")
        if origin not in (None, f"http://{host}", *self._cors_origins):
            return Forbidden(f"Origin {origin!r} is not in SEGSEARCH_CORS_ORIGINS, and no API key exists.")
        if not is_probe and is_proxied(request):
            return Forbidden(
                f"Requests through a proxy or over HTTP/1.0 require an API key. {CREATE_KEY_HINT}"
            )
        return None

    def _enforce_rate_limit(self, key: ApiKey) -> None:
        limit = RateLimitItemPerMinute(key.rate_limit)
        if self._rate_limiter.hit(limit, key.id):
            return
        reset_time = self._rate_limiter.get_window_stats(limit, key.id).reset_time
        retry_after = max(1, math.ceil(reset_time - time.time()))
        message = f"API key exceeded {key.rate_limit:,} requests per minute. Retry in {retry_after} s."
        raise RateLimited(message, retry_after)


def _check_permissions(key: ApiKey, policy: RoutePolicy, collection: str) -> None:
    if policy.scope and not key.has_scope(policy.scope):
        raise Forbidden(f"This route requires scope {policy.scope}, but the API key has scope {key.scope}.")
    if key.collection is None or policy.collection_keys == "any":
        return
    if policy.collection_keys == "none":
        raise Forbidden("This route requires an API key that is not restricted to one collection.")
    if collection != key.collection:
        raise Forbidden(f"The API key is restricted to one collection. Send ?collection={key.collection}.")
