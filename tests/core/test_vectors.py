import numpy as np
import pytest

from segsearch.core.region_vectors import concatenate_regions, group_regions_by_concept
from segsearch.core.vectors import (
    ConceptVectors,
    average_vectors,
    concatenate_vectors,
    intersect_keys,
    sample_keys,
)
from tests.tree.synthetic import get_concept_axis, make_collection


def test_shared_keys_are_images_containing_all_concepts():
    vectors_by_concept = make_collection(["ab", "a", "abc", "b", "c"])
    assert intersect_keys(vectors_by_concept, ("a", "b")).tolist() == [0, 2]
    assert intersect_keys(vectors_by_concept, ("a", "b", "c")).tolist() == [2]


def test_shared_keys_are_empty_for_concept_without_regions():
    vectors_by_concept = make_collection(["a"]) | {
        "b": ConceptVectors(np.zeros(0, np.int64), np.zeros((0, 32), np.int8))
    }
    assert intersect_keys(vectors_by_concept, ("a", "b")).tolist() == []


def test_concatenated_distance_is_rms_of_concept_distances():
    keys = np.array([3, 8])
    vectors_by_concept = {
        "same": ConceptVectors(keys, np.array([[5, 0], [90, 0]], np.int8)),
        "opposite": ConceptVectors(keys, np.array([[0, 7], [0, -128]], np.int8)),
    }
    first, second = concatenate_vectors(vectors_by_concept, ("opposite", "same"), keys)
    assert np.linalg.norm(first) == pytest.approx(1)
    assert np.linalg.norm(first - second) == pytest.approx(np.sqrt((2**2 + 0**2) / 2))


def test_averaged_vector_is_independent_of_concept_order():
    vectors_by_concept, keys = make_collection(["ab"], noise=0), np.array([0])
    for concepts in ("a", "b"), ("b", "a"):
        assert average_vectors(vectors_by_concept, concepts, keys)[0] == pytest.approx(
            (get_concept_axis("a") + get_concept_axis("b")) / np.sqrt(2)
        )


def test_sample_is_bounded_sorted_and_deterministic():
    keys = np.arange(0, 3000, 3)
    sampled = sample_keys(keys, 10).tolist()
    assert len(sampled) == 10
    assert sampled == sorted(set(sampled) & set(keys.tolist())) == sample_keys(keys, 10).tolist()


def test_region_matched_by_many_custom_concepts_is_stored_once():
    def load_regions(key):
        rows = [("cat", key, 1, 0.9, False, bytes([key, 1]))]
        return group_regions_by_concept(
            rows + [(f"taught {n}", key, 1, 0.5, True, rows[0][-1]) for n in range(9)]
        )

    regions_by_concept = concatenate_regions(load_regions(key=1), load_regions(key=2))

    [pool] = {id(regions.pool): regions.pool for regions in regions_by_concept.values()}.values()
    assert (len(regions_by_concept), len(pool)) == (11, 2)
    for regions in regions_by_concept.values():
        assert regions.get_vectors(regions.get_region_indexes(np.array([2, 1]))[0]).tolist() == [
            [2, 1],
            [1, 1],
        ]
