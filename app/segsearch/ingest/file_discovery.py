"""Find the image files under a list of paths, and assign their ids."""

import json
import os
import re
import stat
import unicodedata
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

from segsearch.imaging.formats import HEADER_BYTES, detect_format

_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".heic", ".heif", ".hif"),
    *(".avif", ".webp", ".tif", ".tiff", ".gif", ".bmp"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"),
}
# Each pattern is matched against the end of a lower-case "parent/name". A directory's name ends in "/".
# The web page applies the same patterns to an uploaded directory.
_EXCLUDED_PATTERNS: dict[str, re.Pattern[str]] = {
    kind: re.compile("|".join(patterns.values()))
    for kind, patterns in json.loads(resources.read_binary("segsearch", "web/excluded-paths.json")).items()
}


@dataclass(frozen=True)
class ImageFile:
    path: Path
    image_id: str
    root: Path = field(default=Path(), compare=False)
    """The directory whose name is the first component of the default id."""


@dataclass(frozen=True)
class FileListing:
    files: list[ImageFile]
    """In argument order, and sorted by id within each directory argument."""
    skipped: Counter[str]
    """Number of skipped entries by kind: a file suffix, "no extension", "special file", "trash", "preview",
    "snapshot" or "hidden". An excluded directory is not scanned, and counts as one entry."""
    unreadable_paths: list[tuple[Path, str]]
    """(path, cause) for each path that is missing or cannot be opened."""


def find_image_files(paths: Sequence[Path]) -> FileListing:
    """List the files in `paths`, and recursively the images in its directories.

    An image in a directory has the id `DIRECTORY_NAME/relative/path.jpg`, and a file argument has the id
    `PARENT_NAME/name.jpg`. Different files can have the same id if their directories have the same name.
    """
    walker = _DirectoryWalker()
    for path in paths:
        walker.add_path(path)
    return FileListing(list(walker.files.values()), walker.skipped, walker.unreadable_paths)


class _DirectoryWalker:
    def __init__(self) -> None:
        self.files: dict[tuple[Path, str], ImageFile] = {}
        """Keyed by resolved directory and file name, so that a file under two arguments is listed once."""
        self.skipped: Counter[str] = Counter()
        self.unreadable_paths: list[tuple[Path, str]] = []
        self._visited_directories: set[Path] = set()

    def add_path(self, path: Path) -> None:
        try:
            mode = path.stat().st_mode
            if stat.S_ISDIR(mode):
                self._add_directory(path)
            elif stat.S_ISREG(mode):
                path.open("rb").close()
                image_id = _make_image_id(Path(get_directory_name(path.parent), path.name))
                file = ImageFile(path, image_id, path.parent)
                self.files.setdefault((path.parent.resolve(), path.name), file)
            else:
                # Reading a pipe or a device could block indefinitely.
                self.unreadable_paths.append((path, "Not a regular file"))
        except OSError as error:
            self._record_error(path, error)

    def _add_directory(self, root: Path) -> None:
        entries = []
        root_name = get_directory_name(root)
        pending_directories = deque([root])
        while pending_directories:
            directory = pending_directories.popleft()
            resolved_directory = directory.resolve()
            if resolved_directory in self._visited_directories:
                continue
            self._visited_directories.add(resolved_directory)
            image_paths, subdirectories = self._scan_directory(directory)
            entries += [
                (_make_image_id(root_name / path.relative_to(root)), resolved_directory, path)
                for path in image_paths
            ]
            for subdirectory in subdirectories:
                # Visit symlinks last, so that a directory is first reached by its real path.
                if subdirectory.is_symlink():
                    pending_directories.append(subdirectory)
                else:
                    pending_directories.appendleft(subdirectory)
        for image_id, resolved_directory, path in sorted(entries):
            self.files.setdefault((resolved_directory, path.name), ImageFile(path, image_id, root))

    def _scan_directory(self, directory: Path) -> tuple[list[Path], list[Path]]:
        """Return the image files and subdirectories directly in `directory`."""
        image_paths: list[Path] = []
        subdirectories: list[Path] = []
        try:
            entries = sorted(directory.iterdir())
        except OSError as error:
            self._record_error(directory, error)
            entries = []
        directory_name = get_directory_name(directory)
        for path in entries:
            try:
                mode = path.stat().st_mode
                if kind := _get_skipped_kind(path, directory_name, mode):
                    self.skipped[kind] += 1
                else:
                    (subdirectories if stat.S_ISDIR(mode) else image_paths).append(path)
            except OSError as error:
                self._record_error(path, error)
        return image_paths, subdirectories

    def _record_error(self, path: Path, error: OSError) -> None:
        self.unreadable_paths.append((path, error.strerror or str(error)))


def _get_skipped_kind(path: Path, parent_name: str, mode: int) -> str | None:
    """Return the `FileListing.skipped` key of `path`, or None for an image or a directory to scan."""
    name = f"{parent_name}/{path.name}{'/' if stat.S_ISDIR(mode) else ''}".lower()
    for kind, pattern in _EXCLUDED_PATTERNS.items():
        if pattern.search(name):
            return kind
    if not stat.S_ISREG(mode):
        return None if stat.S_ISDIR(mode) else "special file"
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        # The suffix is sufficient, so that a corrupt image fails instead of being skipped.
        if suffix in _IMAGE_SUFFIXES or detect_format(file.read(HEADER_BYTES)):
            return None
    return "hidden" if path.name.startswith(".") else _make_image_id(Path(suffix or "no extension"))


def get_directory_name(directory: Path) -> str:
    """Return the name of `directory`, resolving `.` and `..` but not symlinks."""
    return directory.resolve().name if directory.name in {"", ".."} else directory.name


def _make_image_id(path: Path) -> str:
    """Return `path` in NFC. Non-UTF-8 bytes are backslash-escaped, which keeps such names distinct."""
    return unicodedata.normalize("NFC", os.fsencode(path.as_posix()).decode("utf-8", "backslashreplace"))
