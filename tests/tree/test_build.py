from dataclasses import asdict
from itertools import combinations

import numpy as np
import pytest

from segsearch.core.vectors import ConceptVectors
from segsearch.tree.build import build_concept_tree
from segsearch.tree.cooccurrence import compute_ecf, count_combinations
from segsearch.tree.types import TreeParameters
from tests.tree.synthetic import DIMENSIONS, make_collection, make_random_images


def list_node_names(tree):
    return ["".join(node.concepts) for node in tree.nodes]


@pytest.mark.parametrize(
    ("images", "expected_nodes"),
    [([], []), (["", ""], []), (["a"], ["a"]), (["ab", "", "bc"], ["a", "b", "c", "ab", "bc"])],
)
def test_build_tree_handles_empty_and_minimal_collections(images, expected_nodes):
    tree = build_concept_tree(make_collection(images), len(images), TreeParameters())
    assert list_node_names(tree) == expected_nodes
    assert all(len(node.centroids) == 1 for node in tree.nodes)


def test_build_tree_omits_concept_without_regions():
    vectors_by_concept = make_collection(["a"]) | {
        "b": ConceptVectors(np.zeros(0, np.int64), np.zeros((0, DIMENSIONS), np.int8))
    }
    assert list_node_names(build_concept_tree(vectors_by_concept, 1, TreeParameters())) == ["a"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, 7])
def test_build_tree_handles_identical_vectors(value):
    identical_vectors = ConceptVectors(np.arange(60), np.full((60, 8), value, np.int8))
    tree = build_concept_tree(dict.fromkeys("abcde", identical_vectors), 60, TreeParameters(leaf_size=10))
    assert tree.sets[0].subsets == (tuple("abcd"), ("e",))
    assert all(len(node.centroids) == 1 for node in tree.nodes)


def test_extra_combinations_get_nodes_only_if_they_occur():
    vectors_by_concept, parameters = (
        make_collection(["ab"] * 5 + ["cd"] * 4 + ["bc", "abc"]),
        TreeParameters(4, 2, 2, levels=2),
    )
    assert list_node_names(build_concept_tree(vectors_by_concept, 11, parameters)) == [
        "a",
        "b",
        "c",
        "d",
        "ab",
        "cd",
    ]
    tree = build_concept_tree(
        vectors_by_concept,
        11,
        parameters,
        extra_combinations=[tuple(x) for x in ("bc", "ab", "abc", "ad", "az")],
    )
    assert list_node_names(tree) == ["a", "b", "c", "d", "ab", "bc", "cd", "abc"]


def test_node_records_vector_statistics():
    vectors = np.array([[3, 4], [3, -4], [5, 0]], np.int8)
    (node,) = build_concept_tree({"a": ConceptVectors(np.arange(3), vectors)}, 4, TreeParameters()).nodes
    assert (node.images, node.ecf, node.mean.tolist()) == (3, 0.75, [1, 0])
    assert node.farthest == pytest.approx(np.sqrt(0.8))
    assert node.icv == pytest.approx(np.sqrt(0.8) * 2 / 3)


def test_tree_records_calibrated_split_factor():
    vectors_by_concept = make_collection(["a"] * 200)
    calibrated = build_concept_tree(vectors_by_concept, 200, TreeParameters())
    assert calibrated.shape.split_factor > 0.7
    np.testing.assert_equal(
        asdict(build_concept_tree(vectors_by_concept, 200, calibrated.shape)), asdict(calibrated)
    )


@pytest.mark.parametrize(
    "parameters",
    [TreeParameters(), TreeParameters(1, 1, 1), TreeParameters(5, 3, 2), TreeParameters(12, 2, 6, levels=6)],
)
@pytest.mark.parametrize("seed", range(3))
def test_every_combination_within_subset_has_node(seed, parameters):
    images = make_random_images(np.random.default_rng(seed), concept_count=14, image_count=60)
    vectors_by_concept = make_collection(images)
    tree = build_concept_tree(vectors_by_concept, 60, parameters)
    counts = count_combinations(vectors_by_concept, parameters.levels)
    ecf = compute_ecf(counts, 60)
    subsets = [subset for concept_set in tree.sets for subset in concept_set.subsets]
    subset_combinations = {
        x for subset in subsets for n in range(parameters.levels) for x in combinations(subset, n + 1)
    }
    assert {concept for subset in subsets for concept in subset} == set(vectors_by_concept)
    assert set(tree.nodes_by_concepts) == set(tree.classifiers_by_node) == subset_combinations & set(counts)
    for node in tree.nodes:
        assert (node.images, node.ecf) == (counts[node.concepts], pytest.approx(ecf[node.concepts]))
        assert node.centroids.shape[1] == len(node.concepts) * DIMENSIONS
        assert node.centroids.dtype == np.float32


def test_only_lowest_levels_get_sub_nodes_when_many_concepts_overlap():
    vectors = make_collection(["a"] * 100)["a"]
    tree = build_concept_tree({f"concept {n}": vectors for n in range(24)}, 100, TreeParameters(levels=3))
    indexed_nodes = [node for node in tree.nodes if len(node.centroids)]
    assert sum(len(node.concepts) * node.images for node in indexed_nodes) == 64 * 100
    assert [len(node.concepts) for node in indexed_nodes] == [1] * 24 + [2] * 20


def test_tree_is_independent_of_concept_order():
    vectors_by_concept = make_collection(
        make_random_images(np.random.default_rng(0), concept_count=14, image_count=1500)
    )
    reordered = dict(reversed(vectors_by_concept.items()))
    np.testing.assert_equal(
        asdict(build_concept_tree(reordered, 1500, TreeParameters())),
        asdict(build_concept_tree(vectors_by_concept, 1500, TreeParameters())),
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"levels": 0}, "levels must be at least 1"),
        ({"split_factor": float("nan")}, "split_factor must be between"),
        ({"set_size": 3}, "subset_size 4 is larger than set_size 3"),
        ({"set_size": 14}, "subsets must be at least 4 for set_size 14"),
        ({"set_size": 40, "subsets": 4, "subset_size": 10}, "847,660,528 groups"),
    ],
)
def test_invalid_tree_parameters_raise_value_error(fields, message):
    with pytest.raises(ValueError, match=message):
        TreeParameters(**fields)
