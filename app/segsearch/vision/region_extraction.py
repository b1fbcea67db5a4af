"""Extract an image's regions from the segmenter's scores."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from segsearch.core.types import OBJECT, Box
from segsearch.vision.instances import remove_small_components, split_components, split_instances
from segsearch.vision.mask_ops import Mask as Mask
from segsearch.vision.mask_ops import compute_area_fraction, reduce_3x3
from segsearch.vision.preprocessing import Floats, Size, resize_map

MIN_CONCEPT_AREA = 0.002
"""Fraction of the image. A detected concept with less area is assigned its most probable pixels."""
MIN_EXTRA_INSTANCE_AREA = 0.004
"""Minimum fraction of the image for each instance of a concept other than the largest."""
MIN_UNNAMED_AREA = 0.008
OBJECTNESS_MARGIN = 0.25
"""Pixels whose objectness is more than this below the component's maximum are excluded as edge blur."""
MAX_INSTANCES = 4
MAX_UNNAMED_REGIONS = 3
MAX_REGIONS = 255
COLOUR_TOLERANCE = 3
"""Maximum difference per channel, out of 255. JPEG shifts a flat colour this much; real sky varies more."""
MIN_BORDER_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class Segmentation:
    classes: tuple[str, ...]
    """The background, followed by the concepts that may be present in the image."""
    probabilities: Floats
    """(classes, rows, columns): class probabilities per pixel."""
    confidence: Floats
    """(classes,): the probability that each class is present in the image."""
    objectness: Floats | None = None
    """(rows, columns): the probability that a pixel belongs to an object of any class."""
    embedding: Floats | None = None
    """(channels, rows, columns) at a lower resolution. Cells of one instance have close embeddings."""
    coarse_probabilities: Floats = field(default_factory=lambda: np.ones((1, 1, 1), np.float32))
    """Low-resolution `probabilities` for the background and all concepts of the model, however unlikely."""

    def compute_class_map(self, size: Size) -> NDArray[np.intp]:
        """Return each pixel's index in `classes`, at resolution `size`."""
        class_indexes = np.unique(self.probabilities.argmax(axis=0))
        labels = np.argmax([resize_map(self.probabilities[index], size) for index in class_indexes], axis=0)
        return np.asarray(class_indexes[labels])


@dataclass(frozen=True, eq=False)
class RegionMask:
    """A region before its vector is computed."""

    concept: str
    confidence: float
    mask: Mask


def detect_plain_background(image: Image.Image, shape: tuple[int, ...]) -> Mask:
    """Return the pixels that match a uniform border colour, as in a cutout. A segmenter labels them sky."""
    pixels = np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.NEAREST), np.int16)
    border_pixels = np.concatenate([pixels[0], pixels[-1], pixels[1:-1, 0], pixels[1:-1, -1]])
    border_colour = np.median(border_pixels, axis=0)

    def match_colour(colours: NDArray[np.int16]) -> Mask:
        return np.asarray((np.abs(colours - border_colour) <= COLOUR_TOLERANCE).all(axis=-1))

    return (
        match_colour(pixels)
        if compute_area_fraction(match_colour(border_pixels)) >= MIN_BORDER_FRACTION
        else np.zeros(shape, np.bool_)
    )


def extract_regions(
    segmentation: Segmentation,
    thresholds: Mapping[str, float],
    scenery: Collection[str],
    background_mask: Mask,
) -> list[RegionMask]:
    """Return regions by descending confidence, unnamed objects last. Masks are disjoint and non-empty."""
    concept_regions = [
        region
        for region in _extract_concept_masks(segmentation, thresholds)
        if compute_area_fraction(background_mask[region.mask]) < (0.5 if region.concept in scenery else 1)
    ]
    scenery_mask = _merge_masks(
        [region for region in concept_regions if region.concept in scenery], background_mask.shape
    )
    object_mask = _merge_masks(
        [region for region in concept_regions if region.concept not in scenery], background_mask.shape
    )
    unnamed_regions = _extract_unnamed_objects(segmentation, object_mask, scenery_mask, background_mask)
    unnamed_mask = _merge_masks(unnamed_regions, background_mask.shape)

    regions = []
    for region in concept_regions:
        if region.concept not in scenery:
            largest_mask, *other_masks = split_instances(region.mask, segmentation.embedding)[:MAX_INSTANCES]
            masks = [
                largest_mask,
                *(mask for mask in other_masks if compute_area_fraction(mask) >= MIN_EXTRA_INSTANCE_AREA),
            ]
            regions += [replace(region, mask=mask) for mask in masks]
        elif (remaining_mask := region.mask & ~unnamed_mask).any():
            regions.append(replace(region, mask=remove_small_components(remaining_mask)))
    return [*regions, *unnamed_regions][:MAX_REGIONS]


def _extract_concept_masks(segmentation: Segmentation, thresholds: Mapping[str, float]) -> list[RegionMask]:
    """Return one mask per concept that reaches its threshold, by descending confidence."""
    classes, probabilities, confidence = (
        segmentation.classes,
        segmentation.probabilities,
        segmentation.confidence,
    )
    ranked_indexes = np.argsort(-confidence, kind="stable")
    detected_indexes = [
        index for index in ranked_indexes if index > 0 and confidence[index] >= thresholds[classes[index]]
    ]
    labels = probabilities.argmax(axis=0)
    for index in reversed(detected_indexes):
        # A small object in a cluttered image can have high confidence but be the argmax of few pixels.
        if compute_area_fraction(labels == index) < MIN_CONCEPT_AREA:
            labels[probabilities[index] >= probabilities[index].max() / 2] = index
    regions = [
        RegionMask(classes[index], float(confidence[index]), labels == index) for index in detected_indexes
    ]
    return [region for region in regions if region.mask.any()]


def _extract_unnamed_objects(
    segmentation: Segmentation, object_mask: Mask, scenery_mask: Mask, background_mask: Mask
) -> list[RegionMask]:
    """Return objects outside `object_mask` that have high objectness or lie on a plain background."""
    objectness = (
        np.zeros_like(object_mask, np.float32) if segmentation.objectness is None else segmentation.objectness
    )
    if background_mask.any():
        objectness = np.where(
            background_mask | scenery_mask, objectness, np.maximum(objectness, 1 - OBJECTNESS_MARGIN)
        )
    # Dilate `object_mask`: masks are inexact, and an object's fringe is not a separate object.
    candidate_mask = (objectness >= 0.5) & ~reduce_3x3(np.logical_or, object_mask)
    masks = [
        mask
        for component in split_components(candidate_mask)[:MAX_UNNAMED_REGIONS]
        if compute_area_fraction(component) >= MIN_UNNAMED_AREA
        for mask in split_instances(_threshold_objectness(component, objectness), segmentation.embedding)
        if compute_area_fraction(mask) >= MIN_UNNAMED_AREA
        and compute_area_fraction(background_mask[mask]) < 0.9
    ]
    largest_masks = sorted(masks, key=compute_area_fraction, reverse=True)[:MAX_UNNAMED_REGIONS]
    return [RegionMask(OBJECT, float(objectness[mask].mean()), mask) for mask in largest_masks]


def _threshold_objectness(component: Mask, objectness: Floats) -> Mask:
    return component & (objectness >= objectness[component].max() - OBJECTNESS_MARGIN)


def _merge_masks(regions: list[RegionMask], shape: tuple[int, ...]) -> Mask:
    union: Mask = np.logical_or.reduce([np.zeros(shape, np.bool_), *(region.mask for region in regions)])
    return union


def compute_bounding_box(mask: Mask, size: Size) -> Box:
    """Return the bounding box of `mask`, in the pixel coordinates of an image of `size`."""
    rows, columns = np.nonzero(mask)
    (width, height), (map_height, map_width) = size, mask.shape
    return (
        math.floor(columns.min() * width / map_width),
        math.floor(rows.min() * height / map_height),
        math.ceil((columns.max() + 1) * width / map_width),
        math.ceil((rows.max() + 1) * height / map_height),
    )
