"""Static files of the web UI and the OpenAPI viewer. They load no external resources."""

import mimetypes
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles

from segsearch.api.policy import PUBLIC_POLICY

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
RESPONSE_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class StaticFilesWithHeaders(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(RESPONSE_HEADERS)
        return response


def mount_static_files(app: FastAPI) -> None:
    # Some systems map .js to text/plain, which browsers do not execute as a module.
    mimetypes.add_type("text/javascript", ".js")
    files = StaticFilesWithHeaders(packages=[("segsearch", "web")])
    app.mount("/web/swagger", StaticFilesWithHeaders(packages=[("fastapi_swagger", "resources")]))
    app.mount("/web", files)

    @app.get("/", include_in_schema=False)
    @PUBLIC_POLICY
    async def get_index_page(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    @app.get("/docs", include_in_schema=False)
    @PUBLIC_POLICY
    async def get_docs_page(request: Request) -> Response:
        return await files.get_response("docs/index.html", request.scope)
