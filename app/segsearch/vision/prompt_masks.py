"""Compute the mask of the object that a box or point prompt selects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from segsearch.core.types import Box
from segsearch.core.vectors import l2_normalise
from segsearch.vision.instances import remove_small_components
from segsearch.vision.mask_ops import Mask, label_components
from segsearch.vision.preprocessing import Floats, Size, resize_map
from segsearch.vision.region_extraction import compute_bounding_box

MIN_BOX_IOU = 0.75
"""A box selects a detected object if its IoU with the object's bounding box is at least this."""
MIN_PATCH_SIMILARITY = 0.5
"""Minimum cosine similarity to a point's patch for another patch to join the point's mask."""
MIN_FOREGROUND_FRACTION = 0.05
"""If the foreground fills a smaller fraction of the box, the whole box is used."""
MAX_BOX_FRACTION = 0.9
"""A box that covers a larger fraction of the image leaves too little background, so its border is used as
background."""


@dataclass(frozen=True, eq=False)
class PromptSegmenter:
    """Segments prompts in one image. All input and output masks have the same shape and are non-empty."""

    image: Image.Image
    deep_features: Floats
    """The backbone's `deep` feature map."""
    object_masks: Sequence[Mask]
    scenery_masks: Sequence[Mask]

    def segment_point(self, point_mask: Mask) -> Mask:
        """Return the region at `point_mask`, or else the connected similar cells that are in no region."""
        for region in (*self.object_masks, *self.scenery_masks):
            if region[point_mask].any():
                return region
        patches = self._get_patch_vectors()
        point_vector = l2_normalise(self._resize_to_patches(point_mask) @ patches)
        is_similar = self._resize_to_cells(patches @ point_vector, point_mask) >= MIN_PATCH_SIMILARITY
        for region in (*self.object_masks, *self.scenery_masks):
            is_similar &= ~region
        labels = label_components(is_similar | point_mask, 4)
        mask: Mask = np.isin(labels, labels[point_mask])
        return mask

    def segment_box(self, box_mask: Mask) -> Mask:
        """Return the object whose bounding box matches `box_mask`, or else the box's foreground."""
        best = max(
            self.object_masks, key=lambda object_mask: compute_box_iou(object_mask, box_mask), default=None
        )
        return (
            best
            if best is not None and compute_box_iou(best, box_mask) >= MIN_BOX_IOU
            else self.extract_foreground(box_mask)
        )

    def extract_foreground(self, box_mask: Mask) -> Mask:
        """Return the cells in `box_mask` that differ from its outside in features, objects and colour."""
        inner_mask = box_mask
        if box_mask.mean() > MAX_BOX_FRACTION and min(box_mask.shape) > 8:
            inner_mask = _fill_bounding_box(box_mask, inset=2)
        score_maps = (
            self._score_random_walk(inner_mask),
            self._score_containment(box_mask),
            self._score_colours(inner_mask),
        )
        random_walk, containment, colour = (scores[box_mask] for scores in score_maps)
        mask = np.zeros_like(box_mask)
        mask[box_mask] = (
            _standardise_scores(random_walk) + 0.7 * _standardise_scores(containment) + 0.6 * colour > 0.4
        )
        return remove_small_components(mask) if mask[box_mask].mean() >= MIN_FOREGROUND_FRACTION else box_mask

    def _score_random_walk(self, box_mask: Mask) -> Floats:
        """Return the probability that a 4-step random walk over similar patches ends in `box_mask`."""
        patches = self._get_patch_vectors()
        cosines = patches @ patches.T
        np.fill_diagonal(cosines, -1)
        transitions, probabilities = np.exp(10 * cosines), self._resize_to_patches(box_mask)
        transitions /= transitions.sum(axis=1, keepdims=True)
        for _ in range(4):
            probabilities = transitions @ probabilities
        return self._resize_to_cells(probabilities, box_mask)

    def _score_containment(self, box_mask: Mask) -> Floats:
        """Score objects that `box_mask` contains near 1, and those that it only intersects near 0."""
        containment = np.zeros(box_mask.shape, np.float32)
        for object_mask in self.object_masks:
            containment[object_mask] = box_mask[object_mask].mean() ** 3
        return containment

    def _score_colours(self, box_mask: Mask) -> Floats:
        """Return the log ratio of each cell's colour frequency at the box's centre to that outside it."""
        pixels = np.asarray(self.image.resize(box_mask.shape[::-1], Image.Resampling.BOX))
        colours = pixels // 32 @ np.array([64, 8, 1])
        offsets = [(indexes - indexes.mean()) / (np.ptp(indexes) + 1) * 2 for indexes in np.nonzero(box_mask)]
        centrality = np.maximum(1.2 - np.square(offsets).sum(axis=0), 0)
        centre_counts, outside_counts = (
            np.bincount(colours[box_mask], centrality, 512),
            np.bincount(colours[~box_mask], None, 512),
        )
        odds = (centre_counts / centre_counts.sum() + 0.003) / (
            outside_counts / max(int(outside_counts.sum()), 1) + 0.003
        )
        return np.asarray(np.log(odds)[colours], np.float32)

    def _get_patch_vectors(self) -> Floats:
        return l2_normalise(self.deep_features.reshape(len(self.deep_features), -1).T)

    def _resize_to_patches(self, mask: Mask) -> Floats:
        return resize_map(mask, (self.deep_features.shape[2], self.deep_features.shape[1])).ravel()

    def _resize_to_cells(self, values: Floats, reference_mask: Mask) -> Floats:
        return resize_map(
            values.reshape(self.deep_features.shape[1:]), (reference_mask.shape[1], reference_mask.shape[0])
        )


def convert_box_to_mask(box: Box, size: Size, shape: tuple[int, ...]) -> Mask:
    """Rasterise `box`, in an image of `size`, to a mask of `shape` with at least one cell set."""
    spans = []
    for start, end, pixel_count, cell_count in zip(box[:2], box[2:], size, shape[::-1], strict=True):
        first, last = round(start * cell_count / pixel_count), round(end * cell_count / pixel_count)
        middle = (start + end) * cell_count // (2 * pixel_count)
        spans.append(slice(first, last) if first < last else slice(middle, middle + 1))
    box_mask = np.zeros(shape, np.bool_)
    box_mask[spans[1], spans[0]] = True
    return box_mask


def compute_box_iou(mask: Mask, box_mask: Mask) -> float:
    """Return the IoU of the bounding box of `mask` with `box_mask`."""
    return compute_mask_iou(_fill_bounding_box(mask), box_mask)


def _fill_bounding_box(mask: Mask, inset: int = 0) -> Mask:
    """Return the bounding box of `mask` as a mask, shrunk by `inset` cells on each side."""
    x0, y0, x1, y1 = compute_bounding_box(mask, (mask.shape[1], mask.shape[0]))
    box = np.zeros_like(mask)
    box[y0 + inset : y1 - inset, x0 + inset : x1 - inset] = True
    return box


def compute_mask_iou(first: Mask, second: Mask) -> float:
    """Return the intersection over union of two masks."""
    return float(np.count_nonzero(first & second) / np.count_nonzero(first | second))


def _standardise_scores(scores: Floats) -> Floats:
    """Return z-scores, damped so that nearly constant `scores` stay near 0."""
    return np.asarray((scores - scores.mean()) / (scores.std() + 0.02), np.float32)
