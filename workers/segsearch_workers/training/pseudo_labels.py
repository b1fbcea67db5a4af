"""Self-training: pseudo-labels from the head for box-only images, constrained by the boxes."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from segsearch.vision.preprocessing import Floats
from segsearch_workers.datasets.masks import UNLABELLED
from segsearch_workers.training.head import UPSAMPLING_FACTOR
from segsearch_workers.training.samples import TrainingSample

MIN_LOGIT_MARGIN = 0.7
"""Margin, in logits, that a pixel needs to be labelled."""
MIN_FILL_FRACTION = 0.3
"""Minimum fraction of an object's box, excluding other objects, that is labelled as the object."""
ENCLOSING_AREA_RATIO = 5
"""An enclosing box this many times larger is treated as behind the object, such as a table."""
MIN_ASSIGNMENT_ODDS = 2.5
"""A pixel in several boxes is assigned to one only if it is this many times likelier than the rest."""


def add_pseudo_labels(sample: TrainingSample, logits: Floats) -> TrainingSample:
    """Label the pixels where `logits` are confident, allowing each class only inside its boxes."""
    background = sample.allowed_classes[0]
    classes, rows = np.unique(sample.box_classes, return_inverse=True)
    rows += 1
    box_masks = _compute_centre_distances(sample) <= 1
    scores = np.full((1 + len(classes), *logits.shape[1:]), -1e4, np.float32)
    background_logits = logits[np.setdiff1d(np.flatnonzero(background), classes)]
    scores[0] = background_logits.max(axis=0) + np.log(
        np.exp(background_logits - background_logits.max(axis=0)).sum(axis=0)
    )
    for class_index, row, box_mask in zip(sample.box_classes, rows, box_masks, strict=True):
        scores[row, box_mask] = logits[class_index, box_mask]

    # Raise the scores of objects that the head misses, which are the most useful for training.
    best_rows, areas = scores.argmax(axis=0), box_masks.sum(axis=(1, 2))
    for box_index in np.argsort(-areas):
        row, box_mask = rows[box_index], box_masks[box_index]
        enclosing_rows = rows[
            (areas >= ENCLOSING_AREA_RATIO * areas[box_index]) & box_masks[:, box_mask].all(axis=1)
        ]
        competing_rows = [0, *enclosing_rows[enclosing_rows != row]]
        unassigned = box_mask & np.isin(best_rows, [row, *competing_rows])
        if unassigned.any():
            margin = scores[row, unassigned] - scores[:, unassigned][competing_rows].max(axis=0)
            scores[row, unassigned] += max(MIN_LOGIT_MARGIN - np.quantile(margin, 1 - MIN_FILL_FRACTION), 0)

    labels = scores.argmax(axis=0).astype(np.uint8)
    if len(classes):
        labels[(scores > scores.max(axis=0) - MIN_LOGIT_MARGIN).sum(axis=0) > 1] = UNLABELLED
    allowed_classes = np.vstack([background, np.eye(len(background), dtype=bool)[classes]])
    objectness = np.array([np.nan, *[1] * len(classes)], np.float32)
    return replace(
        sample, labels=labels, allowed_classes=allowed_classes, objectness=objectness, has_mask=True
    )


def assign_cells_to_boxes(sample: TrainingSample) -> NDArray[np.intp]:
    """Return, for each backbone cell, the index of the box whose object covers it, or -1 if unknown."""
    rows, columns = (side // UPSAMPLING_FACTOR for side in sample.labels.shape)
    if not len(sample.boxes):
        return np.full((rows, columns), -1)
    is_compatible = np.zeros((len(sample.box_classes), UNLABELLED + 1), bool)
    is_compatible[:, : len(sample.allowed_classes)] = (sample.allowed_classes.T & (sample.objectness == 1))[
        sample.box_classes
    ]
    areas = (sample.boxes[:, 2:] - sample.boxes[:, :2] + 1).prod(axis=1)
    distances = _compute_centre_distances(sample)
    # Smaller boxes, and boxes with a nearer centre, are more likely.
    odds = (
        is_compatible[:, sample.labels]
        * (distances <= 1.1)
        * np.exp(-2 * distances**2)
        / areas[:, None, None]
    )
    assignments = odds > (odds.sum(axis=0) - odds) * MIN_ASSIGNMENT_ODDS
    votes = assignments.reshape(-1, rows, UPSAMPLING_FACTOR, columns, UPSAMPLING_FACTOR).sum(axis=(2, 4))
    return np.asarray(np.where(votes.any(axis=0), votes.argmax(axis=0), -1))


def _compute_centre_distances(sample: TrainingSample) -> Floats:
    """Return each pixel's distance from each box centre, 1 at the edge, as (boxes, rows, columns)."""
    x0, y0, x1, y1 = sample.boxes.T[:, :, None, None]
    rows, columns = sample.labels.shape
    y, x = np.arange(0.5, rows, dtype=np.float32)[:, None], np.arange(0.5, columns, dtype=np.float32)
    dx, dy = (
        abs(2 * x - x0 - x1) / np.maximum(x1 - x0, 1),
        abs(2 * y - y0 - y1) / np.maximum(y1 - y0, 1),
    )
    return np.asarray(np.maximum(dx, dy))
