"""Migration of all collections to another model, from their working copies, without downtime."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from segsearch.core.concurrency import map_ordered
from segsearch.core.types import Analysis, ModelInfo, WorkingCopy
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.errors import Conflict, NotFound, UnreadablePhoto
from segsearch.inference.base import Inference
from segsearch.ingest.image_analyser import ImageAnalyser
from segsearch.ingest.pipeline import INGEST_BATCH_SIZE
from segsearch.services.concepts import ConceptTrainer
from segsearch.settings import Settings


class Reindexer:
    """Reanalyses all images with `model`. Each batch is committed, so an interrupted run can resume."""

    def __init__(
        self,
        repositories: Repositories,
        inference: Inference,
        build_index: Callable[[Collection], object],
        model: ModelInfo,
        settings: Settings,
    ) -> None:
        self._collections = repositories.collections
        self._images = repositories.images
        self._models = repositories.models
        self._analyser = ImageAnalyser(inference, settings)
        self._build_index = build_index
        self._model = model
        self._cores = settings.cores
        self._trainer = ConceptTrainer(repositories, self._analyser, settings)

    def count_pending_images(self) -> int:
        return sum(self._models.count_pending_images(c, self._model) for c in self._collections.list_all())

    def run(self) -> Iterator[int]:
        """Run the migration, yielding the size of each batch after it is stored."""
        while outdated := [c for c in self._collections.list_all() if c.model.id != self._model.id]:
            self._check_concept_conflicts()
            with self._ignore_errors_if_deleted(outdated[0]):
                yield from self._migrate_collection(outdated[0])
        for collection in self._collections.list_all():
            with self._ignore_errors_if_deleted(collection):
                self._models.delete_other_model_data(collection)
        self._models.delete_unused_models()

    def _migrate_collection(self, collection: Collection) -> Iterator[int]:
        yield from self._analyse_pending_images(collection)
        # Build the tree before the switch. Images added meanwhile have keys above its version.
        snapshot = self._refresh_collection(collection)
        yield from self._analyse_pending_images(snapshot)
        self._trainer.retrain_concepts(snapshot, self._model)
        self._build_index(replace(snapshot, model=self._model))
        while not self._models.switch_model(snapshot, self._model):
            self._check_concept_conflicts()
            yield from self._analyse_pending_images(snapshot)
            self._trainer.retrain_concepts(self._refresh_collection(collection), self._model)

    def _refresh_collection(self, collection: Collection) -> Collection:
        current = self._collections.get(collection.name)
        if current.id != collection.id:
            raise NotFound(f"Collection {collection.name!r} was deleted and created again.")
        return current

    @contextmanager
    def _ignore_errors_if_deleted(self, collection: Collection) -> Iterator[None]:
        """Suppress any error if `collection` no longer exists: each step fails in its own way."""
        try:
            yield
        except Exception:
            if any(c.id == collection.id for c in self._collections.list_all()):
                raise

    def _check_concept_conflicts(self) -> None:
        for collection in self._collections.list_all():
            if conflicting_names := sorted(collection.taught.keys() & self._model.concepts):
                raise Conflict(
                    f"Collection {collection.name!r} has the taught concept {conflicting_names[0]!r}, which "
                    f"{self._model.name} has built in. Delete the taught concept, and run `reindex` again."
                )

    def _analyse_pending_images(self, collection: Collection) -> Iterator[int]:
        analyse_batch = partial(self._analyse_batch, collection)
        for analyses in map_ordered(analyse_batch, self._iter_pending_batches(collection), self._cores):
            self._models.add_analyses(collection, self._model, analyses)
            yield len(analyses)

    def _iter_pending_batches(self, collection: Collection) -> Iterator[dict[int, WorkingCopy]]:
        after_key = 0
        while batch := self._models.get_pending_images(collection, self._model, after_key, INGEST_BATCH_SIZE):
            yield batch
            after_key = max(batch)

    def _analyse_batch(self, collection: Collection, batch: dict[int, WorkingCopy]) -> dict[int, Analysis]:
        outcomes = self._analyser.try_analyse_images(self._model, list(batch.values()))
        analyses = {}
        for key, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Analysis):
                analyses[key] = outcome
            elif record := self._images.get_by_keys(collection, [key]).get(key):
                raise UnreadablePhoto(
                    f"Image {record.image_id!r} in collection {collection.name!r} failed: {outcome} "
                    "Delete or replace it, and run `reindex` again."
                )
        return analyses
