"""An image file to add, as the client, the HTTP API and the ingest pipeline pass it on."""

import hashlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO, cast

from segsearch.core.metadata import Metadata
from segsearch.errors import Conflict, InvalidRequest, SegsearchError, TooLarge, UnreadablePhoto

FILE_ERRORS = (InvalidRequest, UnreadablePhoto, TooLarge, Conflict, OSError)
"""Errors that affect a single file and must not abort the batch."""


class PreviouslyDeleted(Conflict):
    """The upload has `skip_deleted`, and an image with the same file was deleted."""


@dataclass(frozen=True)
class Upload:
    file: Path | BinaryIO
    image_id: str | None = None
    """None derives the id from the file's SHA-256."""
    metadata: Metadata | None = None
    """None keeps the stored metadata."""
    replace: bool = False
    """Overwrite a different image that has `image_id`."""
    source: str | None = None
    """Hash of the file's path. A file can replace an earlier one with the same `source`."""
    version_tag: str | None = None
    """Changes whenever the file changes, so that an unchanged file need not be read."""
    merge_metadata: bool = False
    """Apply `metadata` as a JSON Merge Patch instead of replacing the stored metadata."""
    skip_deleted: bool = False
    """Raise `PreviouslyDeleted` instead of adding a file whose image a user has deleted."""
    sha256: str | None = None
    """The file's hash, if the caller has it. It only decides whether the file needs to be sent."""

    def open(self) -> AbstractContextManager[BinaryIO]:
        return self.file.open("rb") if isinstance(self.file, Path) else nullcontext(self.file)


def compute_sha256(file: BinaryIO) -> str:
    file.seek(0)
    return hashlib.file_digest(cast(BufferedIOBase, file), "sha256").hexdigest()


def to_file_error(error: SegsearchError | OSError) -> SegsearchError:
    if isinstance(error, OSError):
        return UnreadablePhoto(f"Cannot read the file: {error.strerror or error}.")
    return error
