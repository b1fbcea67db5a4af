import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from segsearch.core.types import Region
from segsearch.core.vectors import ConceptVectors, l2_normalise, quantise_vector
from segsearch.tree.build import build_concept_tree
from segsearch.tree.inference import (
    classify_vector,
    find_matching_nodes,
    is_eliminated,
    rank_supplementary_concepts,
    select_candidates,
)
from segsearch.tree.types import Classifier, TreeParameters
from tests.tree.synthetic import get_concept_axis, make_collection, make_combination_table


@pytest.fixture(scope="module")
def tree():
    images = ["ab"] * 60 + ["cd"] * 60 + ["e"] * 5
    return build_concept_tree(make_collection(images), len(images), TreeParameters(6, 3, 2))


def make_region(concept, confidence=0.9, vector_of=None):
    return Region(concept, confidence, 0.1, (0, 0, 1, 1), get_concept_axis(vector_of or concept))


def test_classify_returns_node_with_most_votes():
    # The rows are a vs b, a vs c and b vs c. Their decision values have the signs -, + and +.
    weights = np.array([[-1, 0], [1, 0], [-1, 0]], np.float32)
    classifier = Classifier((("a",), ("b",), ("c",)), weights, np.array([0, 0, 2], np.float32))
    assert classify_vector(classifier, np.array([1, 0], np.float32)) == ("b",)


def test_node_is_eliminated_beyond_midpoint_of_icv_and_max_distance(tree):
    node = replace(tree.nodes[0], icv=0.4, farthest=0.8)
    assert not is_eliminated(node, 0.6)
    assert is_eliminated(node, 0.61)


def test_query_keeps_nodes_of_its_concepts_and_their_combination(tree):
    assert find_matching_nodes(tree, [make_region("b"), make_region("a")]) == [("b",), ("a",), ("a", "b")]


def test_misclassified_region_keeps_nearest_node(tree):
    assert find_matching_nodes(tree, [make_region("a", vector_of="c")]) == [("c",)]


def test_outlier_regions_keep_no_nodes(tree):
    assert find_matching_nodes(tree, [make_region("a", vector_of="z"), make_region("b", vector_of="y")]) == []


def test_unrelated_subsets_add_no_nodes_even_if_equation_15_passes(tree):
    permissive_tree = replace(tree, nodes=tuple(replace(node, icv=2.0, farthest=2.0) for node in tree.nodes))
    assert find_matching_nodes(permissive_tree, [make_region("a"), make_region("b")]) == [
        ("a",),
        ("b",),
        ("a", "b"),
    ]


def test_single_image_keeps_own_nodes_despite_int8_quantisation():
    vectors = l2_normalise(np.random.default_rng(0).normal(size=(2, 256)))
    regions = [replace(make_region(c), vector=vector) for c, vector in zip("ab", vectors, strict=True)]
    vectors_by_concept = {
        r.concept: ConceptVectors(np.array([1]), quantise_vector(r.vector)[None]) for r in regions
    }
    assert find_matching_nodes(build_concept_tree(vectors_by_concept, 1, TreeParameters()), regions) == [
        ("a",),
        ("b",),
        ("a", "b"),
    ]


@pytest.mark.parametrize(
    ("region", "is_kept"),
    [
        pytest.param(make_region("a", 0.55, vector_of="c"), False, id="doubtful and unsupported"),
        pytest.param(make_region("a", 0.6, vector_of="c"), True, id="confident"),
        pytest.param(make_region("a", 0.55), True, id="supported"),
        pytest.param(make_region("e", 0.55, vector_of="c"), True, id="node of few images"),
        pytest.param(make_region("z", 0.55), True, id="no node"),
    ],
)
def test_only_low_confidence_region_rejected_by_large_node_is_dropped(tree, region, is_kept):
    assert select_candidates(tree, [region], find_matching_nodes(tree, [region])) == (
        [region] if is_kept else []
    )


def test_missing_or_empty_tree_keeps_all_candidates():
    regions = [make_region("a", 0.5)]
    for empty_tree in None, build_concept_tree({}, 0, TreeParameters()):
        assert select_candidates(empty_tree, regions, find_matching_nodes(empty_tree, regions)) == regions


COUNTS = make_combination_table(a=6, b=4, c=5, d=3, e=3, f=1, ab=3, ac=1, bc=4, ad=2, be=2, af=0, cd=3, abc=1)


def test_supplementary_concepts_are_ranked_by_cooccurrence():
    assert rank_supplementary_concepts(["a", "b"], COUNTS) == [("c", 0.5), ("d", 0.2), ("e", 0.2)]


def test_supplementary_concepts_default_to_most_frequent():
    assert rank_supplementary_concepts([], COUNTS)[:2] == [("a", 1.0), ("c", 5 / 6)]


def test_supplementary_concepts_are_empty_for_unknown_concept():
    assert (
        rank_supplementary_concepts(["z"], COUNTS)
        == rank_supplementary_concepts(["z"], {})
        == rank_supplementary_concepts([], {})
        == []
    )


def test_query_modules_do_not_import_scikit_learn():
    code = "import sys, segsearch.tree.inference, segsearch.tree.sub_nodes; print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
