"""Segmentation scores: a model's class maps against ground-truth masks."""

from collections.abc import Callable, Iterable
from statistics import fmean

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from segsearch.core.concepts import BACKGROUND
from segsearch.errors import InvalidRequest
from segsearch_workers.datasets.masks import UNLABELLED, MaskDataset, MaskedImage
from segsearch_workers.evaluation.analysis_cache import CachedAnalyser


class SegmentationScores(Struct, frozen=True):
    image_count: int = field(name="photos")
    mean_iou: float
    pixel_accuracy: float
    iou: dict[str, float]
    """Intersection over union for each class that occurs in the ground-truth masks."""


def score_masks(
    analyser: CachedAnalyser,
    dataset: MaskDataset,
    map_function: Callable[..., Iterable[NDArray[np.int64]]] = map,
) -> SegmentationScores:
    """Score class maps against the masks of `dataset`, using `map_function` as a possibly parallel `map`.

    A concept that the dataset lacks counts as background, or as an error if it has no background class.
    """
    names = list(dict.fromkeys([*dataset.classes, BACKGROUND]))
    true_indexes = np.array([names.index(name) for name in dataset.classes])
    model_classes = BACKGROUND, *analyser.model.info.concepts
    predicted_indexes = np.array(
        [names.index(name if name in names else BACKGROUND) for name in model_classes]
    )
    zeros = np.zeros((len(names), len(names)), np.int64)

    def compute_confusion(image: MaskedImage) -> NDArray[np.int64]:
        truth = dataset.read_mask(image)
        predicted = analyser.predict_class_map(image.image_path, (truth.shape[1], truth.shape[0]))
        is_labelled = truth != UNLABELLED
        pairs = true_indexes[truth[is_labelled]] * len(names) + predicted_indexes[predicted[is_labelled]]
        return np.bincount(pairs, minlength=zeros.size).reshape(zeros.shape)

    return score_confusion_matrix(
        sum(map_function(compute_confusion, dataset.images), zeros), names, len(dataset.images)
    )


def score_confusion_matrix(
    confusion: NDArray[np.int64], names: list[str], image_count: int
) -> SegmentationScores:
    """Return the scores, where `confusion[t, p]` counts the pixels of class t predicted as p."""
    if not confusion.any():
        raise InvalidRequest("The split has no labelled pixel in its masks.")
    correct, actual, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    iou = {
        name: float(correct[i] / (actual[i] + predicted[i] - correct[i]))
        for i, name in enumerate(names)
        if actual[i]
    }
    return SegmentationScores(image_count, fmean(iou.values()), float(correct.sum() / actual.sum()), iou)
