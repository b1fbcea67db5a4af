import numpy as np
import pytest

from segsearch.core.vectors import l2_normalise
from segsearch.tree.sub_nodes import (
    PAPER_SPLIT_FACTOR,
    calibrate_split_factor,
    compute_split_ratio,
    compute_sub_node_centroids,
    find_nearest_sub_nodes,
    split_node,
)
from segsearch.tree.types import TreeParameters
from tests.tree.synthetic import make_clusters, make_collection, make_concept_vectors


def count_sub_node_sizes(vectors, centroids):
    return sorted(np.bincount(find_nearest_sub_nodes(vectors, centroids), minlength=len(centroids)).tolist())


def test_node_splits_if_and_only_if_equation_14_holds():
    # Each half is two points 60 degrees from its mean, so ICV is 1, and the other half is 120 degrees away.
    height = np.sqrt(3) / 2
    first = np.array([[0.5, height, 0], [0.5, -height, 0]], np.float32)
    second = np.array([[-0.5, 0, height], [-0.5, 0, -height]], np.float32)
    assert compute_split_ratio(first, second) == pytest.approx(1 / np.sqrt(3))

    vectors = make_clusters([50, 50], noise=0.1)
    ratio = compute_split_ratio(vectors[:50], vectors[50:])
    assert len(split_node(vectors, 100, 100, ratio + 0.01, 4096)) == 2
    assert len(split_node(vectors, 100, 100, ratio - 0.01, 4096)) == 1


def test_each_cluster_becomes_sub_node():
    vectors = make_clusters([40, 60, 90])
    assert count_sub_node_sizes(vectors, split_node(vectors, 190, 190, 0.7, 4096)) == [40, 60, 90]


@pytest.mark.parametrize(("total_regions", "expected_count"), [(19_999, 2), (20_000, 1)])
def test_split_requires_over_half_percent_of_all_regions(total_regions, expected_count):
    assert len(split_node(make_clusters([50, 50]), 100, total_regions, 0.7, 4096)) == expected_count


def test_few_outliers_do_not_form_sub_node():
    assert len(split_node(make_clusters([100, 3]), 103, 103, 0.7, 4096)) == 1


def test_large_unimodal_node_is_split_to_leaf_size():
    vectors = make_clusters([8000])
    parameters = TreeParameters(split_factor=0.0, leaf_size=500)
    leaf_sizes = count_sub_node_sizes(
        vectors, compute_sub_node_centroids({"a": make_concept_vectors(vectors)}, ("a",), 10**9, parameters)
    )
    assert len(leaf_sizes) >= 16
    assert max(leaf_sizes) < 1.5 * 500


def test_identical_vectors_stay_in_one_sub_node():
    vectors = np.repeat(make_clusters([1]), 300, axis=0)
    assert split_node(vectors, 300, 300, 1.0, 10) == pytest.approx(vectors[:1], abs=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_regions_are_assigned_to_nearest_centroid(seed):
    rng = np.random.default_rng(seed)
    vectors = l2_normalise(rng.normal(size=(rng.integers(1, 200), 6)))
    centroids = split_node(vectors, len(vectors), len(vectors), rng.random(), rng.integers(1, 60))
    distances = np.linalg.norm(vectors[:, None] - centroids, axis=2)
    assert find_nearest_sub_nodes(vectors, centroids).tolist() == distances.argmin(axis=1).tolist()


def test_calibrated_split_factor_finds_clusters_paper_factor_misses():
    vectors = make_clusters([120] * 4, noise=0.3)
    vectors_by_concept = {"a": make_concept_vectors(vectors)}
    assert (
        len(
            compute_sub_node_centroids(
                vectors_by_concept, ("a",), 480, TreeParameters(split_factor=PAPER_SPLIT_FACTOR)
            )
        )
        == 1
    )
    assert 3 <= len(compute_sub_node_centroids(vectors_by_concept, ("a",), 480, TreeParameters())) <= 5


def test_small_collection_keeps_paper_split_factor():
    assert calibrate_split_factor(make_collection(["a", "ab"]), 3) == PAPER_SPLIT_FACTOR


def test_concepts_without_cooccurrence_have_no_sub_nodes():
    assert compute_sub_node_centroids(make_collection(["a", "b"]), ("a", "b"), 2, TreeParameters()).shape == (
        0,
        64,
    )
