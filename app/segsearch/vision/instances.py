"""Split a mask into object instances."""

import numpy as np

from segsearch.vision.mask_ops import Mask, label_components
from segsearch.vision.preprocessing import Floats

MERGE_DISTANCE = 2.0
"""Embedding distance at which two cells are equally likely to belong to one object or to two."""
CLUSTER_RADIUS = 1.5
"""In embedding units. Clusters within `MERGE_DISTANCE` are merged, because splitting one object is worse
than merging two."""
MIN_COMPONENT_FRACTION = 0.05
"""Components smaller than this fraction of the largest are discarded."""


def split_instances(mask: Mask, embedding: Floats | None) -> list[Mask]:
    """Return the instance masks, largest first. Without `embedding`, touching objects stay merged."""
    if embedding is None:
        return split_components(mask)
    channels, rows, columns = embedding.shape
    y, x = np.nonzero(mask)
    cells = y * rows // mask.shape[0] * columns + x * columns // mask.shape[1]
    coverage, points = np.bincount(cells, minlength=rows * columns), embedding.reshape(channels, -1).T
    centres = _find_cluster_centres(points[2 * coverage >= coverage.max()])
    if len(centres) == 1:
        return [remove_small_components(mask)]
    labels = np.full(mask.shape, -1)
    labels[mask] = _compute_squared_distances(points, np.array(centres)).argmin(axis=1)[cells]
    instances = (remove_small_components(labels == label) for label in np.unique(labels[mask]))
    return sorted(instances, key=np.count_nonzero, reverse=True)


def split_components(mask: Mask) -> list[Mask]:
    """Return the connected components of `mask`, largest first, without the very small ones."""
    labels = label_components(mask, 8)
    sizes = np.bincount(labels[mask], minlength=1)
    max_size = int(sizes.max())
    min_size = max(MIN_COMPONENT_FRACTION * max_size, min(2, max_size), 1)
    return [labels == n for n in np.argsort(-sizes, kind="stable") if sizes[n] >= min_size]


def remove_small_components(mask: Mask) -> Mask:
    filtered_mask: Mask = np.logical_or.reduce(split_components(mask))
    return filtered_mask


def _find_cluster_centres(points: Floats) -> list[Floats]:
    """Return cluster centres, densest first, omitting any within `MERGE_DISTANCE` of a denser one."""
    is_neighbour = _compute_squared_distances(points, points) < CLUSTER_RADIUS**2
    is_unassigned = np.ones(len(points), np.bool_)
    centres: list[Floats] = []
    min_count, adjacency = 1.0, is_neighbour.astype(np.float32)
    while (counts := adjacency @ is_unassigned * is_unassigned).max() >= min_count:
        members = is_neighbour[counts.argmax()] & is_unassigned
        centre = points[members].mean(axis=0)
        if all(np.linalg.norm(centre - other) > MERGE_DISTANCE for other in centres):
            centres.append(centre)
        is_unassigned &= ~members
        min_count = max(min_count, MIN_COMPONENT_FRACTION * counts.max(), 2)
    return centres


def _compute_squared_distances(points: Floats, other_points: Floats) -> Floats:
    squared_distances: Floats = points @ (-2 * other_points.T)
    squared_distances += np.square(points).sum(axis=1, keepdims=True)
    squared_distances += np.square(other_points).sum(axis=1)
    return squared_distances
