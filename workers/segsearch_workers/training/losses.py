"""Loss functions for pixel class, objectness, concept presence and instance embeddings."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from segsearch.vision.instances import MERGE_DISTANCE
from segsearch_workers.datasets.masks import UNLABELLED
from segsearch_workers.datasets.taxonomy import BoolArray
from segsearch_workers.training.samples import TrainingSample

PIXELS_PER_SAMPLE = 384
"""Pixels drawn from each sample in one step. Neighbouring pixels would add little information."""
AREA_WEIGHT_EXPONENT = 0.1
"""A pixel's sampling weight is its label's area to the negative of this power."""
SCENERY_CONFIDENCE_THRESHOLD = 0.7
CROSS_CLASS_PAIR_WEIGHT = 0.15
"""Loss weight of a pair of cells of different classes, which classification already separates."""


@dataclass(frozen=True)
class SampledPixels:
    """Labelled pixels drawn from a batch. Each tensor's leading axes are (images, PIXELS_PER_SAMPLE)."""

    indexes: Tensor
    allowed_classes: Tensor
    objectness: Tensor

    @classmethod
    def from_batch(cls, batch: list[TrainingSample], rng: np.random.Generator) -> Self:
        indexes, allowed, objectness = [], [], []
        for sample in batch:
            labels = sample.labels.ravel()
            weights = np.bincount(labels)[labels] ** -AREA_WEIGHT_EXPONENT * np.where(
                labels == UNLABELLED, 1e-9, 1
            )
            offsets = (np.arange(PIXELS_PER_SAMPLE) + rng.random()) / PIXELS_PER_SAMPLE * weights.sum()
            indexes.append(weights.cumsum().searchsorted(offsets).clip(max=len(labels) - 1))
            sampled_labels = labels[indexes[-1]].clip(max=len(sample.allowed_classes))
            allowed.append(
                np.vstack([sample.allowed_classes, np.ones_like(sample.allowed_classes[0])])[sampled_labels]
            )
            objectness.append(np.append(sample.objectness, np.float32(np.nan))[sampled_labels])
        return cls(*(torch.from_numpy(np.stack(arrays)) for arrays in (indexes, allowed, objectness)))


def compute_pixel_loss(probabilities: Tensor, pixels: SampledPixels) -> Tensor:
    """Return the partial-label cross-entropy: -log of the total probability of the allowed classes."""
    return -((probabilities * pixels.allowed_classes).sum(-1) + 1e-12).log().mean()


def compute_objectness_loss(
    logits: Tensor, probabilities: Tensor, pixels: SampledPixels, is_scenery: BoolArray
) -> Tensor:
    """Return the binary cross-entropy of objectness.

    A pixel without a target is a negative only if the head confidently predicts scenery, so unlabelled
    objects in VOC's background are not trained as negatives.
    """
    is_confident_scenery = (probabilities.detach() * torch.from_numpy(is_scenery)).amax(
        -1
    ) > SCENERY_CONFIDENCE_THRESHOLD
    is_supervised = ~pixels.objectness.isnan() | is_confident_scenery
    return functional.binary_cross_entropy_with_logits(
        logits, pixels.objectness.nan_to_num(), is_supervised.float()
    )


def compute_presence_loss(presence: Tensor, batch: list[TrainingSample]) -> Tensor:
    targets = torch.from_numpy(np.stack([sample.present for sample in batch]))
    is_known = ~targets.isnan()
    total = functional.binary_cross_entropy_with_logits(
        presence[is_known], targets[is_known], reduction="sum"
    )
    return total / len(batch)


def compute_instance_loss(
    embedding: Tensor, sample: TrainingSample, box_assignment: NDArray[np.intp]
) -> Tensor:
    """Return the pairwise loss. The logit that two cells are one object falls with embedding distance."""
    cells = np.flatnonzero(box_assignment >= 0)
    box_indexes = box_assignment.ravel()[cells]
    classes, weights = sample.box_classes[box_indexes], np.bincount(box_indexes)[box_indexes] ** -0.5
    pair_weights = np.outer(weights, weights) * np.where(
        classes[:, None] == classes, 1, CROSS_CLASS_PAIR_WEIGHT
    )
    points = embedding.flatten(1).T[torch.from_numpy(cells)]
    squared_norms = points.square().sum(1)
    logits = 2 * (
        MERGE_DISTANCE
        - (squared_norms[:, None] + squared_norms - 2 * points @ points.T).clamp(min=1e-2).sqrt()
    )
    is_same_object = torch.from_numpy(box_indexes[:, None] == box_indexes).float()
    normalised_weights = torch.from_numpy(pair_weights / max(pair_weights.sum(), 1e-9)).float()
    return functional.binary_cross_entropy_with_logits(
        logits, is_same_object, normalised_weights, reduction="sum"
    )
