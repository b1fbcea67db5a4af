"""Thumbnail URLs. If API keys are in use they carry a signed token, because <img> cannot send a key.

A token is signed with the stored hash of the requesting API key. Every gateway can read that hash, so no
separate secret is needed, and a URL never has more permissions than its key currently has.
"""

import base64
import hmac
import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlencode

from segsearch.core.ids import encode_image_id
from segsearch.db.repositories.api_keys import ApiKey, ApiKeyRepository
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.db.repositories.images import ImageRecord
from segsearch.errors import InvalidRequest, Unauthorized

THUMBNAIL_PATH_PREFIX = "/thumbnails/"
_TOKEN_PATTERN = re.compile(r"([0-9a-f]{8})\.([0-9]{1,12})\.([0-9a-f]{32})")


def decode_image_id(segment: str, id_encoding: str | None) -> str:
    """Return the image id that the percent-decoded path `segment` represents under `id_encoding`."""
    if id_encoding != "base64url":
        return segment
    with suppress(ValueError):
        image_id = base64.urlsafe_b64decode(segment + "==").decode()
        if encode_image_id(image_id) == segment.rstrip("="):  # The decoder skips invalid characters.
            return image_id
    raise InvalidRequest("With id_encoding=base64url, image_id must be the base64url of the id's UTF-8.")


def get_content_version(record: ImageRecord) -> str:
    """Return the URL's cache-busting version, which changes when the image is replaced."""
    return record.sha256[:16]


@dataclass(frozen=True)
class UrlSigner:
    collection: str
    key: ApiKey | None = None
    expires_at: int = 0

    @staticmethod
    def with_ttl(ttl_seconds: int, collection: str, key: ApiKey | None) -> UrlSigner:
        """Return a signer whose URLs are stable for `ttl_seconds`, so that browsers can cache them.

        Each URL stays valid for another `ttl_seconds` after that.
        """
        return UrlSigner(collection, key, (int(time.time()) // ttl_seconds + 2) * ttl_seconds)

    def build_thumbnail_url(self, record: ImageRecord) -> str:
        query = {} if self.collection == DEFAULT_COLLECTION else {"collection": self.collection}
        version = get_content_version(record)
        query |= {"id_encoding": "base64url", "version": version}
        if self.key:
            signature = _compute_hmac(self.key, self.expires_at, self.collection, record.image_id, version)
            query["token"] = f"{self.key.id}.{self.expires_at}.{signature}"
        return f"{THUMBNAIL_PATH_PREFIX}{encode_image_id(record.image_id)}?{urlencode(query)}"


def verify_signed_url(path: str, query: Mapping[str, str], api_keys: ApiKeyRepository) -> ApiKey:
    """Return the API key that signed the URL with `path` and `query`, or raise `Unauthorized`."""
    image_id = decode_image_id(path.removeprefix(THUMBNAIL_PATH_PREFIX), query.get("id_encoding"))
    if (token := _TOKEN_PATTERN.fullmatch(query["token"])) and (key := api_keys.find_by_id(token[1])):
        expires_at, collection = int(token[2]), query.get("collection", DEFAULT_COLLECTION)
        signature = _compute_hmac(key, expires_at, collection, image_id, query.get("version", ""))
        if hmac.compare_digest(token[3], signature) and time.time() < expires_at:
            return key
    raise Unauthorized("The URL's token is expired or invalid, or its API key is revoked. Request a new URL.")


def _compute_hmac(key: ApiKey, *values: object) -> str:
    return hmac.new(key.sha256.encode(), json.dumps(values).encode(), "sha256").hexdigest()[:32]
