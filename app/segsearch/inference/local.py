"""In-process inference, used by the single-process deployment and by each worker."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

from cachetools import LRUCache, cached
from PIL import Image, ImageDraw

from segsearch.core.types import Analysis, ModelInfo, Vector, WorkingCopy
from segsearch.errors import ModelMismatch, ModelUnavailable, SegsearchError, Unavailable, UnreadablePhoto
from segsearch.settings import Device
from segsearch.vision.model import Model, load_model
from segsearch.vision.registry import get_model_info

log = logging.getLogger(__name__)

MAX_BULK_DELAY_SECONDS = 0.1
"""Maximum time that a bulk image waits for queries, so that continuous queries do not starve adds."""
QUERY_SLOT_TIMEOUT_SECONDS = 25
BULK_SLOT_TIMEOUT_SECONDS = 300
"""Maximum wait for an inference slot. A bulk call may wait for the whole batches of other adds."""


class LocalInference:
    """Runs up to `cores` queries and `cores` bulk calls concurrently, on one core each for throughput.

    For latency, a call uses all cores if no other call of equal or higher priority is in flight. For bulk
    work this applies only to a single image added to a server.
    """

    def __init__(self, device: Device, cores: int, weights: Path | None) -> None:
        self._device: Device = device
        self._cores = cores
        self._weights_path = weights
        # The cache fits the single-core and multi-core instances of two models, as in a `reindex`. Loading a
        # model blocks only the callers that need it.
        cache = LRUCache[object, Model](4)
        self._load_cached = cached(cache, condition=threading.Condition())(self._load_uncached)
        self._slots = {urgent: threading.BoundedSemaphore(cores) for urgent in (False, True)}
        self._in_flight_counts = Counter[bool]()
        """Number of calls in progress, keyed by `urgent`."""
        self._call_ended = threading.Condition()
        self._prioritise_queries = False
        self._failed_model: ModelInfo | None = None
        """The model of the latest analysis, if it could not load or failed regardless of the image."""

    def analyse_images(
        self, model: ModelInfo, working_copies: Sequence[WorkingCopy], *, urgent: bool
    ) -> Sequence[Analysis | UnreadablePhoto]:
        with self._track_call(urgent) as is_alone:
            is_interactive = urgent or (self._prioritise_queries and len(working_copies) == 1)
            # Loading may include a download, so it must not hold a slot.
            with self._record_failure(model):
                loaded_model = self.get_model(model, use_all_cores=is_alone and is_interactive)
            with self._acquire_slot(urgent), self._record_failure(model):
                if urgent or not self._prioritise_queries:
                    outcomes = _analyse_batch(loaded_model, working_copies)
                else:
                    outcomes = [self._analyse_after_queries(loaded_model, image) for image in working_copies]
        self._failed_model = None
        return outcomes

    def encode_texts(self, model: ModelInfo, texts: Sequence[str]) -> list[Vector]:
        with self._track_call(urgent=True), _translate_model_errors():
            # Always the same instance, so that the text encoder is loaded only once.
            loaded_model = self.get_model(model, use_all_cores=True)
            with self._acquire_slot(urgent=True):
                return list(loaded_model.encode_texts(texts))

    def get_model(self, model: ModelInfo, *, use_all_cores: bool = False) -> Model:
        loaded_model = self._load_cached(model, self._cores if use_all_cores and self._device == "cpu" else 1)
        if model.weights_sha256 not in (None, sha256 := loaded_model.info.weights_sha256):
            raise ModelMismatch(
                f"The weights of {model.name} have SHA-256 {sha256}, but the stored vectors were computed "
                f"with {model.weights_sha256}. Use those weights."
            )
        return loaded_model

    def warm_up(self, model: ModelInfo) -> None:
        """Preload `model`, and give queries priority over bulk work on the CPU."""
        self._prioritise_queries = self._device == "cpu"
        try:
            for use_all_cores in True, False:
                self.get_model(model, use_all_cores=use_all_cores)
        except ModelMismatch as error:  # After an upgrade, requests that need no model still succeed.
            log.warning("%s", error)

    def check_ready(self) -> None:
        """Retest a failed model, so that readiness recovers without traffic."""
        if model := self._failed_model:
            try:
                self.analyse_images(model, [_create_probe_image()], urgent=True)
            except SegsearchError as error:
                raise Unavailable(str(error)) from error

    @contextmanager
    def _track_call(self, urgent: bool) -> Iterator[bool]:
        """Count this call as in flight, and yield whether it is the only one of its priority or higher."""
        with self._call_ended:
            self._in_flight_counts[urgent] += 1
            is_alone = (self._in_flight_counts[True] if urgent else self._in_flight_counts.total()) == 1
        try:
            yield is_alone
        finally:
            with self._call_ended:
                self._in_flight_counts[urgent] -= 1
                self._call_ended.notify_all()

    @contextmanager
    def _acquire_slot(self, urgent: bool) -> Iterator[None]:
        timeout_seconds = QUERY_SLOT_TIMEOUT_SECONDS if urgent else BULK_SLOT_TIMEOUT_SECONDS
        if not self._slots[urgent].acquire(timeout=timeout_seconds):
            raise Unavailable(f"All {self._cores} inference slots were busy for {timeout_seconds} s.")
        try:
            yield
        finally:
            self._slots[urgent].release()

    @contextmanager
    def _record_failure(self, model: ModelInfo) -> Iterator[None]:
        try:
            with _translate_model_errors():
                yield
        except Unavailable, ModelUnavailable:
            self._failed_model = model
            raise

    def _analyse_after_queries(self, model: Model, working_copy: WorkingCopy) -> Analysis | UnreadablePhoto:
        with self._call_ended:
            self._call_ended.wait_for(lambda: not self._in_flight_counts[True], MAX_BULK_DELAY_SECONDS)
        return _analyse_batch(model, [working_copy])[0]

    def _load_uncached(self, model: ModelInfo, thread_count: int) -> Model:
        if get_model_info(model.name).id != model.id:
            raise ModelMismatch(
                f"Model {model.name} changed after it analysed the stored images. They remain searchable, "
                f"but new images cannot be analysed. Run `segsearch reindex --model {model.name}`."
            )
        return load_model(
            model.name, device=self._device, threads=thread_count, weights_directory=self._weights_path
        )


def _analyse_batch(
    model: Model, working_copies: Sequence[WorkingCopy], *, is_retry: bool = False
) -> list[Analysis | UnreadablePhoto]:
    """Return an error for an image only if it fails alone both before and after the probe image succeeds."""
    try:
        return list(model.analyse_images(working_copies))
    except SegsearchError, MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        log.warning("The model failed on a batch of size %d: %r", len(working_copies), error)
        if is_retry:
            return [UnreadablePhoto(f"The model cannot analyse this image ({type(error).__name__}).")]
    if len(working_copies) > 1:
        return [outcome for image in working_copies for outcome in _analyse_batch(model, [image])]
    model.analyse_images([_create_probe_image()])
    return _analyse_batch(model, working_copies, is_retry=True)


def _create_probe_image() -> WorkingCopy:
    """Return an image with one object and a query box, which exercises every stage of a model."""
    image, box, file = Image.new("RGB", (320, 240), "white"), (100, 60, 220, 180), BytesIO()
    ImageDraw.Draw(image).ellipse(box, "red")
    image.save(file, "JPEG")
    return WorkingCopy(file.getvalue(), *image.size, focus=box)


@contextmanager
def _translate_model_errors() -> Iterator[None]:
    try:
        yield
    except SegsearchError:
        raise
    except Exception as error:
        log.exception("The model failed.")
        raise Unavailable(f"The model failed ({type(error).__name__}). The log has the cause.") from error
