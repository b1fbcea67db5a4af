"""Training samples: image views with their pixel labels, boxes and concept presence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from segsearch.errors import InvalidRequest
from segsearch.vision.preprocessing import Floats, select_input_size
from segsearch_workers.datasets.masks import UNLABELLED
from segsearch_workers.datasets.taxonomy import BoolArray
from segsearch_workers.training.annotations import Annotation
from segsearch_workers.training.feature_cache import ImageView
from segsearch_workers.training.head import UPSAMPLING_FACTOR

SMALL_DATASET_THRESHOLD = 1000
"""A dataset with fewer masks than this also gets mirrored samples, at a second backbone pass each."""
MIN_PRESENT_FRACTION = 0.005
"""A class that covers a smaller fraction of a mask is neither present nor absent."""
MIN_VISIBLE_FRACTION = 0.5
"""An object with a smaller fraction of its box in the window is neither present nor absent."""


@dataclass(frozen=True, eq=False)
class TrainingSample:
    view: ImageView
    source: str
    labels: NDArray[np.uint8]
    """For each pixel, a row index of `allowed_classes`, or `UNLABELLED`."""
    allowed_classes: BoolArray
    objectness: Floats
    present: Floats
    """Target for each class: 1, 0, or NaN if unknown."""
    box_classes: NDArray[np.intp]
    """Class index of each of `boxes`."""
    boxes: Floats
    """Shape (objects, 4), in the pixel coordinates of `labels`."""
    has_mask: bool
    """False if only the boxes are known."""


def build_whole_image_samples(annotations: Sequence[Annotation]) -> list[TrainingSample]:
    """Return the uncropped samples of one dataset, with mirrored copies if it is small."""
    masked = [annotation for annotation in annotations if annotation.read_mask]
    mirrored = [
        build_sample(a, ImageView(a.image_path, mirrored=True))
        for a in masked
        if len(masked) < SMALL_DATASET_THRESHOLD
    ]
    return [*map(build_sample, annotations), *mirrored]


def build_sample(annotation: Annotation, view: ImageView | None = None) -> TrainingSample:
    view = view or ImageView(annotation.image_path)
    x0, y0, x1, y1 = view.window or (0, 0, *annotation.size)
    size = select_input_size((x1 - x0, y1 - y0), UPSAMPLING_FACTOR)

    classes = np.array([item.class_index for item in annotation.boxes], np.intp)
    difficult = np.array([item.difficult for item in annotation.boxes], bool)
    corners = np.array([item.box for item in annotation.boxes]).reshape(-1, 2, 2)
    corners = (corners - (x0, y0)) / (x1 - x0, y1 - y0)
    clipped = corners.clip(0, 1)
    visible_fractions = np.diff(clipped, axis=1).prod(axis=(1, 2)) / (
        np.diff(corners, axis=1).prod(axis=(1, 2)) + 1e-9
    )
    if view.mirrored:
        clipped[:, :, 0] = 1 - clipped[:, ::-1, 0]
    is_visible = visible_fractions >= MIN_VISIBLE_FRACTION

    allowed = annotation.allowed_classes
    present = np.where(annotation.annotated_classes, 0, np.nan).astype(np.float32)
    if annotation.read_mask:
        mask = Image.fromarray(annotation.read_mask())
        if mask.size != annotation.size and mask.size[::-1] == annotation.size:
            raise InvalidRequest(
                f"The mask of {annotation.image_path} has size {mask.size}, but the image has size "
                f"{annotation.size} after EXIF orientation. Masks and boxes must match the upright image."
            )
        mask = view.apply_to(mask.resize(annotation.size, Image.Resampling.NEAREST))
        labels = np.array(mask.resize(size, Image.Resampling.NEAREST))
        areas = np.array(mask.histogram()[: len(allowed)]) / (mask.width * mask.height)
        is_exact = allowed.sum(axis=1) == 1
        present[areas @ allowed > 0] = np.nan
        present[areas[is_exact] @ allowed[is_exact] >= MIN_PRESENT_FRACTION] = 1
    else:
        labels, allowed = np.full(size[::-1], UNLABELLED, np.uint8), allowed.copy()
        allowed[0, classes[(visible_fractions > 0) & ~is_visible]] = True
        present[allowed[0]] = present[classes[is_visible]] = np.nan
        present[classes[is_visible & ~difficult]] = 1
    present[0] = np.nan
    boxes = (clipped[is_visible] * size).reshape(-1, 4).astype(np.float32)
    label_fields = labels, allowed, annotation.objectness, present, classes[is_visible], boxes
    return TrainingSample(view, annotation.source, *label_fields, has_mask=annotation.read_mask is not None)
