from math import sqrt

import numpy as np
import pytest

from segsearch.tree.distances import compute_icv, compute_inter_concept_distances, compute_relative_distance

EAST, NORTH, WEST = np.array([[1, 0], [0, 1], [-1, 0]], np.float32)
CHORD_45_DEGREES, CHORD_135_DEGREES = sqrt(2 - sqrt(2)), sqrt(2 + sqrt(2))


def test_red_is_euclidean_distance_between_unit_vectors():
    assert compute_relative_distance(np.array([EAST, NORTH, WEST]), EAST) == pytest.approx([0, sqrt(2), 2])


def test_icv_is_average_distance_from_mean():
    assert compute_icv(np.array([EAST, NORTH])) == pytest.approx(CHORD_45_DEGREES)


def test_inter_concept_distance_averages_both_directions():
    distances = compute_inter_concept_distances([np.array([EAST, NORTH]), np.array([WEST])])
    # `WEST` is 135 degrees from the first group's mean, and at distances 2 and sqrt(2) from its vectors.
    expected = (CHORD_135_DEGREES + (2 + sqrt(2)) / 2) / 2
    assert distances == pytest.approx(np.array([[CHORD_45_DEGREES, expected], [expected, 0]]))
