"""Read, update and delete operations on stored images."""

import threading
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from dataclasses import dataclass

from cachetools import LRUCache, cached

from segsearch.core.ids import check_image_id
from segsearch.core.metadata import Metadata
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.images import ImageRecord, UpsertResult
from segsearch.errors import InvalidRequest
from segsearch.imaging.resize import create_thumbnail
from segsearch.schemas import AddedImage, ImagePage, StoredImage
from segsearch.services.thumbnail_urls import UrlSigner
from segsearch.settings import Settings

COUNT_CACHE_SIZE = 1024
DEFAULT_PAGE_SIZE = 100


@dataclass(frozen=True)
class RecordPage:
    items: list[ImageRecord]
    total: int
    next_cursor: str | None


class ImageService:
    def __init__(self, repositories: Repositories, settings: Settings) -> None:
        self._collections = repositories.collections
        self._images = repositories.images
        self._settings = settings
        # Counting scans every image row, and the result is constant for a collection version.
        cache = LRUCache[object, int](COUNT_CACHE_SIZE)
        cache_by_version = cached(cache, lambda c: (c.id, c.version, c.version_token), threading.Lock())
        self.count_images = cache_by_version(self._images.count_images)

    def list_images(
        self,
        collection_name: str,
        limit: int | None,
        cursor: str | None,
        source: str = "",
        hashes: Sequence[str] = (),
    ) -> RecordPage:
        limit = self._settings.resolve_page_limit(limit, DEFAULT_PAGE_SIZE)
        after_id, total = _decode_cursor(cursor) if cursor else ("", None)
        collection = self._collections.get(collection_name)
        records = self._images.list_records(collection, after_id, limit + 1, source, hashes)
        if not (source or hashes):
            total = self.count_images(collection)
        elif total is None:  # Later pages take it from the cursor: counting again would be quadratic.
            total = self._images.count_images(collection, source, hashes)
        next_cursor = _encode_cursor(records[limit - 1].image_id, total) if records[limit:] else None
        return RecordPage(records[:limit], total, next_cursor)

    def get_image(self, collection_name: str, image_id: str) -> ImageRecord:
        check_image_id(image_id)
        return self._images.get(self._collections.get(collection_name), image_id)

    def update_image(
        self, collection_name: str, image_id: str, patch: Metadata, source: str | None = None
    ) -> ImageRecord:
        check_image_id(image_id)
        collection = self._collections.get(collection_name)
        max_bytes = self._settings.max_metadata_bytes
        return self._images.update_image(collection, image_id, patch, max_bytes, source)

    def delete_image(self, collection_name: str, image_id: str, source: str | None = None) -> None:
        check_image_id(image_id)
        self._images.delete(self._collections.get(collection_name), image_id, source)

    def get_thumbnail(self, collection_name: str, image_id: str, *, large: bool = False) -> bytes:
        check_image_id(image_id)
        jpeg = self._images.get_jpeg(self._collections.get(collection_name), image_id)
        return jpeg if large else create_thumbnail(jpeg)


def _encode_cursor(image_id: str, total: int) -> str:
    return urlsafe_b64encode(f"{image_id}\n{total}".encode()).decode()


def _decode_cursor(cursor: str) -> tuple[str, int | None]:
    try:
        image_id, _, total = urlsafe_b64decode(cursor).decode().partition("\n")
        check_image_id(image_id)
        return image_id, int(total) if total else None
    except ValueError, InvalidRequest:
        raise InvalidRequest("cursor is malformed. Send next_cursor unchanged.") from None


def to_stored_image(record: ImageRecord, url_signer: UrlSigner) -> StoredImage:
    thumbnail_url = url_signer.build_thumbnail_url(record)
    return StoredImage.model_validate({**vars(record), "thumbnail_url": thumbnail_url})


def to_added_image(result: UpsertResult, url_signer: UrlSigner) -> AddedImage:
    image = to_stored_image(result.record, url_signer)
    return AddedImage(**dict(image), status=result.status, metadata_changed=result.metadata_changed)


def to_image_page(page: RecordPage, url_signer: UrlSigner) -> ImagePage:
    items = [to_stored_image(record, url_signer) for record in page.items]
    return ImagePage(items=items, total=page.total, next_cursor=page.next_cursor)
