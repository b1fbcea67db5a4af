"""Conversion of errors to RFC 9457 problem documents, for responses and the OpenAPI document."""

import logging
from collections import defaultdict
from http import HTTPMethod, HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Match

from segsearch.errors import InternalError, InvalidRequest, RateLimited, SegsearchError, Unavailable
from segsearch.schemas import Problem

log = logging.getLogger(__name__)

PROBLEM_MEDIA_TYPE = "application/problem+json"
RETRYABLE_STATUS_CODES = (429, 503)


def build_problem_response(error: Exception) -> Response:
    headers: dict[str, str] = {}
    match error:
        case SegsearchError():
            problem = Problem.from_error(error)
        case RequestValidationError():
            messages = [
                f"{'.'.join(map(str, e['loc'][1:] or e['loc']))}: {e['msg']}." for e in error.errors()
            ]
            problem = Problem.from_error(InvalidRequest(" ".join(messages[:5])[:2000]))
        # FastAPI wraps any exception raised while it reads the body in a 400.
        case HTTPException(__cause__=SegsearchError() as cause):
            problem = Problem.from_error(cause)
        case HTTPException(__cause__=OSError() as cause):
            detail = f"Cannot write the upload to the temporary directory (TMPDIR): {cause.strerror}."
            log.error(detail)
            problem = Problem.from_error(Unavailable(detail))
        case HTTPException(status_code=400):
            problem = Problem.from_error(InvalidRequest(f"Request body is malformed: {error.detail}"))
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            detail = f"{error.detail}. See /docs for the routes."
            problem = Problem.from_status(error.status_code, code, detail)
            headers.update(error.headers or {})
        case _:
            problem = Problem.from_error(InternalError(InternalError.__doc__))
    if problem.status in RETRYABLE_STATUS_CODES:
        headers["Retry-After"] = str(error.retry_after if isinstance(error, RateLimited) else 1)
    if problem.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(problem.model_dump_json(), problem.status, headers, PROBLEM_MEDIA_TYPE)


def register_error_handlers(app: FastAPI) -> None:
    async def handle_error(request: Request, error: Exception) -> Response:
        response = build_problem_response(error)
        # The router sets `Allow` from the first matching route only. Static files have no routes.
        if response.status_code == 405 and request.method not in (
            methods := _list_allowed_methods(app, request)
        ):
            response.headers["Allow"] = ", ".join(methods)
        return response

    for error_type in SegsearchError, RequestValidationError, HTTPException:
        app.add_exception_handler(error_type, handle_error)


def _list_allowed_methods(app: FastAPI, request: Request) -> list[str]:
    def is_allowed(method: str) -> bool:
        scope = {**request.scope, "method": "GET" if method == "HEAD" else method}
        return any(route.matches(scope)[0] is Match.FULL for route in app.routes)

    return list(filter(is_allowed, HTTPMethod))


def build_error_responses(*error_types: type[SegsearchError]) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` of an operation that can raise `error_types`."""
    problems_by_status = defaultdict(list)
    for error_type in error_types:
        problems_by_status[error_type.status].append(Problem.from_error(error_type(error_type.__doc__ or "")))
    return {status: _build_response_spec(problems) for status, problems in problems_by_status.items()}


def _build_response_spec(problems: list[Problem]) -> dict[str, Any]:
    examples = {problem.code: {"value": problem.model_dump()} for problem in problems}
    content = {"schema": {"$ref": "#/components/schemas/Problem"}, "examples": examples}
    response: dict[str, Any] = {
        "description": "\n\n".join(f"`{problem.code}`: {problem.detail}" for problem in problems),
        "content": {PROBLEM_MEDIA_TYPE: content},
    }
    if problems[0].status in RETRYABLE_STATUS_CODES:
        header = {"description": "Retry delay in seconds.", "required": True, "schema": {"type": "integer"}}
        response["headers"] = {"Retry-After": header}
    return response
