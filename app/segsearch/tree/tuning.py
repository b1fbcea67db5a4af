"""Tree quality metrics, and tuning of K, U and V (Fig. 4 and 6, Tables 7 and 8)."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil

import numpy as np

from segsearch.core.vectors import (
    Combination,
    ConceptVectors,
    Keys,
    VectorsByConcept,
    average_vectors,
    intersect_keys,
    sample_keys,
)
from segsearch.tree.classifiers import list_classifier_classes, sample_node_examples, train_classifier
from segsearch.tree.cooccurrence import count_combinations, count_concept_sets
from segsearch.tree.inference import classify_vector
from segsearch.tree.partitioning import compute_concept_statistics, partition_concepts
from segsearch.tree.types import Classifier, ConceptSet, TreeParameters

SET_SIZES = (8, 12, 16, 20)
SUBSET_SIZES = (3, 4, 5)
FOLD_COUNT = 3
MAX_TUNING_IMAGES = 4000
MIN_RELATIVE_CICS = 0.95
"""A trial is eligible if its CICS is at least this fraction of the highest."""
ACCURACY_TOLERANCE = 0.01
"""Accuracies that differ by at most this much are treated as equal."""
MAX_BASELINE_NODES = 100
"""Number of a level's most frequent combinations that the baseline classifies, besides the tree's nodes."""
TEST_EXAMPLES_PER_NODE = 200


@dataclass(frozen=True)
class LevelAccuracy:
    """One level of Fig. 6. Both accuracies are measured on the same examples."""

    level: int
    examples: int
    organised: float
    """Accuracy among the nodes of the example's subset. It is 1 for a single node, as at level V."""
    unorganised: float
    """Baseline accuracy among the level's combinations in the whole collection."""


@dataclass(frozen=True)
class TuningTrial:
    """One row of Table 7."""

    parameters: TreeParameters
    cics: float
    accuracy: float | None
    """None if no classifier has both two nodes and a test example."""


@dataclass(frozen=True)
class TuningResult:
    parameters: TreeParameters
    trials: tuple[TuningTrial, ...]


def compute_cics(vectors_by_concept: VectorsByConcept, sets: Iterable[ConceptSet]) -> float:
    """Return the Concepts Inclusion Capability of the Set (Fig. 4).

    CICS is the fraction of images with concepts whose concepts all belong to one set. It is 1 if no image
    has a concept.
    """
    table, image_counts = count_concept_sets(vectors_by_concept)
    is_covered = np.zeros(len(table), np.bool_)
    for concept_set in sets:
        is_outside = [concept not in concept_set.concepts for concept in sorted(vectors_by_concept)]
        is_covered |= ~table[:, is_outside].any(axis=1)
    return float(image_counts[is_covered].sum() / image_counts.sum()) if len(image_counts) else 1.0


def measure_node_accuracy(
    train_set: VectorsByConcept, test_set: VectorsByConcept, image_count: int, parameters: TreeParameters
) -> list[LevelAccuracy]:
    """Return the accuracy of classifying test images into their nodes, per level (Fig. 6).

    `image_count` is the size of the training collection. Levels without test examples are omitted.
    """
    class_groups = list_classifier_classes(
        train_set,
        partition_concepts(compute_concept_statistics(train_set, image_count, parameters.levels), parameters),
        parameters.levels,
    )
    counts = count_combinations(train_set, parameters.levels)
    by_frequency = sorted(counts, key=lambda x: (-counts[x], x))
    accuracies = []
    for level in range(1, parameters.levels + 1):
        groups = [nodes for nodes in class_groups if len(nodes[0]) == level]
        tree_outcomes = [
            is_correct
            for nodes in groups
            for is_correct in _check_predictions(_train_on_nodes(train_set, nodes), nodes, test_set)
        ]
        if tree_outcomes:
            test_nodes = [x for nodes in groups for x in nodes]
            frequent_nodes = [x for x in by_frequency if len(x) == level][:MAX_BASELINE_NODES]
            baseline_outcomes = _check_predictions(
                _train_on_nodes(train_set, tuple(sorted({*test_nodes, *frequent_nodes}))),
                test_nodes,
                test_set,
            )
            accuracies.append(
                LevelAccuracy(
                    level,
                    len(tree_outcomes),
                    _compute_accuracy(tree_outcomes),
                    _compute_accuracy(baseline_outcomes),
                )
            )
    return accuracies


def tune_parameters(
    vectors_by_concept: VectorsByConcept,
    image_count: int,
    set_sizes: Sequence[int] = SET_SIZES,
    subset_sizes: Sequence[int] = SUBSET_SIZES,
) -> TuningResult:
    """Evaluate each K and V, with U = ceil(K / V), and choose with `select_best_trial`.

    Accuracy is cross-validated by image, over the classifiers that have at least two nodes.
    """
    parameter_grid = [TreeParameters(k, ceil(k / v), v) for k in set_sizes for v in subset_sizes if v <= k]
    if not parameter_grid:
        raise ValueError("no value of subset_sizes is at most a value of set_sizes")
    statistics = compute_concept_statistics(vectors_by_concept, image_count, parameter_grid[0].levels)
    keys = np.unique(np.concatenate([np.zeros(0, np.int64), *(m.keys for m in vectors_by_concept.values())]))
    keys = np.random.default_rng(0).permutation(keys)[:MAX_TUNING_IMAGES]
    folds = [
        (
            _filter_by_keys(vectors_by_concept, np.setdiff1d(keys, test_keys)),
            _filter_by_keys(vectors_by_concept, test_keys),
        )
        for test_keys in np.array_split(keys, FOLD_COUNT)
    ]

    @cache
    def cross_validate(nodes: tuple[Combination, ...]) -> list[bool]:
        outcomes = []
        for train_set, test_set in folds:
            examples = sample_node_examples(train_set, nodes)
            if len(examples) > 1:
                outcomes += _check_predictions(train_classifier(examples), nodes, test_set)
        return outcomes

    trials = []
    for parameters in parameter_grid:
        sets = partition_concepts(statistics, parameters)
        outcomes = [
            is_correct
            for nodes in list_classifier_classes(vectors_by_concept, sets, parameters.levels)
            for is_correct in cross_validate(nodes)
        ]
        trials.append(
            TuningTrial(
                parameters,
                compute_cics(vectors_by_concept, sets),
                _compute_accuracy(outcomes) if outcomes else None,
            )
        )
    best_trial = select_best_trial(trials)
    return TuningResult(best_trial.parameters if best_trial else TreeParameters(), tuple(trials))


def select_best_trial(trials: Sequence[TuningTrial]) -> TuningTrial | None:
    """Return the most accurate trial with near-maximum CICS, or None if no trial has an accuracy.

    Small subsets are easy to classify but give few combinations a node, so a near tie goes to the larger
    V, and then to the smaller K.
    """
    scored_trials = [(trial, trial.accuracy) for trial in trials if trial.accuracy is not None]
    if not scored_trials:
        return None
    min_cics = MIN_RELATIVE_CICS * max(trial.cics for trial, _ in scored_trials)
    eligible_trials = [(trial, accuracy) for trial, accuracy in scored_trials if trial.cics >= min_cics]
    min_accuracy = max(accuracy for _, accuracy in eligible_trials) - ACCURACY_TOLERANCE
    best_trials = [trial for trial, accuracy in eligible_trials if accuracy >= min_accuracy]
    return min(best_trials, key=lambda trial: (-trial.parameters.subset_size, trial.parameters.set_size))


def _train_on_nodes(vectors_by_concept: VectorsByConcept, nodes: tuple[Combination, ...]) -> Classifier:
    with warnings.catch_warnings():
        # With many nodes of one image each, scikit-learn warns that the target may be a regression target.
        warnings.filterwarnings("ignore", "The number of unique classes")
        return train_classifier(sample_node_examples(vectors_by_concept, nodes))


def _check_predictions(
    classifier: Classifier, nodes: Iterable[Combination], test_set: VectorsByConcept
) -> list[bool]:
    """Return, for each test example of each node, whether `classifier` predicts that node."""
    return [
        classify_vector(classifier, vector) == x
        for x in nodes
        if test_set.keys() >= set(x)
        for vector in average_vectors(
            test_set, x, sample_keys(intersect_keys(test_set, x), TEST_EXAMPLES_PER_NODE)
        )
    ]


def _compute_accuracy(outcomes: Sequence[bool]) -> float:
    return sum(outcomes) / len(outcomes)


def _filter_by_keys(vectors_by_concept: VectorsByConcept, keys: Keys) -> VectorsByConcept:
    masks = {
        concept: np.isin(concept_vectors.keys, keys)
        for concept, concept_vectors in vectors_by_concept.items()
    }
    return {
        c: ConceptVectors(concept_vectors.keys[masks[c]], concept_vectors.vectors[masks[c]])
        for c, concept_vectors in vectors_by_concept.items()
    }
