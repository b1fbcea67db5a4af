"""Train the one-vs-one SVM for each level of each subset."""

from collections.abc import Iterable, Mapping
from itertools import combinations

import numpy as np

from segsearch.core.vectors import (
    Combination,
    Vectors,
    VectorsByConcept,
    average_vectors,
    intersect_keys,
    sample_keys,
)
from segsearch.tree.types import Classifier, ConceptSet

EXAMPLES_PER_NODE = 128
MAX_EXAMPLES = 3000
"""Limit per classifier. The kernel matrix is quadratic in the number of examples."""
SVM_PENALTY = 4.0
"""The SVM's C. Unit vectors are close together, so the default of 1 gives too soft a margin."""


def list_classifier_classes(
    vectors_by_concept: VectorsByConcept, sets: Iterable[ConceptSet], levels: int
) -> list[tuple[Combination, ...]]:
    """Return each classifier's classes: the combinations that occur at one level of one subset."""
    class_groups = (
        tuple(x for x in combinations(subset, level) if len(intersect_keys(vectors_by_concept, x)))
        for subset in sorted({subset for concept_set in sets for subset in concept_set.subsets})
        for level in range(1, min(len(subset), levels) + 1)
    )
    return sorted({nodes for nodes in class_groups if nodes})


def sample_node_examples(
    vectors_by_concept: VectorsByConcept, nodes: tuple[Combination, ...]
) -> dict[Combination, Vectors]:
    """Return a bounded sample of each node's `average_vectors`, omitting nodes without images."""
    limit = max(min(EXAMPLES_PER_NODE, MAX_EXAMPLES // len(nodes)), 2)
    keys = {x: sample_keys(intersect_keys(vectors_by_concept, x), limit) for x in nodes}
    return {x: average_vectors(vectors_by_concept, x, keys[x]) for x in nodes if len(keys[x])}


def train_classifier(examples: Mapping[Combination, Vectors]) -> Classifier:
    """Train a linear one-vs-one SVM over the nodes, with balanced class weights."""
    nodes = tuple(examples)
    vectors = np.vstack(list(examples.values()))
    if len(nodes) == 1:
        return Classifier(nodes, np.zeros((0, vectors.shape[1]), np.float32), np.zeros(0, np.float32))
    # Lazy import: it takes a second, and a builder that only assigns images to a tree does not need it.
    from sklearn.svm import SVC

    labels = np.repeat(np.arange(len(nodes)), [len(rows) for rows in examples.values()])
    # One matrix product is much faster than libsvm's linear kernel.
    svm = SVC(kernel="precomputed", C=SVM_PENALTY, class_weight="balanced", random_state=0)
    svm.fit(vectors @ vectors.T, labels)

    # For each class's support vectors, libsvm stores one row of coefficients per other class.
    support_labels = labels[svm.support_]
    class_weights = [
        svm.dual_coef_[:, support_labels == i] @ vectors[svm.support_[support_labels == i]]
        for i in range(len(nodes))
    ]
    weights = np.array(
        [class_weights[i][j - 1] + class_weights[j][i] for i, j in combinations(range(len(nodes)), 2)]
    )
    # With two classes, scikit-learn reverses libsvm's signs.
    sign = -1 if len(nodes) == 2 else 1
    return Classifier(nodes, (sign * weights).astype(np.float32), (sign * svm.intercept_).astype(np.float32))
