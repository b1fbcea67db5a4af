"""The ingest pipeline. Batches pass through its stages in parallel and are committed in input order.

skip_unchanged -> decode_images -> analyse_images -> encode_rows -> commit_batch
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice

from segsearch.core.concurrency import map_ordered
from segsearch.core.ids import check_image_id, has_control_characters
from segsearch.core.metadata import check_metadata
from segsearch.core.types import Analysis, WorkingCopy
from segsearch.core.uploads import FILE_ERRORS, PreviouslyDeleted, Upload, compute_sha256, to_file_error
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.db.repositories.images import ImageRecord, ImageUpsert, PreparedImage, UpsertResult
from segsearch.errors import ModelMismatch, SegsearchError
from segsearch.ingest.image_analyser import ImageAnalyser, check_file_size
from segsearch.settings import Settings

INGEST_BATCH_SIZE = 8

IngestOutcome = UpsertResult | SegsearchError
AddSignatures = Callable[[Collection, WorkingCopy, Analysis], Analysis]


@dataclass(eq=False)
class _Item:
    """An upload and the outputs of the stages that it has passed."""

    upload: Upload
    upsert: ImageUpsert | None = None
    is_stored: bool = False
    working_copy: WorkingCopy | None = None
    content: tuple[WorkingCopy, Analysis] | None = None
    prepared: PreparedImage | None = None
    error: SegsearchError | None = None

    @contextmanager
    def capture_file_error(self) -> Iterator[None]:
        try:
            yield
        except FILE_ERRORS as error:
            self.error = to_file_error(error)


class IngestPipeline:
    def __init__(
        self,
        repositories: Repositories,
        analyser: ImageAnalyser,
        add_signatures: AddSignatures,
        settings: Settings,
    ) -> None:
        self._repositories = repositories
        self._analyser = analyser
        self._add_signatures = add_signatures
        self._settings = settings
        self._timing_lock = threading.Lock()
        self.stage_seconds: dict[str, float] = defaultdict(float)
        """Wall-clock time of each stage, summed over all threads."""

    def add_image(self, collection_name: str, upload: Upload) -> UpsertResult:
        [outcome] = self._commit_batch(*self._prepare_batch(collection_name, [upload]))
        if isinstance(outcome, SegsearchError):
            raise outcome
        return outcome

    def add_images(self, collection_name: str, uploads: Iterable[Upload]) -> Iterator[IngestOutcome]:
        """Yield each upload's outcome after it is committed. An invalid file does not affect the others."""
        cores = self._settings.cores
        prepare_batch = partial(self._prepare_batch, collection_name)
        # One extra thread uses the core that is idle while another thread waits for the GIL.
        for collection, items in map_ordered(prepare_batch, _iter_batches(uploads, cores), cores + 1):
            yield from self._commit_batch(collection, items)

    def _prepare_batch(
        self, collection_name: str, uploads: Sequence[Upload]
    ) -> tuple[Collection, list[_Item]]:
        collection, items = self._repositories.collections.get(collection_name), list(map(_Item, uploads))
        for stage in self._skip_unchanged, self._decode_images, self._analyse_images, self._encode_rows:
            with self._time_stage(stage.__name__.removeprefix("_")):
                stage(collection, [item for item in items if item.error is None])
        return collection, items

    def _skip_unchanged(self, collection: Collection, items: list[_Item]) -> None:
        get_records = partial(self._repositories.images.get_by_ids, collection)
        image_ids = [
            i
            for item in items
            if isinstance(i := item.upload.image_id, str) and not has_control_characters(i)
        ]
        records = get_records(image_ids) if image_ids else {}
        for item in items:
            with item.capture_file_error():
                item.upsert = upsert = self._build_upsert(
                    item.upload, records.get(item.upload.image_id or "")
                )
                if item.upload.image_id is None:
                    records |= get_records([upsert.image_id])
                status = upsert.get_status(records.get(upsert.image_id))
                item.is_stored = status == "unchanged"
                may_skip = status == "added" and item.upload.skip_deleted
                if may_skip and self._repositories.images.is_file_deleted(collection, upsert.sha256):
                    raise PreviouslyDeleted

    def _decode_images(self, _: Collection, items: list[_Item]) -> None:
        for item in items:
            if not item.is_stored:
                with item.capture_file_error(), item.upload.open() as file:
                    item.working_copy = self._analyser.decode_file(file, urgent=False)

    def _analyse_images(self, collection: Collection, items: list[_Item]) -> None:
        working_copies = {item: item.working_copy for item in items if item.working_copy}
        outcomes = self._analyser.try_analyse_images(collection.model, list(working_copies.values()))
        for (item, working_copy), outcome in zip(working_copies.items(), outcomes, strict=True):
            if isinstance(outcome, Analysis):
                item.content = working_copy, self._add_signatures(collection, working_copy, outcome)
            else:
                item.error = outcome

    def _encode_rows(self, _: Collection, items: list[_Item]) -> None:
        for item in items:
            assert item.upsert is not None
            item.prepared = PreparedImage(item.upsert, item.content)

    def _commit_batch(self, collection: Collection, items: list[_Item]) -> list[IngestOutcome]:
        prepared = [item.prepared for item in items if item.prepared]
        try:
            with self._time_stage("commit_batch"):
                results = iter(
                    self._repositories.images.upsert_images(
                        collection, prepared, self._settings.max_metadata_bytes
                    )
                )
        except ModelMismatch:  # A reindex switched the model after the batch was analysed.
            return self._commit_batch(*self._prepare_batch(collection.name, [item.upload for item in items]))
        return [item.error or next(results) for item in items]

    def _build_upsert(self, upload: Upload, record: ImageRecord | None) -> ImageUpsert:
        """Validate and hash `upload`. `record` is the stored image with its id, if there is one."""
        if upload.metadata is not None:
            check_metadata(upload.metadata, self._settings.max_metadata_bytes)
        if upload.image_id is not None and record is None:
            check_image_id(upload.image_id, self._settings.max_id_length)
        if (
            record
            and upload.version_tag
            and (record.source, record.stamp) == (upload.source, upload.version_tag)
        ):
            sha256 = record.sha256
        else:
            with upload.open() as file:
                check_file_size(file, self._settings.max_file_bytes)
                sha256 = compute_sha256(file)
        return ImageUpsert(
            upload.image_id or sha256[:32],
            sha256,
            upload.metadata,
            upload.replace,
            upload.source,
            upload.version_tag,
            upload.merge_metadata,
        )

    @contextmanager
    def _time_stage(self, name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        with self._timing_lock:
            self.stage_seconds[name] += time.perf_counter() - start_time


def _iter_batches(uploads: Iterable[Upload], cores: int) -> Iterator[list[Upload]]:
    """Yield batches that shrink towards the end of `uploads`, so that all cores finish together."""
    remaining, buffer = iter(uploads), deque[Upload]()
    while True:
        buffer.extend(islice(remaining, 2 * cores * INGEST_BATCH_SIZE - len(buffer)))
        if not buffer:
            return
        yield [buffer.popleft() for _ in range(max(1, len(buffer) // (2 * cores)))]
