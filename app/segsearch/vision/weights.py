"""Find and verify pretrained files, in a local directory or on the Hugging Face hub."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from segsearch.errors import ModelUnavailable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str
    sha256: str | None
    """If None, the file is not pinned, and only its tensor names and shapes are validated."""
    name: str = "model.safetensors"

    @property
    def url(self) -> str:
        return f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{self.name}"

    @property
    def relative_path(self) -> Path:
        """The file's path in a weights directory."""
        return Path(Path(self.repository).name, self.name)


@dataclass(frozen=True)
class VerifiedFile:
    path: Path
    sha256: str


def find_weights(file: HubFile, weights_directory: Path | None) -> VerifiedFile:
    """Return a verified local copy. No network call is made if `weights_directory` is set or it is cached."""
    if weights_directory is None:
        return _verify_file(_download_file(file), file)
    nested_path, top_level_path = weights_directory / file.relative_path, weights_directory / file.name
    if nested_path.is_file():
        return _verify_file(nested_path, file)
    # A model may use two backbones, and the top-level file may belong to the other one.
    with suppress(ModelUnavailable):
        return _verify_file(top_level_path, file)
    raise ModelUnavailable(
        f"Weights directory {weights_directory} has no valid {file.name} for {file.repository}. "
        f"Save {file.url} as {nested_path}."
    )


def _verify_file(path: Path, file: HubFile) -> VerifiedFile:
    try:
        status = path.stat()
        sha256 = _compute_sha256(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError as error:
        raise ModelUnavailable(f"Cannot read {path}: {error.strerror}.") from error
    if file.sha256 not in (None, sha256):
        raise ModelUnavailable(
            f"{path.resolve()} has SHA-256 {sha256}; expected {file.sha256}. Replace it with {file.url}."
        )
    return VerifiedFile(path, sha256)


@cache
def _compute_sha256(path: Path, _version: tuple[int, ...]) -> str:
    """Hash each `_version` of a file once, because several graphs share one file of 1.5 GB."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _download_file(file: HubFile) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(file.repository, file.name, revision=file.revision)
    if isinstance(cached_path, str):
        return Path(cached_path)
    log.info("Downloading %s", file.url)
    try:
        return Path(hf_hub_download(file.repository, file.name, revision=file.revision))
    except Exception as error:  # Hub, HTTP client and disk errors have no narrower base class.
        cause = str(error).strip().partition("\n")[0]
        raise ModelUnavailable(
            f"Cannot download {file.url} ({cause}). Check the network, or save the file as "
            f"DIRECTORY/{file.relative_path} and set SEGSEARCH_WEIGHTS=DIRECTORY."
        ) from error
