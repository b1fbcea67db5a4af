"""Request and response models of /images."""

from typing import Annotated, Literal

from pydantic import Field

from segsearch.schemas.base import (
    IMAGE_EXAMPLE,
    Metadata,
    Problem,
    RequestModel,
    ResponseModel,
    make_example_config,
)

UpsertStatus = Literal["added", "updated", "unchanged"]
SOURCE_PATTERN = "^[0-9a-f/]*$"
Source = Annotated[str, Field(pattern=SOURCE_PATTERN, max_length=4096)]
DATABASE_HOST_HEADER = "X-Database-Host"
"""A hash of the service's host name, sent with `GET /images?limit=1` if the database is on that machine."""
_STORED_IMAGE_EXAMPLE = IMAGE_EXAMPLE | {
    "concepts": ["horse", "person", "grass"],
    "sha256": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
    "source": None,
}


class StoredImage(ResponseModel):
    model_config = make_example_config(**_STORED_IMAGE_EXAMPLE)

    image_id: str
    width: int
    height: int
    concepts: list[str]
    metadata: Metadata
    sha256: str
    """The SHA-256 hash of the uploaded file."""
    source: str | None
    """The hashed source path, if the upload included one."""
    thumbnail_url: str


class AddedImage(StoredImage):
    model_config = make_example_config(**_STORED_IMAGE_EXAMPLE, status="added")

    status: UpsertStatus
    """`unchanged` means that the id already had the same file, even if its metadata changed."""
    metadata_changed: bool = False
    """Whether the request changed the metadata of an existing id."""


class ImagePage(ResponseModel):
    model_config = make_example_config(items=[_STORED_IMAGE_EXAMPLE], total=1, next_cursor=None)

    items: list[StoredImage]
    total: int
    next_cursor: str | None


class BatchItem(ResponseModel):
    image_id: str
    status: UpsertStatus | None
    error: Problem | None


class Batch(ResponseModel):
    model_config = make_example_config(items=[{"image_id": "17.jpg", "status": "added", "error": None}])

    items: list[BatchItem]


class ImagePatch(RequestModel):
    model_config = make_example_config(metadata={"price": 35, "shop": None})

    metadata: Metadata
    """Applied to the image's metadata as an RFC 7396 merge patch: null removes a field."""
    source: Source | None = None
    """The new `source`, if the image's file has moved."""
