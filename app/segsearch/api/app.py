"""The public API application and its OpenAPI document, used by both `serve` and `gateway`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, get_args

from fastapi import FastAPI
from limits.storage import Storage
from prometheus_client import CollectorRegistry
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from segsearch import errors, schemas
from segsearch.api.base_app import create_base_app
from segsearch.api.error_handlers import build_error_responses
from segsearch.api.middleware.admission import AdmissionMiddleware
from segsearch.api.middleware.auth import CREATE_KEY_HINT, AuthMiddleware, get_cors_origins
from segsearch.api.policy import AdmissionClass, PolicyLookupMiddleware, iter_route_policies
from segsearch.api.proxy_detection import is_loopback
from segsearch.api.routes import collections, concepts, images, search, signatures, thumbnails
from segsearch.api.static_files import mount_static_files
from segsearch.services.container import Services

DESCRIPTION = """\
Add images with `POST /images`, and search them with `POST /search`. To select which objects to search for,
send an image to `POST /query`, which returns candidate regions, and then call
`POST /query/{session_id}/confirm`.

Boxes are in pixels of the upright, full-size image. Errors are RFC 9457 problem documents with a stable
`code`. Unknown or repeated query parameters and unknown body fields return 422."""

_COMMON_ERROR_RESPONSES = build_error_responses(
    errors.Unauthorized,
    errors.Forbidden,
    errors.NotFound,
    errors.RequestTimeout,
    errors.TooLarge,
    errors.InvalidRequest,
    errors.RateLimited,
    errors.InternalError,
    errors.Unavailable,
    errors.ModelUnavailable,
)


def create_app(services: Services, rate_limit_storage: Storage, registry: CollectorRegistry) -> FastAPI:
    """Create the API, with request counts in `rate_limit_storage` and metrics in `registry`."""
    settings, api_keys = services.settings, services.repositories.api_keys
    if not is_loopback(settings.host) and not api_keys.has_keys():
        raise errors.InvalidRequest(f"Listening on {settings.host} requires an API key. {CREATE_KEY_HINT}")
    # The extra threads serve probes, which bypass admission control.
    thread_count = (len(get_args(AdmissionClass)) + 1) * settings.max_in_flight
    app = create_base_app("segsearch", services.check_ready, registry, [], thread_count)
    if settings.cors_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=get_cors_origins(settings),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID"],
        )
        app.user_middleware.append(cors)
    app.user_middleware += [
        Middleware(PolicyLookupMiddleware, app),
        Middleware(AdmissionMiddleware, settings),
        Middleware(AuthMiddleware, api_keys, rate_limit_storage, settings),
    ]
    app.summary, app.description = "Search images by the objects in them.", DESCRIPTION
    app.state.services = services
    for module in search, signatures, images, thumbnails, concepts, collections:
        app.include_router(module.router, responses=_COMMON_ERROR_RESPONSES)
    mount_static_files(app)
    app.openapi = cache(partial(_build_openapi_document, app, app.openapi))  # type: ignore[method-assign]
    return app


def _build_openapi_document(app: FastAPI, build_default: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Add each route's API key scope to FastAPI's document, and adapt its forms to client generators."""
    document = build_default()
    components = document["components"]
    components["securitySchemes"] = {
        "key": {"type": "http", "scheme": "bearer", "description": "Required once any API key exists."}
    }
    for name in components["schemas"].keys() & schemas.__all__:  # FastAPI drops null values from examples.
        components["schemas"][name] |= getattr(schemas, name).model_config.get("json_schema_extra", {})
    for route, policy in iter_route_policies(app):
        for method in route.methods or () if policy.scope else ():
            operation = document["paths"][route.path_format][method.lower()]
            operation["security"] = [{"key": []}]
            operation["description"] += f"\n\nAPI key scope: `{policy.scope}`."
            if form := operation.get("requestBody", {}).get("content", {}).get("multipart/form-data"):
                schema = components["schemas"][form["schema"]["$ref"].rpartition("/")[2]]
                for field in schema["properties"].values():
                    _remove_null_variant(field)
    return document


def _remove_null_variant(field: dict[str, Any]) -> None:
    """Make `field` non-nullable: a generated client would send null in a form as a literal string."""
    match [variant for variant in field.get("anyOf", ()) if variant != {"type": "null"}]:
        case [non_null_variant]:
            del field["anyOf"]
            field.update(non_null_variant)
