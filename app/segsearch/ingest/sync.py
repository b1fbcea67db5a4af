"""Compare files with the stored images: which to add, which have moved, and which a sync removes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from segsearch.core.concurrency import map_ordered
from segsearch.core.metadata import Metadata, apply_merge_patch, is_same_metadata
from segsearch.core.uploads import Upload, compute_sha256
from segsearch.errors import InvalidRequest
from segsearch.ingest.file_discovery import find_image_files
from segsearch.ingest.metadata_file import MetadataRow, match_rows
from segsearch.ingest.source_hash import SourceHasher, hash_components

HASH_THREAD_COUNT = 4
LOOKUP_BATCH_SIZE = 50
"""Hashes per lookup. Their query string must fit in a proxy's 8 kB request line."""


@dataclass(frozen=True)
class SourceImage:
    """A stored image that was added from a file."""

    image_id: str
    source: str
    sha256: str
    metadata: Metadata = field(default_factory=dict, compare=False)
    version_tag: str | None = None


@dataclass(frozen=True)
class ImportPlan:
    uploads: list[Upload]
    unchanged_files: list[str]
    """Paths of the files that are stored as they are, and so have no upload."""
    moves: dict[str, str]
    """The new source of each moved file, by its old source."""
    moved_ids: set[str]
    """Ids of the uploads that give a stored image the new path of its file."""
    stale_images: list[SourceImage]
    """Images whose file is missing or now has another id."""
    unmounted_images: dict[Path, list[SourceImage]]
    """Images whose file is missing from a directory that now has no images, like an empty mount point."""


class ImportFiles:
    """The image files under `paths`, with their metadata `rows`."""

    def __init__(
        self, paths: Sequence[Path], rows: Sequence[MetadataRow] = (), machine_name: str = ""
    ) -> None:
        self.directories = [path for path in paths if path.is_dir()]
        self.listing = find_image_files(paths)
        self.rows_by_file, self.unmatched_rows = match_rows(rows, self.listing.files)
        self.hasher = SourceHasher(machine_name)
        self.stop = threading.Event()
        """Set it to end the import early. A plan that it interrupted must not be executed."""
        self._files = {self.hasher.hash_path(file.root, file.path): file for file in self.listing.files}
        self._roots = {self.hasher.hash_path(root, root): root for root in self.directories}
        self._unreadable_prefixes = tuple(
            f"{self.hasher.hash_path(root, path)}/"
            for path, _ in self.listing.unreadable_paths
            for root in self.directories
            if path.is_relative_to(root)
        )

    def create_plan(
        self,
        stored_images: Sequence[SourceImage],
        find_images: Callable[[Sequence[str]], Iterable[SourceImage]] | None = None,
        *,
        replace: bool = False,
        sync: bool = False,
        skip_deleted: bool = False,
    ) -> ImportPlan:
        """Plan an import, given the `stored_images` that came from `directories`.

        `find_images` looks up other stored images by SHA-256, and is None if there are none.
        """
        if sync and len(self.directories) != 1:
            raise InvalidRequest("A sync needs exactly one existing directory. Is its drive mounted?")
        version_tags = {source: _read_version_tag(file.path) for source, file in self._files.items()}
        unchanged = {
            i.source for i in stored_images if i.version_tag and i.version_tag == version_tags.get(i.source)
        }
        can_have_moves = find_images or any(image.source not in unchanged for image in stored_images)
        sources = [source for source in self._files if can_have_moves and source not in unchanged]
        paths = (self._files[source].path for source in sources)
        hashes = dict(zip(sources, map_ordered(self._hash_file, paths, HASH_THREAD_COUNT), strict=True))

        images = {image.image_id: image for image in stored_images}
        stored_files = {(image.source, image.sha256) for image in stored_images}
        new_hashes = sorted({h for s, h in hashes.items() if h and (s, h) not in stored_files})
        for batch in batched(new_hashes, LOOKUP_BATCH_SIZE, strict=False):
            images |= {image.image_id: image for image in (find_images(batch) if find_images else ())}
        moves = self._find_moves(hashes, list(images.values()))
        images_by_source = defaultdict(list)
        move_targets = set(moves.values())
        for image in images.values():
            # An image whose file was overwritten by a moved one belongs to no file.
            if image.source in moves or image.source not in move_targets:
                images_by_source[moves.get(image.source, image.source)].append(image)

        moved_ids = {image.image_id for image in images.values() if image.source in moves}
        replaceable_ids = moved_ids | {image.image_id for image in stored_images if sync}
        uploads = [
            Upload(
                self._files[source].path,
                image_id,
                metadata,
                replace or image_id in replaceable_ids,
                source,
                version_tags[source],
                merge_metadata=True,
                skip_deleted=skip_deleted,
                sha256=hashes.get(source),
            )
            for source, image_id, metadata in self._assign_ids(
                images_by_source, moved_ids | {i.image_id for i in stored_images}, sync
            )
        ]
        upload_ids = {upload.image_id for upload in uploads}
        # Without `sync`, only a default id that a row has replaced is removed.
        unused_images = [
            image
            for image in stored_images
            if image.image_id not in upload_ids
            and (
                sync or (image.source in self._files and image.image_id == self._files[image.source].image_id)
            )
        ]
        changed_uploads, unchanged_files = [], []
        for upload in uploads:
            if _is_stored(upload, images.get(upload.image_id or "")):
                unchanged_files.append(str(upload.file))
            else:
                changed_uploads.append(upload)
        return ImportPlan(
            changed_uploads,
            unchanged_files,
            moves,
            moved_ids,
            *self._split_unused_images(unused_images, moves),
        )

    def _hash_file(self, path: Path) -> str:
        with suppress(OSError), path.open("rb") as file:  # The upload reports the error.
            return "" if self.stop.is_set() else compute_sha256(file)
        return ""

    def _find_moves(self, hashes: Mapping[str, str], images: Sequence[SourceImage]) -> dict[str, str]:
        """Map the old source of each moved file to its new one, given the `hashes` of the changed files."""
        stored_files = {(image.source, image.sha256) for image in images}
        new_hashes = {s: sha256 for s, sha256 in hashes.items() if sha256 and (s, sha256) not in stored_files}
        roots_by_hash = {sha256: self._files[source].root for source, sha256 in new_hashes.items()}
        old_hashes = {
            image.source: image.sha256
            for image in images
            if image.sha256 in roots_by_hash
            and self._is_missing_from_source(image, new_hashes, roots_by_hash[image.sha256])
        }
        moves = self._pair_sources(old_hashes, new_hashes)
        stored_sources, targets = {image.source for image in images}, set(moves.values())

        # Outside a chain of renames, the path decides: a replaced file is an edit, also if its old content
        # remains as chair.old.jpg, or if its new content comes from another imported file.
        return {
            old: new
            for old, new in moves.items()
            if old in targets or new in moves or (old not in self._files and new not in stored_sources)
        }

    def _is_missing_from_source(
        self, image: SourceImage, new_hashes: Mapping[str, str], new_root: Path
    ) -> bool:
        """Return whether the file of `image` is known to be no longer at its source."""
        if image.source in self._files:
            return image.source in new_hashes
        if image.source.partition("/")[0] in self._roots:
            return not f"{image.source}/".startswith(self._unreadable_prefixes)
        # A default id starts with the name of the root directory, which may have been renamed.
        possible_root = new_root.resolve().parent / image.image_id.partition("/")[0]
        if (root := self.hasher.find_root(image.source, possible_root)) is None:
            return False
        with suppress(OSError):
            path, exists = self.hasher.find_path(root, image.source)
            return not exists or self._hash_file(path) not in ("", image.sha256)
        return False

    def _pair_sources(self, old_hashes: Mapping[str, str], new_hashes: Mapping[str, str]) -> dict[str, str]:
        """Pair sources with equal hashes. Those whose paths have the longest common suffix pair first."""
        old_root_hashes = sorted({source.partition("/")[0] for source in old_hashes})
        moved_hashes = set(old_hashes.values())
        unpaired = {source: sha256 for source, sha256 in new_hashes.items() if sha256 in moved_hashes}
        pairs: dict[str, str] = {}
        for length in range(max((source.count("/") for source in old_hashes), default=0), -1, -1):
            old_sources = defaultdict(list)
            for source in sorted(old_hashes.keys() - pairs.keys()):
                old_sources[old_hashes[source], *source.split("/")[::-1][:length]].append(source)
            for source, sha256 in list(unpaired.items()):
                suffix = self._files[source].path.parts[::-1][:length]
                for root_hash in old_root_hashes:
                    if candidates := old_sources.get((sha256, *hash_components(root_hash, suffix))):
                        pairs[candidates.pop()] = source
                        del unpaired[source]
                        break
        return pairs

    def _assign_ids(
        self, images_by_source: Mapping[str, list[SourceImage]], stored_ids: Container[str], sync: bool
    ) -> Iterator[tuple[str, str, Metadata | None]]:
        """Yield each upload's source, id and metadata. A file keeps its ids unless a row assigns one."""
        explicit_ids = {row.image_id for rows in self.rows_by_file.values() for row in rows}
        for source, file in self._files.items():
            images = [
                image for image in images_by_source.get(source, ()) if image.image_id not in explicit_ids
            ]
            # An image that moved away from this path still has the default id.
            default_id = f"{file.image_id}~{source[-8:]}" if file.image_id in stored_ids else file.image_id
            for row in self.rows_by_file.get(file) or (None,):
                if row and row.image_id:
                    # The row renames the image that this import removes, which passes on its metadata.
                    old = [i for i in images if sync or i.image_id == file.image_id]
                    inherited = old[0].metadata if old and row.image_id not in stored_ids else {}
                    yield source, row.image_id, inherited | row.metadata
                else:
                    for image_id in [image.image_id for image in images] or [default_id]:
                        yield source, image_id, row.metadata if row else None

    def _split_unused_images(
        self, images: Sequence[SourceImage], moves: Mapping[str, str]
    ) -> tuple[list[SourceImage], dict[Path, list[SourceImage]]]:
        """Return the stale and the unmounted images. Those under an unreadable path are neither."""
        stale_images: list[SourceImage] = []
        unmounted_images = defaultdict(list)
        parents = {file.path.parent for file in self.listing.files} if images else set()
        image_directories = parents.union(*(parent.parents for parent in parents))
        for image in images:
            if not f"{image.source}/".startswith(self._unreadable_prefixes):
                source = moves.get(image.source, image.source)
                path, exists = self.hasher.find_path(self._roots[source.partition("/")[0]], source)
                if exists or path in image_directories:
                    stale_images.append(image)
                else:
                    unmounted_images[path].append(image)
        return stale_images, dict(unmounted_images)


def _is_stored(upload: Upload, image: SourceImage | None) -> bool:
    if image is None or image.source != upload.source:
        return False
    # A file whose version tag changed is uploaded even if its content is the same, to store the new tag.
    has_same_content = (
        image.version_tag == upload.version_tag if image.version_tag else image.sha256 == upload.sha256
    )
    return has_same_content and (
        not upload.metadata
        or is_same_metadata(image.metadata, apply_merge_patch(image.metadata, upload.metadata))
    )


def _read_version_tag(path: Path) -> str | None:
    with suppress(OSError):  # The upload reports the error.
        stat_result = path.stat()
        return f"{stat_result.st_size} {stat_result.st_mtime_ns} {stat_result.st_ctime_ns}"
    return None
