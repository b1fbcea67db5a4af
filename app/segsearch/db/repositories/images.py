"""Stored images: their ids, metadata and working copies."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    Table,
    Text,
    bindparam,
    cast,
    delete,
    func,
    insert,
    or_,
    select,
    update,
)

from segsearch.core import metadata
from segsearch.core.metadata import Condition, Metadata
from segsearch.core.types import OBJECT, Analysis, Box, WorkingCopy
from segsearch.db.database import Database
from segsearch.db.repositories import analyses, collections
from segsearch.db.repositories.collections import Collection
from segsearch.db.repositories.custom_concepts import select_current_revisions
from segsearch.db.tables import attributes, deleted_files, images, regions, removals, working_copies
from segsearch.errors import Conflict, InvalidRequest, NotFound, SegsearchError
from segsearch.schemas.images import UpsertStatus


@dataclass(frozen=True)
class ImageRecord:
    key: int
    image_id: str
    sha256: str
    width: int
    height: int
    metadata: Metadata
    source: str | None
    stamp: str | None
    concepts: list[str] = field(default_factory=list)
    """Ordered by descending confidence."""
    boxes: dict[int, Box] = field(default_factory=dict)
    """The box of each region, by label."""


@dataclass(frozen=True)
class ImageUpsert:
    """Values to insert or update for one `image_id`. `Upload` documents the fields."""

    image_id: str
    sha256: str
    metadata: Metadata | None = None
    replace: bool = False
    source: str | None = None
    stamp: str | None = None
    merge_metadata: bool = False

    def get_status(self, record: ImageRecord | None) -> UpsertStatus:
        """Return the effect on the stored `record`. Raise `Conflict` if it must not be replaced."""
        if record is None:
            return "added"
        if record.sha256 == self.sha256:
            return "unchanged"
        if self.replace or (self.source is not None and self.source == record.source):
            return "updated"
        raise Conflict(f"A different image has the id {self.image_id!r}. Use another id, or set replace.")

    def resolve_metadata(self, record: ImageRecord | None) -> Metadata:
        stored = record.metadata if record else {}
        if self.metadata is None:
            return stored
        return metadata.apply_merge_patch(stored, self.metadata) if self.merge_metadata else self.metadata


class PreparedImage:
    """An upsert with its rows encoded. `content` is None if the id already has the same bytes."""

    def __init__(self, upsert: ImageUpsert, content: tuple[WorkingCopy, Analysis] | None) -> None:
        self.upsert = upsert
        self.content = content and (content[0], analyses.encode_analysis(content[1]))


@dataclass(frozen=True)
class UpsertResult:
    status: UpsertStatus
    record: ImageRecord
    metadata_changed: bool = False


_RECORD_COLUMN_NAMES = "key", "image_id", "sha256", "width", "height", "metadata", "source", "stamp"
_REGION_COLUMN_NAMES = "label", "x0", "y0", "x1", "y1", "concept"
# An image's regions are aggregated as lines of one string, so its record is transferred and parsed once.
_REGION_COLUMNS: list[ColumnElement[str]] = [cast(column, Text) for column in regions.c[_REGION_COLUMN_NAMES]]
_SELECT_REGION_LINES = select(
    func.aggregate_strings(reduce(lambda line, column: line + " " + column, _REGION_COLUMNS), "\n")
).where(
    regions.c.collection == images.c.collection,
    regions.c.key == images.c.key,
    regions.c.model == bindparam("model"),
)
_SELECT_RECORDS = select(_SELECT_REGION_LINES.scalar_subquery(), *images.c[_RECORD_COLUMN_NAMES]).where(
    images.c.collection == bindparam("collection")
)
_SELECT_BY_KEYS = _SELECT_RECORDS.where(images.c.key.in_(bindparam("values", expanding=True)))
_SELECT_BY_IDS = _SELECT_RECORDS.where(images.c.image_id.in_(bindparam("values", expanding=True)))


def _select_records(
    connection: Connection,
    collection: Collection,
    statement: Select[*tuple[Any, ...]],
    lookup_values: Sequence[object],
) -> list[ImageRecord]:
    parameters = {"collection": collection.id, "model": collection.model.id, "values": lookup_values}
    rows = connection.execute(statement, parameters).all()
    return [
        _attach_regions(
            ImageRecord(*columns), (line.split(" ", 5) for line in lines.split("\n")) if lines else ()
        )
        for lines, *columns in rows
    ]


def _attach_regions(record: ImageRecord, region_fields: Iterable[Sequence[Any]]) -> ImageRecord:
    for label, concept, box in sorted((int(n), concept, box) for n, *box, concept in region_fields):
        record.boxes[label] = int(box[0]), int(box[1]), int(box[2]), int(box[3])
        if concept != OBJECT and concept not in record.concepts:
            record.concepts.append(concept)
    return record


def _select_records_by_id(
    connection: Connection, collection: Collection, image_ids: Sequence[str]
) -> dict[str, ImageRecord]:
    return {
        record.image_id: record
        for record in _select_records(connection, collection, _SELECT_BY_IDS, image_ids)
    }


def _select_record(connection: Connection, collection: Collection, image_id: str) -> ImageRecord:
    if records := _select_records(connection, collection, _SELECT_BY_IDS, [image_id]):
        return records[0]
    raise make_not_found_error(image_id)


def _match_images(collection: Collection, source: str, hashes: Sequence[str]) -> list[ColumnElement[bool]]:
    conditions = [images.c.collection == collection.id]
    if source:
        conditions.append(images.c.source.startswith(source, autoescape=True))
    if hashes:
        conditions.append(images.c.sha256.in_(hashes))
    return conditions


def make_not_found_error(image_id: str) -> NotFound:
    return NotFound(f"There is no image with the id {image_id!r}.")


class ImageRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, collection: Collection, image_id: str) -> ImageRecord:
        with self._database.connect() as connection:
            return _select_record(connection, collection, image_id)

    def get_by_ids(self, collection: Collection, image_ids: Sequence[str]) -> dict[str, ImageRecord]:
        with self._database.connect() as connection:
            return _select_records_by_id(connection, collection, image_ids)

    def get_by_keys(self, collection: Collection, keys: Sequence[int]) -> dict[int, ImageRecord]:
        with self._database.connect() as connection:
            return {
                record.key: record
                for record in _select_records(connection, collection, _SELECT_BY_KEYS, keys)
            }

    def list_records(
        self, collection: Collection, after_id: str, limit: int, source: str = "", hashes: Sequence[str] = ()
    ) -> list[ImageRecord]:
        """Return up to `limit` records after `after_id`, ordered by id."""
        # The concatenation stops the planner from scanning the id index instead of the one on sha256.
        image_id = images.c.image_id + "" if hashes else images.c.image_id
        statement = select(image_id).where(*_match_images(collection, source, hashes), image_id > after_id)
        with self._database.begin_snapshot() as connection:
            image_ids = connection.scalars(statement.order_by(image_id).limit(limit)).all()
            records = _select_records_by_id(connection, collection, image_ids)
        return [records[image_id] for image_id in image_ids]

    def list_unnormalised_ids(self, collection: Collection, substring: str) -> Sequence[str]:
        """Return the ids that contain `substring` and may have an empty or dot path segment."""
        patterns = "/%", "%//%", "%./%", "%/.", "%/.."
        statement = select(images.c.image_id).where(
            images.c.collection == collection.id,
            images.c.image_id.contains(substring, autoescape=True),
            or_(*map(images.c.image_id.like, patterns)),
        )
        with self._database.connect() as connection:
            return connection.scalars(statement).all()

    def count_images(self, collection: Collection, source: str = "", hashes: Sequence[str] = ()) -> int:
        statement = select(func.count()).where(*_match_images(collection, source, hashes))
        with self._database.connect() as connection:
            return connection.execute(statement).scalar_one()

    def is_file_deleted(self, collection: Collection, sha256: str) -> bool:
        statement = select(deleted_files).filter_by(collection=collection.id, sha256=sha256)
        with self._database.connect() as connection:
            return connection.execute(statement).first() is not None

    def get_jpeg(self, collection: Collection, image_id: str) -> bytes:
        with self._database.connect() as connection:
            jpeg: bytes | None = connection.scalar(
                select(working_copies.c.jpeg)
                .join(images)
                .where(images.c.collection == collection.id, images.c.image_id == image_id)
            )
        if jpeg is None:
            raise make_not_found_error(image_id)
        return jpeg

    def get_working_copies(self, collection: Collection, keys: Sequence[int]) -> dict[int, WorkingCopy]:
        with self._database.connect() as connection:
            rows = connection.execute(
                select(images.c.key, working_copies.c.jpeg, *images.c["width", "height"])
                .join(working_copies)
                .where(images.c.collection == collection.id, images.c.key.in_(keys))
            )
            return {key: WorkingCopy(*columns) for key, *columns in rows}

    def list_keys(self, collection: Collection) -> NDArray[np.uint32]:
        return self._select_keys(images, collection)

    def find_matching_keys(self, collection: Collection, condition: Condition) -> NDArray[np.uint32]:
        """Return the keys of the images whose metadata satisfies `condition`."""
        value = attributes.c.value
        return self._select_keys(
            attributes,
            collection,
            attributes.c.name == condition.name,
            (value >= condition.low) & (value < condition.high)
            if condition.choices is None
            else value.in_(condition.choices),
        )

    def upsert_images(
        self, collection: Collection, entries: Sequence[PreparedImage], max_metadata_bytes: int = sys.maxsize
    ) -> list[UpsertResult | SegsearchError]:
        """Store `entries` in one transaction. A conflict or oversized metadata fails only its own entry."""
        new_analyses = [entry.content[1] for entry in entries if entry.content]
        if new_analyses and collection.taught:
            with self._database.connect() as connection:
                analyses.classify_regions(connection, collection, new_analyses)
        with self._open_writer(collection) as writer:
            if new_analyses and select_current_revisions(writer.connection, collection) != collection.taught:
                analyses.classify_regions(writer.connection, collection, new_analyses)
            return [
                outcome
                for batch in _split_on_duplicate_ids(entries)
                for outcome in writer.upsert_images(batch, max_metadata_bytes)
            ]

    def update_image(
        self,
        collection: Collection,
        image_id: str,
        patch: Metadata,
        max_bytes: int,
        source: str | None = None,
    ) -> ImageRecord:
        """Apply the JSON Merge Patch `patch`, and set `source` unless it is None."""
        with self._open_writer(collection) as writer:
            record = _select_record(writer.connection, collection, image_id)
            patched = metadata.apply_merge_patch(record.metadata, patch)
            metadata.check_metadata(patched, max_bytes if patch else sys.maxsize)
            updated = replace(record, metadata=patched, source=source or record.source)
            writer.update_image(record, updated)
            return updated

    def delete(self, collection: Collection, image_id: str, source: str | None = None) -> None:
        """Delete an image. With `source`, whose file is missing, delete it only if its source matches."""
        with self._open_writer(collection) as writer:
            record = _select_record(writer.connection, collection, image_id)
            if source not in (None, record.source):
                raise NotFound(f"The image {image_id!r} does not have the source {source}.")
            writer.delete_image(record.key)
            if source is None:
                writer.record_deleted_file(record.sha256)

    def _select_keys(
        self, table: Table, collection: Collection, *where: ColumnElement[bool]
    ) -> NDArray[np.uint32]:
        # The driver transfers one string several times faster than one row per image.
        statement = select(func.aggregate_strings(cast(table.c.key, Text), " "))
        with self._database.connect() as connection:
            joined_keys = connection.scalar(statement.where(table.c.collection == collection.id, *where))
        return np.fromstring(joined_keys or "", np.uint32, sep=" ")

    @contextmanager
    def _open_writer(self, collection: Collection) -> Iterator[_ImageWriter]:
        with self._database.begin_write(collection.id) as connection:
            version = collections.lock_collection(connection, collection)
            writer = _ImageWriter(connection, collection, version)
            yield writer
            if writer.version != version:
                collections.update_collection(connection, collection, version=writer.version)
        if writer.has_deleted_values:
            self._database.schedule_erasure()


def _split_on_duplicate_ids(entries: Sequence[PreparedImage]) -> Iterator[dict[str, PreparedImage]]:
    batch: dict[str, PreparedImage] = {}
    for entry in entries:
        if entry.upsert.image_id in batch:
            yield batch
            batch = {}
        batch[entry.upsert.image_id] = entry
    yield batch


class _ImageWriter:
    """Modifies one collection's images under its lock, and increments its version."""

    def __init__(self, connection: Connection, collection: Collection, version: int) -> None:
        self.connection = connection
        self.version = version
        self.has_deleted_values = False
        self._collection = collection
        self._pending_inserts: list[tuple[ImageRecord, bytes, analyses.AnalysisRows]] = []

    def upsert_images(
        self, entries: dict[str, PreparedImage], max_metadata_bytes: int
    ) -> list[UpsertResult | SegsearchError]:
        """Upsert `entries`, with one INSERT per table for all new images."""
        records = _select_records_by_id(self.connection, self._collection, list(entries))
        outcomes: list[UpsertResult | SegsearchError] = []
        for image_id, entry in entries.items():
            try:
                outcomes.append(self._stage_upsert(entry, records.get(image_id), max_metadata_bytes))
            except (Conflict, InvalidRequest) as error:
                outcomes.append(error)
        if self._pending_inserts:
            self._flush_inserts()
        return outcomes

    def update_image(self, old: ImageRecord, new: ImageRecord) -> None:
        metadata_changed = not metadata.is_same_metadata(old.metadata, new.metadata)
        if metadata_changed or (old.source, old.stamp) != (new.source, new.stamp):
            statement = update(images).where(self._match_key(images, old.key))
            self.connection.execute(
                statement.values(metadata=new.metadata, source=new.source, stamp=new.stamp)
            )
        if metadata_changed:
            self.has_deleted_values = True
            self.connection.execute(delete(attributes).where(self._match_key(attributes, old.key)))
            self._insert_attributes([new])

    def delete_image(self, key: int) -> None:
        self.has_deleted_values = True
        self.connection.execute(delete(images).where(self._match_key(images, key)))
        self.connection.execute(insert(removals), self._build_row(key, version=self._increment_version()))

    def record_deleted_file(self, sha256: str) -> None:
        row = {"collection": self._collection.id, "sha256": sha256}
        if self.connection.execute(select(deleted_files).filter_by(**row)).first() is None:
            self.connection.execute(insert(deleted_files), row)

    def _stage_upsert(self, entry: PreparedImage, old: ImageRecord | None, max_bytes: int) -> UpsertResult:
        upsert = entry.upsert
        status, new_metadata = upsert.get_status(old), upsert.resolve_metadata(old)
        metadata_changed = old is not None and not metadata.is_same_metadata(old.metadata, new_metadata)
        if metadata_changed:
            metadata.check_metadata(new_metadata, max_bytes)
        if old and status == "unchanged":
            record = replace(old, metadata=new_metadata)
            # A copy must not become the source, or syncing its directory could delete the image.
            root_hashes = {(source or "").partition("/")[0] for source in (upsert.source, old.source)}
            if upsert.source and (upsert.replace or len(root_hashes) == 1):
                record = replace(record, source=upsert.source, stamp=upsert.stamp)
            self.update_image(old, record)
            return UpsertResult(status, record, metadata_changed)
        if entry.content is None:
            raise Conflict(f"A concurrent request changed the image {upsert.image_id!r}. Retry the upload.")
        if old:
            self.delete_image(old.key)
        working_copy, rows = entry.content
        size = working_copy.width, working_copy.height
        key = self._increment_version()
        record = ImageRecord(
            key, upsert.image_id, upsert.sha256, *size, new_metadata, upsert.source, upsert.stamp
        )
        region_rows = rows.regions + rows.taught_regions
        _attach_regions(record, ([row[name] for name in _REGION_COLUMN_NAMES] for row in region_rows))
        self._pending_inserts.append((record, working_copy.jpeg, rows))
        return UpsertResult(status, record, metadata_changed)

    def _flush_inserts(self) -> None:
        pending, self._pending_inserts = self._pending_inserts, []
        image_rows = [
            self._build_row(**{name: getattr(record, name) for name in _RECORD_COLUMN_NAMES})
            for record, _, _ in pending
        ]
        self.connection.execute(insert(images), image_rows)
        self.connection.execute(
            insert(working_copies), [self._build_row(record.key, jpeg=jpeg) for record, jpeg, _ in pending]
        )
        self._insert_attributes([record for record, _, _ in pending])
        rows_by_key = {record.key: rows for record, _, rows in pending}
        analyses.insert_analyses(self.connection, self._collection, rows_by_key)

    def _insert_attributes(self, records: Sequence[ImageRecord]) -> None:
        rows = [
            self._build_row(record.key, name=name, value=value)
            for record in records
            for name, value in metadata.extract_attributes(record.metadata)
        ]
        if rows:
            self.connection.execute(insert(attributes), rows)

    def _increment_version(self) -> int:
        self.version += 1
        return self.version

    def _build_row(self, key: int, **values: object) -> dict[str, object]:
        return {"collection": self._collection.id, "key": key, **values}

    def _match_key(self, table: Table, key: int) -> ColumnElement[bool]:
        return (table.c.collection == self._collection.id) & (table.c.key == key)
