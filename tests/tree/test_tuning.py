from math import ceil

import pytest

from segsearch.core.vectors import ConceptVectors
from segsearch.tree.tuning import (
    LevelAccuracy,
    TuningTrial,
    compute_cics,
    measure_node_accuracy,
    select_best_trial,
    tune_parameters,
)
from segsearch.tree.types import ConceptSet, TreeParameters
from tests.tree.synthetic import make_collection


def test_cics_is_fraction_of_images_covered_by_one_set():
    sets = [ConceptSet(tuple("ab"), ()), ConceptSet(tuple("bc"), ())]
    assert compute_cics(make_collection(["ab", "ab", "c", "ac", "abc", ""]), sets) == 3 / 5


def test_tree_improves_accuracy_by_separating_similar_concepts():
    vectors_by_concept = make_collection(["ab"] * 10 + ["cd"] * 10, noise=0)
    vectors_by_concept["c"] = ConceptVectors(vectors_by_concept["c"].keys, vectors_by_concept["a"].vectors)
    assert measure_node_accuracy(vectors_by_concept, vectors_by_concept, 20, TreeParameters(4, 2, 2)) == [
        LevelAccuracy(level=1, examples=40, organised=1.0, unorganised=0.75),
        LevelAccuracy(level=2, examples=20, organised=1.0, unorganised=1.0),
    ]


def test_node_accuracy_is_measured_on_test_images():
    train = make_collection(["a", "b"] * 10)
    assert measure_node_accuracy(train, {"a": train["b"]}, 20, TreeParameters()) == [
        LevelAccuracy(1, 10, 0.0, 0.0)
    ]


def test_best_trial_orders_by_cics_accuracy_subset_size_set_size():
    def make_trial(k, v, inclusion, accuracy):
        return TuningTrial(TreeParameters(k, ceil(k / v), v), inclusion, accuracy)

    best = make_trial(12, 4, 0.97, 0.92)
    others = [
        make_trial(8, 4, 0.7, 0.99),
        make_trial(12, 3, 0.97, 0.925),
        make_trial(12, 6, 0.97, 0.8),
        make_trial(16, 4, 1, 0.92),
    ]
    assert select_best_trial([*others, best]) == best


def test_tuning_selects_smallest_set_size_covering_all_images():
    images = ["abcd", "efgh", "ab", "gh"] * 10
    result = tune_parameters(make_collection(images), 40, set_sizes=(2, 4, 8), subset_sizes=(2,))
    assert result.parameters == TreeParameters(4, 2, 2)
    assert [(t.parameters.set_size, t.accuracy) for t in result.trials] == [(2, 1.0), (4, 1.0), (8, 1.0)]
    assert [t.cics == 1 for t in result.trials] == [False, True, True]


@pytest.mark.parametrize("images", [[], ["ab"], ["a", "a", ""]])
def test_small_collection_keeps_default_tree_parameters(images):
    result = tune_parameters(make_collection(images), len(images))
    assert result.parameters == TreeParameters()
    assert {trial.accuracy for trial in result.trials} == {None}


def test_incompatible_set_and_subset_sizes_raise_value_error():
    with pytest.raises(ValueError, match="no value of subset_sizes"):
        tune_parameters({}, 0, set_sizes=(2,), subset_sizes=(3,))
