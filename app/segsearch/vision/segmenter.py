"""Run a segmenter: either a head on a backbone, or a user-supplied graph that takes pixels."""

import math

import numpy as np

from segsearch.core.concepts import BACKGROUND, read_classes
from segsearch.core.types import ModelInfo
from segsearch.errors import ModelUnavailable
from segsearch.vision.image_batch import BackboneEncoder, ImageBatch
from segsearch.vision.manifest import SegmenterSpec
from segsearch.vision.onnx_session import Arrays, OnnxSession
from segsearch.vision.preprocessing import Floats, preprocess_image
from segsearch.vision.region_extraction import MIN_CONCEPT_AREA, Segmentation

MAX_MAP_SIDE = 192
"""In cells. Larger outputs are subsampled, because label maps are stored."""
MAX_COARSE_MAP_SIDE = 28
MIN_PRESENCE = 0.05
PRESENCE_EXPONENT = 0.4
"""A class's pixel scores are weighted by its presence probability raised to this power."""
BACKGROUND_TRANSFER_RATIO = 0.2
"""Fraction of an absent object class's pixel score that is transferred to the background. The rest is
discarded, so that a horse keeps a leg that resembles a cow's. Absent scenery transfers its whole score."""


class Segmenter:
    def __init__(
        self, spec: SegmenterSpec, info: ModelInfo, session: OnnxSession, encoder: BackboneEncoder | None
    ) -> None:
        self.thresholds = {concept: spec.thresholds.get(concept, spec.threshold) for concept in info.concepts}
        self._min_presence = min(MIN_PRESENCE, *self.thresholds.values())
        self._spec = spec
        self._session = session
        self._encoder = encoder
        self._class_names = (BACKGROUND, *info.concepts)
        # Several lines of a class list may map to one concept, and the background line is optional.
        self._class_indexes = np.array([self._class_names.index(name) for name in read_classes(spec.classes)])
        self._membership = np.equal.outer(np.arange(len(self._class_names)), self._class_indexes).astype(
            np.float32
        )
        is_object = np.isin(self._class_names, [BACKGROUND, *info.scenery], invert=True)
        self._transfer_ratios = np.where(is_object[self._class_indexes], BACKGROUND_TRANSFER_RATIO, 1).astype(
            np.float32
        )

    def segment_images(self, batch: ImageBatch) -> list[Segmentation]:
        return [
            self._postprocess_outputs(outputs) for outputs in self._session.run(self._prepare_inputs(batch))
        ]

    def _prepare_inputs(self, batch: ImageBatch) -> list[Arrays]:
        if self._encoder is not None:
            return batch.get_features(self._encoder)
        spec, name = self._spec, self._session.input_names[0]
        assert spec.size is not None
        return [{name: preprocess_image(image, spec.size, spec.mean, spec.std)} for image in batch.images]

    def _postprocess_outputs(self, outputs: Arrays) -> Segmentation:
        logits = outputs[self._session.output_names[0]]
        if logits.ndim != 3 or len(logits) != len(self._class_indexes):
            raise ModelUnavailable(
                f"{self._spec.classes} lists {len(self._class_indexes)} classes, so the first output of "
                f"{self._spec.graph} must be (images, {len(self._class_indexes)}, height, width), "
                f"but for one image it is {(1, *logits.shape)}."
            )
        stride = math.ceil(max(logits.shape[1:]) / MAX_MAP_SIDE)
        logits = logits[:, ::stride, ::stride].astype(np.float32, copy=False)
        presence = outputs.get("presence")
        presence_scores = np.ones(len(logits), np.float32) if presence is None else presence
        # Most classes are below the minimum presence, and are dropped.
        classes = sorted({0, *self._class_indexes[presence_scores >= self._min_presence].tolist()})
        membership = self._membership[classes]
        confidence = (membership * presence_scores).max(axis=1)
        # Downweight the pixel scores of classes that are unlikely to be present.
        presence_weights = presence_scores**PRESENCE_EXPONENT
        weights = membership * presence_weights
        weights[0] += (1 - presence_weights) * self._transfer_ratios
        odds = logits - logits.max(axis=0)
        np.exp(odds, out=odds)
        probabilities = _compute_probabilities(weights, odds)
        objectness = outputs.get("objectness")
        return Segmentation(
            classes=tuple(self._class_names[index] for index in classes),
            probabilities=probabilities,
            confidence=_compute_mean_confidence(probabilities) if presence is None else confidence,
            objectness=None if objectness is None else objectness[::stride, ::stride],
            embedding=outputs.get("embedding"),
            coarse_probabilities=self._compute_coarse_probabilities(odds, presence_weights),
        )

    def _compute_coarse_probabilities(self, odds: Floats, presence_weights: Floats) -> Floats:
        stride = math.ceil(max(odds.shape[1:]) / MAX_COARSE_MAP_SIDE)
        start = min(stride, *odds.shape[1:]) // 2
        weights = self._membership * (np.where(self._class_indexes > 0, presence_weights, 1) + 1e-20)
        return _compute_probabilities(weights, odds[:, start::stride, start::stride])


def _compute_probabilities(weights: Floats, odds: Floats) -> Floats:
    """Return per-pixel probabilities. Each row of `weights` combines the channels of `odds` into a class."""
    probabilities: Floats = weights @ odds.reshape(len(odds), -1)
    probabilities /= probabilities.sum(axis=0) + 1e-30
    return probabilities.reshape(-1, *odds.shape[1:])


def _compute_mean_confidence(probabilities: Floats) -> Floats:
    """Return each class's mean probability where it is the argmax, or 0 below `MIN_CONCEPT_AREA`."""
    labels = probabilities.argmax(axis=0).ravel()
    counts = np.bincount(labels, minlength=len(probabilities))
    totals = np.bincount(labels, probabilities.max(axis=0).ravel(), minlength=len(probabilities))
    means = np.minimum(totals / np.maximum(counts, 1), 1)
    return np.where(counts >= MIN_CONCEPT_AREA * len(labels), means, 0).astype(np.float32)
