"""The client's public methods. `HttpClient` and `LocalClient` implement the abstract ones."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, Self, cast

from segsearch import schemas
from segsearch.client.results import QuerySession, ResultPage
from segsearch.core.metadata import Metadata, check_metadata
from segsearch.core.search_methods import Descriptor, Detector
from segsearch.core.uploads import PreviouslyDeleted, Upload
from segsearch.errors import InvalidRequest, NotFound, SegsearchError, UnreadablePhoto
from segsearch.schemas.base import validate_request

if TYPE_CHECKING:
    from PIL.Image import Image

    from segsearch.client.admin import DatabaseAdmin
    from segsearch.ingest.metadata_file import MetadataRow
    from segsearch.ingest.sync import ImportFiles, ImportPlan, SourceImage
    from segsearch.settings import Settings

type ImageInput = str | PathLike[str] | bytes | IO[bytes] | Image
"""A path, a file's bytes, a binary file object or a Pillow image."""
type Coordinates = Sequence[float] | str
"""Pixels of the upright, full-size image: (x0, y0, x1, y1) for a box, (x, y) for a point."""
type ExampleInput = str | Mapping[str, Any]
"""An image id, or a mapping with `image_id` and `box`."""


@dataclass(frozen=True)
class QueryInput:
    """The query image of a call: `content` or the stored `image_id`, with an optional `box` or `point`."""

    content: bytes | None = None
    image_id: str | None = None
    box: str | None = None
    point: str | None = None


@dataclass(frozen=True)
class ImportEvent:
    """What an import did with one file or stored image."""

    status: Literal["added", "updated", "unchanged", "moved", "removed", "kept", "failed", "left deleted"]
    name: str
    """The file's path, or the id of an image that was removed, or kept under an empty directory."""
    error: SegsearchError | None = None


class Client(ABC):
    """A connection to one collection. It is thread-safe, and every failure is a `SegsearchError`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.collection = settings.collection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add_image(
        self,
        image: ImageInput,
        image_id: str | None = None,
        metadata: Metadata | None = None,
        *,
        replace: bool = False,
    ) -> schemas.AddedImage:
        """Add an image, and return once it is searchable. `image_id` defaults to a hash of the file."""
        [outcome] = self._add_uploads([Upload(BytesIO(_read_image(image)), image_id, metadata, replace)])
        if isinstance(outcome, SegsearchError):
            raise outcome
        return outcome

    def add_images(
        self, images: Iterable[ImageInput | Mapping[str, Any]]
    ) -> list[schemas.AddedImage | SegsearchError]:
        """Add images in parallel, and return each one's record or error, in order.

        An item is an image, or a mapping of the arguments of `add_image`.
        """
        if isinstance(images, str):
            raise InvalidRequest("images must be a list. Use add_image or add_directory for one path.")
        return list(
            self._add_uploads(_to_upload(**i) if isinstance(i, Mapping) else _to_upload(i) for i in images)
        )

    def add_directory(
        self,
        directory: str | PathLike[str],
        metadata: str | PathLike[str] | None = None,
        *,
        sync: bool = False,
        **csv_options: Any,
    ) -> list[ImportEvent]:
        """Import `directory` as `segsearch add` does. `metadata` is a CSV or JSON Lines file.

        `csv_options` are `encoding`, `decimal`, `date_order` and `text`, as in that command.
        """
        from segsearch.ingest.column_types import CsvOptions
        from segsearch.ingest.metadata_file import read_metadata_file

        rows = read_metadata_file(Path(metadata), CsvOptions(**csv_options)) if metadata else ()
        files = self.find_files([Path(directory)], rows)
        return list(self.run_import(files, self.plan_import(files, sync=sync)))

    def find_files(self, paths: Sequence[Path], rows: Sequence[MetadataRow] = ()) -> ImportFiles:
        """List the image files under `paths`: the first step of an import."""
        from segsearch.ingest.sync import ImportFiles

        return ImportFiles(paths, rows, "" if self._is_database_local() else platform.node())

    def plan_import(
        self,
        files: ImportFiles,
        *,
        replace: bool = False,
        sync: bool = False,
        skip_deleted: bool = False,
    ) -> ImportPlan:
        """Compare `files` with the collection, and change nothing. `skip_deleted` needs a data directory."""
        stored_images: list[SourceImage] = []
        for directory in files.directories:
            source = files.hasher.hash_path(directory, directory)
            # Check the prefix again: a proxy that drops the query string must not cause deletions.
            stored_images += (i for i in self._iter_source_images(source, ()) if i.source.startswith(source))
        has_other_images = self.list_images(limit=1).total > len(stored_images)
        find_images = partial(self._iter_source_images, "") if has_other_images else None
        return files.create_plan(
            stored_images, find_images, replace=replace, sync=sync, skip_deleted=skip_deleted
        )

    def run_import(
        self, files: ImportFiles, plan: ImportPlan, *, allow_empty: bool = False
    ) -> Iterator[ImportEvent]:
        """Execute `plan` while the iterator is consumed. `allow_empty` also removes `unmounted_images`."""
        for root in {file.root for file in files.listing.files}:
            files.hasher.record_root(root)
        for path, cause in files.listing.unreadable_paths:
            yield ImportEvent("failed", str(path), InvalidRequest(cause))
        for row, cause in files.unmatched_rows:
            yield ImportEvent("failed", f"Line {row.line}", InvalidRequest(cause))
        yield from (ImportEvent("unchanged", name) for name in plan.unchanged_files)
        failed_sources = set()
        for upload, outcome in zip(plan.uploads, self._add_uploads(plan.uploads), strict=True):
            if isinstance(outcome, PreviouslyDeleted):
                yield ImportEvent("left deleted", str(upload.file))
            elif isinstance(outcome, SegsearchError):
                failed_sources.add(upload.source)
                yield ImportEvent("failed", str(upload.file), outcome)
            elif upload.image_id in plan.moved_ids:
                yield ImportEvent("moved", str(upload.file))
            else:
                yield ImportEvent("updated" if outcome.metadata_changed else outcome.status, str(upload.file))
        # Remove last, so that a file whose new id failed keeps its old one.
        unmounted_images = [image for images in plan.unmounted_images.values() for image in images]
        if not allow_empty:
            yield from (ImportEvent("kept", image.image_id) for image in unmounted_images)
        for image in plan.stale_images + (unmounted_images if allow_empty else []):
            if plan.moves.get(image.source, image.source) not in failed_sources:
                with suppress(NotFound):
                    self.delete_image(image.image_id, source=image.source)
                    yield ImportEvent("removed", image.image_id)

    def iter_images(self, *, source: str = "", sha256: Sequence[str] = ()) -> Iterator[schemas.StoredImage]:
        """Yield all images in the order of their ids, fetching pages on demand."""
        cursor: str | None = ""
        while cursor is not None:
            page = self.list_images(cursor=cursor, source=source, sha256=sha256)
            yield from page.items
            cursor = page.next_cursor

    def create_query(
        self,
        image: ImageInput | None = None,
        *,
        image_id: str | None = None,
        box: Coordinates | None = None,
        point: Coordinates | None = None,
    ) -> QuerySession:
        """Segment `image` or the stored `image_id`. With `box` or `point`, offer the regions there."""
        query_input = _to_query_input(image, image_id, box, point, required=True)
        return QuerySession.from_query(self._create_query(query_input), self)

    def confirm_query(self, session_id: str, **options: Any) -> schemas.Results:
        """Search for a session's query image, given only its id. See `QuerySession.confirm`."""
        return self._confirm_query(session_id, _parse_search_options(options))

    def give_feedback(
        self, session_id: str, relevant: Sequence[str] = (), irrelevant: Sequence[str] = ()
    ) -> schemas.Results:
        """Label a session's results, given only its id. See `QuerySession.give_feedback`."""
        fields = {"relevant": to_list(relevant), "irrelevant": to_list(irrelevant)}
        return self._give_feedback(session_id, validate_request(schemas.Feedback, fields))

    def search_images(
        self,
        image: ImageInput | None = None,
        *,
        image_id: str | None = None,
        box: Coordinates | None = None,
        point: Coordinates | None = None,
        **options: Any,
    ) -> ResultPage:
        """Query and confirm in one call. `options` are the fields of `schemas.SearchOptions`."""
        query_input = _to_query_input(image, image_id, box, point, required=False)

        def search(**page_options: Any) -> ResultPage:
            results = self._search_images(query_input, _parse_search_options(page_options))
            return ResultPage.from_results(results, self, partial(search, **page_options))

        return search(**options)

    def suggest_tags(
        self, image: ImageInput | None = None, *, image_id: str | None = None, **options: Any
    ) -> list[schemas.Tag]:
        """Suggest tags from the nearest tagged images. `options` are the fields of `schemas.TagOptions`."""
        query_input = _to_query_input(image, image_id, None, None, required=True)
        return self._suggest_tags(query_input, validate_request(schemas.TagOptions, options))

    def create_preview(self, image: ImageInput) -> bytes:
        """Return `image` as an upright JPEG of at most 512 pixels per side. Nothing is stored."""
        return self._create_preview(_read_image(image))

    def teach_concept(
        self, name: str, examples: Sequence[ExampleInput] = (), counter_examples: Sequence[ExampleInput] = ()
    ) -> schemas.Concept:
        """Create the concept `name` from stored images, or add examples to it."""
        fields = {
            field_name: [{"image_id": i} if isinstance(i, str) else dict(i) for i in to_list(items)]
            for field_name, items in (("examples", examples), ("counter_examples", counter_examples))
        }
        return self._teach_concept(validate_request(schemas.Lesson, {"name": name, **fields}))

    def set_signatures(
        self, detector: Detector = "corners", descriptor: Descriptor = "patches"
    ) -> schemas.Signatures:
        """Set the features of BoSL and BoSW. A server backfills stored images in the background."""
        fields = {"detector": detector, "descriptor": descriptor}
        return self._set_signatures(validate_request(schemas.Features, fields))

    @property
    def admin(self) -> DatabaseAdmin:
        """API keys, backups and reindexing, which need direct access to the database."""
        from segsearch.client.admin import DatabaseAdmin

        return DatabaseAdmin(self._settings)

    @abstractmethod
    def list_images(
        self,
        *,
        limit: int | None = None,
        cursor: str | None = None,
        source: str = "",
        sha256: Sequence[str] = (),
    ) -> schemas.ImagePage:
        """Return one page of images, optionally only those with a `source` prefix or one of the hashes."""

    @abstractmethod
    def get_image(self, image_id: str) -> schemas.StoredImage: ...

    @abstractmethod
    def update_image(self, image_id: str, metadata: Metadata) -> schemas.StoredImage:
        """Merge `metadata` into the image's metadata. A value of None removes its field."""

    @abstractmethod
    def delete_image(self, image_id: str, *, source: str | None = None) -> None:
        """Delete an image. A sync passes the `source` of the file that it found missing."""

    @abstractmethod
    def get_thumbnail(self, image_id: str, *, large: bool = False) -> bytes:
        """Return a JPEG of at most 320 pixels per side, or 512 if `large`."""

    @abstractmethod
    def list_concepts(self) -> list[schemas.Concept]: ...

    @abstractmethod
    def delete_concept(self, name: str) -> None: ...

    @abstractmethod
    def get_tree(self) -> schemas.Tree: ...

    @abstractmethod
    def rebuild_tree(self) -> schemas.Tree: ...

    @abstractmethod
    def get_signatures(self) -> schemas.Signatures: ...

    @abstractmethod
    def list_collections(self) -> list[schemas.Collection]: ...

    @abstractmethod
    def create_collection(self, name: str) -> schemas.Collection: ...

    @abstractmethod
    def delete_collection(self, name: str) -> None: ...

    @abstractmethod
    def check_ready(self) -> None:
        """Raise `Unavailable` unless every component can serve requests."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _is_database_local(self) -> bool: ...

    @abstractmethod
    def _iter_source_images(self, source: str, hashes: Sequence[str]) -> Iterator[SourceImage]: ...

    @abstractmethod
    def _add_uploads(self, uploads: Iterable[Upload]) -> Iterator[schemas.AddedImage | SegsearchError]: ...

    @abstractmethod
    def _create_query(self, query_input: QueryInput) -> schemas.Query: ...

    @abstractmethod
    def _confirm_query(self, session_id: str, options: schemas.SearchOptions) -> schemas.Results: ...

    @abstractmethod
    def _give_feedback(self, session_id: str, feedback: schemas.Feedback) -> schemas.Results: ...

    @abstractmethod
    def _search_images(self, query_input: QueryInput, options: schemas.SearchOptions) -> schemas.Results: ...

    @abstractmethod
    def _suggest_tags(self, query_input: QueryInput, options: schemas.TagOptions) -> list[schemas.Tag]: ...

    @abstractmethod
    def _create_preview(self, content: bytes) -> bytes: ...

    @abstractmethod
    def _teach_concept(self, lesson: schemas.Lesson) -> schemas.Concept: ...

    @abstractmethod
    def _set_signatures(self, features: schemas.Features) -> schemas.Signatures: ...


def _read_image(image: ImageInput) -> bytes:
    try:
        if isinstance(image, str | PathLike):
            return Path(image).read_bytes()
        if isinstance(image, bytes | bytearray | memoryview):
            return bytes(image)
        if hasattr(image, "save"):
            return _encode_image(cast("Image", image))
        if hasattr(image, "read") and isinstance(content := image.read(), bytes):
            return content
    except OSError as error:
        raise UnreadablePhoto(f"Cannot read the image: {error}.") from error
    raise InvalidRequest(
        f"image must be a path, bytes, a binary file or a Pillow image, not {type(image).__name__}."
    )


def _encode_image(image: Image) -> bytes:
    """Encode losslessly, with the ICC profile and the EXIF orientation."""
    from PIL.ImageOps import exif_transpose

    upright, buffer = exif_transpose(image), BytesIO()
    if upright.mode in ("CMYK", "F", "I", "LAB", "YCbCr"):  # PNG cannot hold these modes.
        upright.save(buffer, "TIFF")
    else:
        upright.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _to_upload(
    image: ImageInput, image_id: str | None = None, metadata: Metadata | None = None, replace: bool = False
) -> Upload:
    file = Path(image) if isinstance(image, str | PathLike) else BytesIO(_read_image(image))
    return Upload(file, image_id, metadata, replace)


def _to_query_input(
    image: ImageInput | None,
    image_id: str | None,
    box: Coordinates | None,
    point: Coordinates | None,
    *,
    required: bool,
) -> QueryInput:
    if (image is not None) + (image_id is not None) not in (1, required):
        raise InvalidRequest("Pass either image or image_id.")
    box_text, point_text = (
        c if c is None or isinstance(c, str) else ",".join(map(str, c)) for c in (box, point)
    )
    return QueryInput(None if image is None else _read_image(image), image_id, box_text, point_text)


def _parse_search_options(fields: Mapping[str, Any]) -> schemas.SearchOptions:
    options = validate_request(schemas.SearchOptions, fields)
    check_metadata(options.filter or {})  # Rejects the types that JSON cannot hold, such as Decimal.
    return options


def to_list[T](items: Sequence[T]) -> list[T]:
    if isinstance(items, str):
        raise InvalidRequest(f"Expected a list, not the string {items!r}.")
    return list(items)
