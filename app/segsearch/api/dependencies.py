"""FastAPI dependencies shared by the routes."""

from posixpath import basename, normpath
from typing import Annotated, Literal

from fastapi import Depends, Path, Query, Request
from starlette.concurrency import run_in_threadpool

from segsearch.api.proxy_detection import is_proxied
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.errors import InvalidRequest
from segsearch.services.container import Services
from segsearch.services.thumbnail_urls import UrlSigner, decode_image_id


async def _get_services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _get_collection_name(
    collection: Annotated[str, Query(description="The collection name.")] = DEFAULT_COLLECTION,
) -> str:
    return collection


ServicesDependency = Annotated[Services, Depends(_get_services)]
CollectionName = Annotated[str, Depends(_get_collection_name)]


async def _create_url_signer(
    request: Request, services: ServicesDependency, collection: CollectionName
) -> UrlSigner:
    return UrlSigner.with_ttl(services.settings.link_seconds, collection, request.state.key)


async def _get_image_id(
    request: Request,
    services: ServicesDependency,
    collection: CollectionName,
    image_id: Annotated[str, Path(description="The image id, encoded as `id_encoding` specifies.")],
    id_encoding: Annotated[
        Literal["percent", "base64url"],
        Query(
            description="`percent`: `image_id` is percent-encoded, slashes included. `base64url`: it is the "
            "unpadded base64url of the id's UTF-8, which reverse proxies do not alter."
        ),
    ] = "percent",
) -> str:
    # A path that still contains %2F was not normalised.
    if (
        id_encoding == "percent"
        and request.method not in ("GET", "HEAD")
        and b"%2f" not in request.scope["raw_path"].lower()
        and await run_in_threadpool(_is_ambiguous_id, request, services, collection, image_id)
    ):
        raise InvalidRequest(
            f"image_id {image_id!r} is ambiguous: a proxy may have normalised another id to this path. "
            "Send the id's unpadded base64url with ?id_encoding=base64url."
        )
    return decode_image_id(image_id, id_encoding)


def _is_ambiguous_id(request: Request, services: Services, collection: str, image_id: str) -> bool:
    """Return whether a proxy may have produced `image_id` from another id.

    nginx decodes %2F, merges slashes and resolves dot segments: `shop//a.jpg` becomes `shop/a.jpg`, and
    `/a.jpg` becomes `a.jpg`. A remote proxy can be undetectable, so an id with a slash is always checked.
    """
    has_slash, has_proxy = "/" in image_id, is_proxied(request)
    if has_slash == has_proxy:
        return has_proxy
    services.images.get_image(collection, image_id)  # Raises `NotFound` for an invalid id.
    path = normpath(f"/images/{image_id}")
    other_ids = services.repositories.images.list_unnormalised_ids(
        services.repositories.collections.get(collection), basename(path)
    )
    return any(other_id != image_id and normpath(f"/images/{other_id}") == path for other_id in other_ids)


ImageId = Annotated[str, Depends(_get_image_id)]
UrlSignerDependency = Annotated[UrlSigner, Depends(_create_url_signer)]
