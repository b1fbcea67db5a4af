"""Hash an image's source path, so that the service can compare sources but not read them.

A source is the hash of the root directory, then that of each path component: `9f…/3c…/e1…`. A directory's
source is therefore a prefix of the sources of its contents.
"""

import hashlib
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_state_path

from segsearch.ingest.file_discovery import get_directory_name


def hash_host_name() -> str:
    return _hash_text(platform.node())


def hash_components(root_hash: str, components: Iterable[str]) -> list[str]:
    return [_hash_text(root_hash + component) for component in components]


class SourceHasher:
    """Maps paths to sources and back, for one import.

    `machine_name` distinguishes machines that have different files at the same path. It is empty on the
    machine that has the database, because laptops and containers change their host names.
    """

    def __init__(self, machine_name: str) -> None:
        self._machine_name = machine_name
        self._state_directory = user_state_path("segsearch") / "roots" / _hash_text(machine_name)
        self._get_root_hash = cache(self._hash_root)
        self._get_root = cache(self._read_root)
        self._get_children = cache(_list_children)

    def hash_path(self, root: Path, path: Path) -> str:
        root_hash = self._get_root_hash(root)
        return "/".join([root_hash, *hash_components(root_hash, path.parts[len(root.parts) :])])

    def record_root(self, root: Path) -> None:
        """Store the path of `root` on this machine, so that a later import can tell whether it was moved."""
        with suppress(OSError):  # Without the record, a moved directory is imported as a copy.
            self._state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._state_directory / self._get_root_hash(root)).write_bytes(os.fsencode(root.resolve()))

    def find_root(self, source: str, possible_root: Path) -> Path | None:
        """Return the root of `source` if it is `possible_root` or was recorded on this machine."""
        root_hash = source.partition("/")[0]
        return possible_root if self._get_root_hash(possible_root) == root_hash else self._get_root(root_hash)

    def find_path(self, root: Path, source: str) -> tuple[Path, bool]:
        """Return the path of `source` and True, or its deepest existing parent and False."""
        path, (root_hash, *component_hashes) = root, source.split("/")
        for component_hash in component_hashes:
            if (child := self._get_children(path, root_hash).get(component_hash)) is None:
                return path, False
            path = child
        return path, True

    def _hash_root(self, root: Path) -> str:
        return _hash_text(f"{self._machine_name}\0{root.resolve()}\0{get_directory_name(root)}")

    def _read_root(self, root_hash: str) -> Path | None:
        try:
            return Path(os.fsdecode((self._state_directory / root_hash).read_bytes()))
        except OSError:
            return None


def _list_children(directory: Path, root_hash: str) -> dict[str, Path]:
    children = list(directory.iterdir()) if directory.is_dir() else []
    return dict(zip(hash_components(root_hash, (child.name for child in children)), children, strict=True))


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
