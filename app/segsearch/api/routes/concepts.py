"""Routes that list a collection's concepts and manage its custom (taught) concepts."""

from fastapi import APIRouter

from segsearch import schemas
from segsearch.api import forms
from segsearch.api.dependencies import CollectionName, ServicesDependency
from segsearch.api.error_handlers import build_error_responses
from segsearch.api.policy import RoutePolicy
from segsearch.errors import Conflict, ModelMismatch
from segsearch.services.concepts import list_labelled_boxes

router = APIRouter(tags=["concepts"], route_class=forms.StrictRoute)
_WRITE_ERROR_RESPONSES = build_error_responses(Conflict, ModelMismatch)


@router.get("/concepts", operation_id="list_concepts")
@RoutePolicy("read")
def list_concepts(services: ServicesDependency, collection: CollectionName) -> schemas.Concepts:
    """List every concept in the vocabulary, with the number of images that contain it."""
    return schemas.Concepts(items=services.collections.list_concepts(collection))


@router.post("/concepts", operation_id="teach_concept", status_code=201, responses=_WRITE_ERROR_RESPONSES)
@RoutePolicy("write")
def teach_concept(
    services: ServicesDependency, collection: CollectionName, body: schemas.Lesson
) -> schemas.Concept:
    """Create a custom concept, or add examples to one. Respond once stored images are searchable by it."""
    name = services.concept_trainer.teach_concept(collection, body.name, list_labelled_boxes(body))
    return services.collections.get_concept(collection, name)


@router.delete(
    "/concepts/{name:path}", operation_id="delete_concept", status_code=204, responses=_WRITE_ERROR_RESPONSES
)
@RoutePolicy("write")
def delete_concept(services: ServicesDependency, collection: CollectionName, name: str) -> None:
    """Delete a custom concept. No images are deleted."""
    services.concept_trainer.delete_concept(collection, name)
