"""Search routes: two-step query and confirm, relevance feedback, and one-step search."""

from typing import Annotated

from fastapi import APIRouter, File

from segsearch import schemas
from segsearch.api import forms
from segsearch.api.dependencies import CollectionName, ServicesDependency, UrlSignerDependency
from segsearch.api.error_handlers import build_error_responses
from segsearch.api.policy import RoutePolicy
from segsearch.errors import InvalidRequest, ModelMismatch, NotAPhoto, UnknownConcept, UnreadablePhoto
from segsearch.services.search_responses import to_query_response, to_results_response

router = APIRouter(tags=["search"], route_class=forms.StrictRoute)
_IMAGE_ERRORS = UnreadablePhoto, NotAPhoto


@router.post("/query", operation_id="query", responses=build_error_responses(InvalidRequest, *_IMAGE_ERRORS))
@RoutePolicy("read", "queries", "file")
def create_query(
    services: ServicesDependency, collection: CollectionName, form: Annotated[forms.QueryPhoto, File()]
) -> schemas.Query:
    """Segment an image and return its candidate regions, or only those at `box` or `point`."""
    query = services.search_service.create_query(collection, form.require_query_image(), form.parse_box())
    return to_query_response(query)


@router.post(
    "/query/{session_id}/confirm",
    operation_id="confirm",
    responses=build_error_responses(InvalidRequest, ModelMismatch, UnknownConcept),
)
@RoutePolicy("read")
def confirm_query(
    services: ServicesDependency,
    collection: CollectionName,
    url_signer: UrlSignerDependency,
    session_id: str,
    body: schemas.Confirmation | None = None,
) -> schemas.Results:
    """Search for the session's image with the given options. Repeatable until the session expires."""
    page = services.search_service.confirm_query(collection, session_id, body or schemas.SearchOptions())
    return to_results_response(page, url_signer)


@router.post("/query/{session_id}/feedback", operation_id="give_feedback")
@RoutePolicy("read")
def apply_feedback(
    services: ServicesDependency,
    collection: CollectionName,
    url_signer: UrlSignerDependency,
    session_id: str,
    body: schemas.Feedback,
) -> schemas.Results:
    """Rerank the session's last search with relevance feedback, and return the first page.

    Relevance labels accumulate until the search options change.
    """
    page = services.search_service.apply_feedback(collection, session_id, body.relevant, body.irrelevant)
    return to_results_response(page, url_signer)


@router.post(
    "/search",
    operation_id="search",
    responses=build_error_responses(InvalidRequest, ModelMismatch, UnknownConcept, *_IMAGE_ERRORS),
)
@RoutePolicy("read", "queries", "file")
def search_images(
    services: ServicesDependency,
    collection: CollectionName,
    url_signer: UrlSignerDependency,
    form: Annotated[forms.Search, File()],
) -> schemas.Results:
    """Search in one request, by any combination of an image, `text`, `phrases` and `concepts`.

    A request with no `file` can send the same fields as a JSON object, with `Content-Type: application/json`.
    """
    page = services.search_service.search_images(collection, form.get_query_image(), form, form.parse_box())
    return to_results_response(page, url_signer)
