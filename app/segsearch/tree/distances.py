"""Distances within and between groups of unit vectors (Eq. 11-13)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from segsearch.core.vectors import Vectors, l2_normalise


def compute_relative_distance(a: Vectors, b: Vectors) -> NDArray[np.float32]:
    """Return RED = |a - b| = sqrt(2 - 2 a.b) between each unit row of `a` and of `b` (Eq. 12)."""
    distances: NDArray[np.float32] = np.sqrt(np.maximum(2 - 2 * (a @ b.T), 0))
    return distances


def compute_mean_direction(vectors: Vectors) -> Vectors:
    """Return the mean of `vectors` at unit length. RED depends only on its direction."""
    return l2_normalise(vectors.sum(axis=0))


def compute_icv(vectors: Vectors) -> float:
    """Return the intra-concept variability (ICV): the average RED from `vectors` to their mean (Eq. 13)."""
    return float(compute_relative_distance(vectors, compute_mean_direction(vectors)).mean())


def compute_inter_concept_distances(groups: Sequence[Vectors]) -> NDArray[np.float32]:
    """Return ID(i, j) for each pair of `groups` (Eq. 11). The diagonal is each group's ICV.

    ID is the average RED from one group's mean to the other's vectors, averaged over both directions.
    """
    means = np.array([compute_mean_direction(group) for group in groups])
    directed_distances = np.array([compute_relative_distance(group, means).mean(axis=0) for group in groups])
    distances: NDArray[np.float32] = (directed_distances + directed_distances.T) / 2
    return distances
