"""Routes for tag suggestions and for a collection's signature settings."""

from typing import Annotated

from fastapi import APIRouter, File

from segsearch.api import forms
from segsearch.api.dependencies import CollectionName, ServicesDependency
from segsearch.api.error_handlers import build_error_responses
from segsearch.api.policy import RoutePolicy
from segsearch.core import search_methods
from segsearch.errors import InvalidRequest, ModelMismatch, NotAPhoto, UnreadablePhoto
from segsearch.schemas import Features, Signatures, TagOptions, Tags
from segsearch.services.tagging import suggest_tags

router = APIRouter(tags=["scenes"], route_class=forms.StrictRoute)


class PhotoToTag(forms.ImageSourceForm, TagOptions):
    model_config = forms.FormModel.model_config


@router.post(
    "/tags",
    operation_id="tag_photo",
    responses=build_error_responses(InvalidRequest, UnreadablePhoto, NotAPhoto),
)
@RoutePolicy("read", "queries", "file")
def tag_image(
    services: ServicesDependency, collection: CollectionName, form: Annotated[PhotoToTag, File()]
) -> Tags:
    """Suggest tags for an image from its nearest tagged neighbours, best first. Nothing is stored."""
    tags = suggest_tags(services.search_service, collection, form.require_query_image(), form)
    return Tags.model_validate({"tags": tags})


@router.get("/signatures", operation_id="get_signatures")
@RoutePolicy("read")
def get_signatures(services: ServicesDependency, collection: CollectionName) -> Signatures:
    """Return the collection's detector and descriptor, and the progress of the signature backfill."""
    return Signatures.model_validate(services.signature_service.get_status(collection))


@router.put("/signatures", operation_id="set_signatures", responses=build_error_responses(ModelMismatch))
@RoutePolicy("admin")
def set_signatures(services: ServicesDependency, collection: CollectionName, body: Features) -> Signatures:
    """Set the detector and descriptor. Signatures of stored images are backfilled in the background."""
    selected_features = search_methods.Features(body.detector, body.descriptor)
    return Signatures.model_validate(services.signature_service.set_features(collection, selected_features))
