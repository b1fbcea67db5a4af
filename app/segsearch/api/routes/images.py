"""Routes that add, read, update and delete images."""

from typing import Annotated

from fastapi import APIRouter, File, Query, Response

from segsearch import schemas
from segsearch.api import forms
from segsearch.api.dependencies import CollectionName, ImageId, ServicesDependency, UrlSignerDependency
from segsearch.api.error_handlers import build_error_responses
from segsearch.api.policy import RoutePolicy
from segsearch.core.uploads import Upload
from segsearch.db.repositories.images import UpsertResult
from segsearch.errors import Conflict, InvalidRequest, ModelMismatch, NotAPhoto, UnreadablePhoto
from segsearch.ingest.source_hash import hash_host_name
from segsearch.schemas.images import DATABASE_HOST_HEADER, Source
from segsearch.services.images import to_added_image, to_image_page, to_stored_image

router = APIRouter(tags=["images"], route_class=forms.StrictRoute)


@router.post(
    "/images",
    operation_id="add_image",
    status_code=201,
    responses={200: {"model": schemas.AddedImage, "description": "The id already had these bytes."}}
    | build_error_responses(Conflict, ModelMismatch, InvalidRequest, UnreadablePhoto, NotAPhoto),
)
@RoutePolicy("write", "adds", "file")
def add_image(
    services: ServicesDependency,
    collection: CollectionName,
    url_signer: UrlSignerDependency,
    response: Response,
    form: Annotated[forms.NewImage, File()],
) -> schemas.AddedImage:
    """Add an image, and respond once it is committed and searchable."""
    result = services.ingest_pipeline.add_image(collection, form.to_upload())
    if result.status == "unchanged":
        response.status_code = 200
    return to_added_image(result, url_signer)


@router.post("/images/batch", operation_id="add_images", responses=build_error_responses(ModelMismatch))
@RoutePolicy("write", "adds", "batch")
def add_images(
    services: ServicesDependency, collection: CollectionName, form: Annotated[forms.NewImages, File()]
) -> schemas.Batch:
    """Add a batch of images. Each file succeeds or fails independently."""
    uploads = form.to_uploads(services.settings.max_batch)
    valid_uploads = [upload for _, upload in uploads if isinstance(upload, Upload)]
    results = iter(list(services.ingest_pipeline.add_images(collection, valid_uploads)))
    outcomes = (
        (image_id, next(results) if isinstance(upload, Upload) else upload) for image_id, upload in uploads
    )
    return schemas.Batch(
        items=[
            schemas.BatchItem(image_id=image_id, status=outcome.status, error=None)
            if isinstance(outcome, UpsertResult)
            else schemas.BatchItem(image_id=image_id, status=None, error=schemas.Problem.from_error(outcome))
            for image_id, outcome in outcomes
        ]
    )


@router.get("/images", operation_id="list_images")
@RoutePolicy("read")
def list_images(
    services: ServicesDependency,
    collection: CollectionName,
    url_signer: UrlSignerDependency,
    response: Response,
    limit: Annotated[
        int | None, Query(ge=1, description="Defaults to 100, or to SEGSEARCH_MAX_PAGE if lower.")
    ] = None,
    cursor: Annotated[str | None, Query(description="The previous page's `next_cursor`.")] = None,
    source: Annotated[Source, Query(description="Only images whose `source` starts with this.")] = "",
    sha256: Annotated[
        str,
        Query(
            pattern="^([0-9a-f]{64}(,[0-9a-f]{64}){0,99})?$",
            description="Only images whose file has one of up to 100 hashes, separated by commas.",
        ),
    ] = "",
) -> schemas.ImagePage:
    """List images, ordered by id."""
    page = services.images.list_images(collection, limit, cursor, source, sha256.split(",") if sha256 else ())
    if limit == 1 and services.repositories.database.is_local():
        response.headers[DATABASE_HOST_HEADER] = hash_host_name()
    return to_image_page(page, url_signer)


@router.get("/images/{image_id:path}", operation_id="get_image")
@RoutePolicy("read")
def get_image(
    services: ServicesDependency,
    collection: CollectionName,
    url_signer: UrlSignerDependency,
    image_id: ImageId,
) -> schemas.StoredImage:
    """Return an image's record."""
    return to_stored_image(services.images.get_image(collection, image_id), url_signer)


@router.patch(
    "/images/{image_id:path}", operation_id="update_image", responses=build_error_responses(ModelMismatch)
)
@RoutePolicy("write")
def update_image(
    services: ServicesDependency,
    collection: CollectionName,
    url_signer: UrlSignerDependency,
    image_id: ImageId,
    patch: schemas.ImagePatch,
) -> schemas.StoredImage:
    """Update an image's metadata."""
    record = services.images.update_image(collection, image_id, patch.metadata, patch.source)
    return to_stored_image(record, url_signer)


@router.delete(
    "/images/{image_id:path}",
    operation_id="delete_image",
    status_code=204,
    responses=build_error_responses(ModelMismatch),
)
@RoutePolicy("write")
def delete_image(
    services: ServicesDependency,
    collection: CollectionName,
    image_id: ImageId,
    source: Annotated[
        Source | None,
        Query(description="For a sync: delete the image only if it has `source`, whose file is missing."),
    ] = None,
) -> None:
    """Delete an image with its regions, working copy and thumbnail."""
    services.images.delete_image(collection, image_id, source)
