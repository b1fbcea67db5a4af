"""Build the tree from region vectors: the paper's database organisation (Fig. 2)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from segsearch.core.vectors import (
    Combination,
    Vectors,
    VectorsByConcept,
    average_vectors,
    intersect_keys,
    sample_keys,
)
from segsearch.tree.classifiers import list_classifier_classes, sample_node_examples, train_classifier
from segsearch.tree.distances import compute_icv, compute_mean_direction, compute_relative_distance
from segsearch.tree.partitioning import compute_concept_statistics, partition_concepts
from segsearch.tree.sub_nodes import calibrate_split_factor, compute_sub_node_centroids
from segsearch.tree.types import Node, Tree, TreeParameters

NODE_SAMPLE_SIZE = 512
"""Number of images sampled to compute a node's mean, ICV and DNmax."""
MAX_INDEXED_REGIONS_PER_IMAGE = 64
"""Limit on the total size of the nodes that have sub-nodes. The built-in concepts need about a third of it;
hundreds of overlapping custom concepts would need gigabytes. Other nodes are scanned exhaustively."""


def build_concept_tree(
    vectors_by_concept: VectorsByConcept,
    image_count: int,
    parameters: TreeParameters,
    extra_combinations: Sequence[Combination] = (),
) -> Tree:
    """Build a collection's tree deterministically. `image_count` includes images without concepts.

    The tree has a node for each concept, each combination that occurs within a subset, and each of
    `extra_combinations` that occurs.
    """
    region_count = sum(len(concept_vectors.keys) for concept_vectors in vectors_by_concept.values())
    if parameters.split_factor is None:
        parameters = replace(
            parameters, split_factor=calibrate_split_factor(vectors_by_concept, region_count)
        )
    statistics = compute_concept_statistics(vectors_by_concept, image_count, parameters.levels)
    sets = partition_concepts(statistics, parameters)
    class_groups = list_classifier_classes(vectors_by_concept, sets, parameters.levels)

    combinations = {x for nodes in class_groups for x in nodes}
    combinations |= {
        x
        for x in extra_combinations
        if vectors_by_concept.keys() >= set(x) and len(intersect_keys(vectors_by_concept, x))
    }
    centroids = {
        x: compute_sub_node_centroids(vectors_by_concept, x, region_count, parameters)
        for x in _select_indexed_nodes(vectors_by_concept, combinations, image_count)
    }
    nodes = tuple(
        _build_node(vectors_by_concept, x, image_count, statistics.level_weights, centroids.get(x))
        for x in sorted(combinations, key=lambda x: (len(x), x))
    )
    return Tree(
        parameters,
        sets,
        nodes,
        tuple(
            train_classifier(sample_node_examples(vectors_by_concept, classes)) for classes in class_groups
        ),
    )


def _select_indexed_nodes(
    vectors_by_concept: VectorsByConcept, nodes: Iterable[Combination], image_count: int
) -> Iterator[Combination]:
    """Yield the nodes that fit in the budget, from the lowest level and the largest node of each level."""
    sizes = {x: len(x) * len(intersect_keys(vectors_by_concept, x)) for x in nodes}
    remaining_budget = MAX_INDEXED_REGIONS_PER_IMAGE * max(image_count, 100)
    for concepts in sorted(sizes, key=lambda x: (len(x), -sizes[x], x)):
        if sizes[concepts] <= remaining_budget:
            remaining_budget -= sizes[concepts]
            yield concepts


def _build_node(
    vectors_by_concept: VectorsByConcept,
    concepts: Combination,
    image_count: int,
    level_weights: Mapping[int, float],
    centroids: Vectors | None,
) -> Node:
    keys = intersect_keys(vectors_by_concept, concepts)
    vectors = average_vectors(vectors_by_concept, concepts, sample_keys(keys, NODE_SAMPLE_SIZE))
    mean = compute_mean_direction(vectors)
    return Node(
        concepts=concepts,
        images=len(keys),
        # A level that is too deep or too rare to be counted uses the weight of the deepest counted level.
        ecf=level_weights[min(len(concepts), max(level_weights))] * len(keys) / image_count,
        centroids=np.zeros((0, len(concepts) * len(mean)), np.float32) if centroids is None else centroids,
        mean=mean,
        icv=compute_icv(vectors),
        farthest=float(compute_relative_distance(vectors, mean).max()),
    )
