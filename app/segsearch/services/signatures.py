"""Selection of a collection's signature features, and computation and backfill of OpenCV signatures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from segsearch.core.concurrency import PeriodicTask, map_ordered
from segsearch.core.search_methods import Descriptor, Detector, Features
from segsearch.core.types import Analysis, Vector, WorkingCopy
from segsearch.db.database import SIGNATURE_BACKFILL_LOCK
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.db.repositories.signatures import SignatureBackfillState
from segsearch.errors import InvalidRequest

BACKFILL_BATCH_SIZE = 16
BACKFILL_INTERVAL_SECONDS = 2.0


@dataclass(frozen=True)
class SignatureStatus:
    detector: Detector
    descriptor: Descriptor
    pending: int
    """Number of stored images whose signatures are not computed yet."""
    serves: bool


def add_signatures(
    state: SignatureBackfillState | None,
    collection: Collection,
    working_copy: WorkingCopy,
    analysis: Analysis,
) -> Analysis:
    """Return `analysis` with the signatures of `state.features` added."""
    if state is None:
        return analysis
    signatures = _compute_signatures(state, collection, working_copy, analysis)
    return replace(analysis, signatures=analysis.signatures | signatures)


class SignatureService:
    def __init__(self, repositories: Repositories) -> None:
        self._repositories = repositories
        self._signatures = repositories.signatures
        self._backfill_task = PeriodicTask(
            "backfill signatures", self._backfill_all_collections, BACKFILL_INTERVAL_SECONDS
        )

    def get_status(self, collection_name: str) -> SignatureStatus:
        collection = self._repositories.collections.get(collection_name)
        if (state := self._signatures.get_backfill_state(collection)) is None:
            return SignatureStatus(Features.detector, Features.descriptor, pending=0, serves=True)
        features, pending_count = state.features, self._signatures.count_pending_images(collection, state)
        return SignatureStatus(features.detector, features.descriptor, pending_count, state.is_active)

    def set_features(self, collection_name: str, features: Features) -> SignatureStatus:
        if features.non_default_methods:
            import_opencv_backend()
        collection = self._repositories.collections.get(collection_name)
        state = self._signatures.get_backfill_state(collection)
        if features != (state.features if state else Features()):
            self._signatures.set_features(collection, features)
        return self.get_status(collection_name)

    def get_signature_name(self, collection: Collection, method: str) -> str:
        """Return the stored name of the `method` signature, once every image of `collection` has it."""
        state = self._signatures.get_backfill_state(collection)
        if not (state and state.is_active and method in state.features.non_default_methods):
            return method
        is_behind = state.backfilled_version < collection.version
        if is_behind and self._signatures.list_pending_keys(collection, state, 1):
            # Adds compute their own signatures, so only one in flight during the change makes a search write.
            sum(self.backfill_signatures(collection))
        return state.get_signature_name(method)

    def add_query_signatures(
        self, collection: Collection, working_copy: WorkingCopy, analysis: Analysis
    ) -> Analysis:
        """Return `analysis` with the signatures of the collection's non-default features added."""
        state = self._signatures.get_backfill_state(collection)
        active_state = state if state and state.is_active else None
        return add_signatures(active_state, collection, working_copy, analysis)

    def backfill_signatures(self, collection: Collection, cores: int = 1) -> Iterator[int]:
        """Compute missing signatures up to `collection.version`, yielding each stored batch's size."""
        while state := self._signatures.get_backfill_state(collection):
            remaining_versions = collection.version - state.backfilled_version
            if remaining_versions < 0 or (remaining_versions == 0 and state.is_active):
                return
            keys = self._signatures.list_pending_keys(collection, state, BACKFILL_BATCH_SIZE)
            working_copies = self._repositories.images.get_working_copies(collection, keys)
            compute_signatures = partial(self._compute_stored_signatures, state, collection)
            results = map_ordered(compute_signatures, working_copies.items(), cores)
            by_key = {key: result for key, result in zip(working_copies, results, strict=True) if result}
            until_version = keys[-1] if len(keys) == BACKFILL_BATCH_SIZE else collection.version
            self._signatures.store_backfill_batch(collection, state, by_key, until_version)
            yield len(keys)

    def start(self) -> None:
        """Start backfilling all collections in the background, on one core."""
        self._backfill_task.start()

    def close(self) -> None:
        self._backfill_task.close(wait=True)

    def _compute_stored_signatures(
        self, state: SignatureBackfillState, collection: Collection, item: tuple[int, WorkingCopy]
    ) -> dict[str, Vector]:
        key, working_copy = item
        analysis = self._repositories.analyses.get(collection, key)
        return _compute_signatures(state, collection, working_copy, analysis) if analysis else {}

    def _backfill_all_collections(self) -> None:
        if not (collection_names := self._signatures.list_incomplete_backfills()):
            return
        with self._repositories.database.try_advisory_lock(SIGNATURE_BACKFILL_LOCK) as is_acquired:
            for name in collection_names if is_acquired else ():
                with self._backfill_task.suppress_and_log_errors(f"backfill the signatures of {name}"):
                    for _ in self.backfill_signatures(self._repositories.collections.get(name)):
                        if self._backfill_task.is_closed:
                            return


def _compute_signatures(
    state: SignatureBackfillState, collection: Collection, working_copy: WorkingCopy, analysis: Analysis
) -> dict[str, Vector]:
    computed = import_opencv_backend()(state.features, working_copy, analysis, collection.model.concepts)
    return {state.get_signature_name(method): signature for method, signature in computed.items()}


def import_opencv_backend() -> Callable[
    [Features, WorkingCopy, Analysis, tuple[str, ...]], dict[str, Vector]
]:
    """Return the function that computes OpenCV signatures. Raise `InvalidRequest` if OpenCV is missing."""
    try:
        from segsearch.vision.opencv_signatures import compute_opencv_signatures
    except ImportError, AttributeError:  # `AttributeError` means OpenCV lacks its contrib modules.
        raise InvalidRequest(
            "Classical detectors and descriptors need opencv-contrib-python-headless. Install segsearch with "
            "its `opencv` extra, or use detector=corners and descriptor=patches."
        ) from None
    return compute_opencv_signatures
