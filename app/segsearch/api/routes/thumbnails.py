"""Routes that return images as JPEG thumbnails and previews."""

from typing import Annotated, Any

from fastapi import APIRouter, File, Query, Response

from segsearch.api import forms
from segsearch.api.dependencies import CollectionName, ImageId, ServicesDependency
from segsearch.api.error_handlers import build_error_responses
from segsearch.api.policy import RoutePolicy
from segsearch.errors import InvalidRequest, NotAPhoto, NotFound, UnreadablePhoto
from segsearch.services.thumbnail_urls import get_content_version

router = APIRouter(tags=["images"], route_class=forms.StrictRoute)

JPEG_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"image/jpeg": {"schema": {"type": "string", "format": "binary"}}}}
}


@router.get(
    "/thumbnails/{image_id:path}",
    operation_id="get_thumbnail",
    response_class=Response,
    responses=JPEG_RESPONSES,
)
@RoutePolicy("read", "thumbnails", accepts_signed_url=True)
def get_thumbnail(
    services: ServicesDependency,
    collection: CollectionName,
    image_id: ImageId,
    large: Annotated[bool, Query(description="Return up to 512 pixels per side.")] = False,
    version: Annotated[
        str | None, Query(description="The content version. A replaced image returns 404.")
    ] = None,
    token: Annotated[
        str | None, Query(description="The signature from `thumbnail_url`, accepted instead of an API key.")
    ] = None,
) -> Response:
    """Return an upright sRGB JPEG of at most 320 pixels per side, without the original's metadata."""
    jpeg = services.images.get_thumbnail(collection, image_id, large=large)
    if version and version != get_content_version(services.images.get_image(collection, image_id)):
        raise NotFound("The image was replaced, so version is outdated. Request a new thumbnail_url.")
    cache_directive = f"max-age={services.settings.link_seconds}" if version else "no-cache"
    return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": f"private, {cache_directive}"})


@router.post(
    "/preview",
    operation_id="preview",
    response_class=Response,
    responses=JPEG_RESPONSES | build_error_responses(InvalidRequest, UnreadablePhoto, NotAPhoto),
)
@RoutePolicy("read", "queries", "file")
def create_preview(services: ServicesDependency, form: Annotated[forms.Preview, File()]) -> Response:
    """Convert an image to an upright JPEG of at most 512 pixels per side.

    Use it in browsers that cannot display HEIC or TIFF. The image is not stored.
    """
    return Response(services.analyser.decode_file(form.file.file).jpeg, media_type="image/jpeg")
