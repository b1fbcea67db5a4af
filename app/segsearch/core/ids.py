"""Validation of image ids."""

import base64
import unicodedata

from segsearch.errors import InvalidRequest

MAX_ID_LENGTH = 640
"""Upper bound of SEGSEARCH_MAX_ID_LENGTH. A Postgres index entry has at most 2,704 bytes, 4 per character."""


def has_control_characters(text: str) -> bool:
    """Return whether `text` contains control characters or lone surrogates."""
    return any(unicodedata.category(c) in ("Cc", "Cs") for c in text)


def check_image_id(image_id: str, max_length: int = MAX_ID_LENGTH) -> None:
    """Validate an id. Lookups use the default `max_length`, since older ids can exceed the setting."""
    if not isinstance(image_id, str):
        raise InvalidRequest(f"An image id must be a string, not {type(image_id).__name__}.")
    if not 0 < len(image_id) <= max_length:
        raise InvalidRequest(f"An image id must have 1 to {max_length} characters, not {len(image_id):,}.")
    if image_id in (".", "..") or has_control_characters(image_id):
        raise InvalidRequest("An image id must not be '.' or '..', or contain control characters.")


def encode_image_id(image_id: str) -> str:
    """Return the unpadded base64url of `image_id`, which no proxy or URL parser alters."""
    return base64.urlsafe_b64encode(image_id.encode()).decode().rstrip("=")
