"""Model inference on a dataset's files, with an optional disk cache."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from msgspec import DecodeError
from numpy.typing import NDArray
from PIL import Image

from segsearch.core import serialisation
from segsearch.core.search_methods import Features
from segsearch.core.types import Analysis, Box, Vector, WorkingCopy
from segsearch.errors import InvalidRequest, TooLarge, UnreadablePhoto
from segsearch.imaging.working_copy import create_working_copy
from segsearch.services.signatures import import_opencv_backend
from segsearch.vision.model import Model, load_model
from segsearch.vision.preprocessing import Size
from segsearch.vision.registry import DEFAULT_MODEL
from segsearch_workers.evaluation import EvaluationContext


@dataclass(frozen=True)
class CachedAnalyser:
    """Thread-safe wrapper of `model` that caches its outputs in `cache_directory`, if set."""

    model: Model
    cache_directory: Path | None = None

    @staticmethod
    def from_context(context: EvaluationContext) -> CachedAnalyser:
        settings = context.settings
        name = settings.model or DEFAULT_MODEL
        model = load_model(name, device=settings.device, weights_directory=settings.weights)
        return CachedAnalyser(model, context.cache_directory)

    def analyse_image(self, path: Path) -> Analysis:
        return self._get_or_compute(
            path, "analysis", Analysis, lambda working_copy: self.model.analyse_images([working_copy])[0]
        )

    def compute_signatures(self, path: Path, analysis: Analysis, features: Features) -> dict[str, Vector]:
        """Return the signatures that depend on the detector and descriptor of `features`."""
        if not features.non_default_methods:
            return {}
        compute = partial(import_opencv_backend(), features)
        cache_key, concepts = f"{features.detector}-{features.descriptor}", self.model.info.concepts
        return self._get_or_compute(
            path, cache_key, dict[str, Vector], lambda working_copy: compute(working_copy, analysis, concepts)
        )

    def embed_crop(self, path: Path, box: Box) -> Vector:
        """Return the whole-image vector of the crop inside `box`."""
        cache_key = "crop-{}-{}-{}-{}".format(*box)
        return self._get_or_compute(
            path,
            cache_key,
            np.ndarray,
            lambda working_copy: self.model.embed_images([_crop_image(working_copy, box)])[0],
        )

    def predict_class_map(self, path: Path, size: Size) -> NDArray[np.uint16]:
        cache_key = "map-{}-{}".format(*size)
        return self._get_or_compute(
            path,
            cache_key,
            np.ndarray,
            lambda working_copy: self.model.compute_class_map(working_copy, size).astype(np.uint16),
        )

    def _get_or_compute[T](
        self, path: Path, cache_key: str, result_type: type[T], compute: Callable[[WorkingCopy], T]
    ) -> T:
        data = path.read_bytes()
        directory = self.cache_directory and self.cache_directory / self.model.info.id
        return get_or_compute(
            directory, data, cache_key, result_type, lambda: compute(load_working_copy(path))
        )


def get_or_compute[T](
    directory: Path | None, data: bytes, cache_key: str, result_type: type[T], compute: Callable[[], T]
) -> T:
    """Return `compute()`, cached in `directory`, if set, under the hash of `data` and `cache_key`."""
    if directory is None:
        return compute()
    cache_path = directory / f"{hashlib.sha256(data).hexdigest()}-{cache_key}"
    # A file truncated by an interrupted run fails to decode and is rewritten.
    with suppress(FileNotFoundError, DecodeError):
        return serialisation.decode(cache_path.read_bytes(), result_type)
    directory.mkdir(parents=True, exist_ok=True)
    result = compute()
    cache_path.write_bytes(serialisation.encode(result))
    return result


def load_working_copy(path: Path) -> WorkingCopy:
    try:
        return create_working_copy(path.read_bytes())
    except (UnreadablePhoto, TooLarge) as error:
        raise InvalidRequest(f"{path}: {error}") from error


def _crop_image(working_copy: WorkingCopy, box: Box) -> Image.Image:
    image = Image.open(BytesIO(working_copy.jpeg))
    x0, y0, x1, y1 = (math.floor(coordinate * image.width / working_copy.width) for coordinate in box)
    return image.crop((x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)))
