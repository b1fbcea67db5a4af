"""Select candidate concepts for a query image: steps (c) to (f) of the paper's retrieval process."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from segsearch.core.types import Region
from segsearch.core.vectors import Combination, Vectors
from segsearch.tree.distances import compute_mean_direction, compute_relative_distance
from segsearch.tree.types import Classifier, Node, Tree

OVERRIDE_CONFIDENCE_THRESHOLD = 0.6
"""The tree can override the segmenter only for regions with a lower confidence than this."""
MIN_OVERRIDE_IMAGE_COUNT = 50
"""A node with fewer images represents its concept too poorly to override the segmenter."""
MAX_COMBINED_REGIONS = 5
"""Number of highest-confidence regions whose combinations are classified at levels 2 and above."""
QUANTISATION_TOLERANCE = 2e-3
"""Tolerance on squared distances, because node statistics use 8-bit vectors and queries are exact."""


def classify_vector(classifier: Classifier, vector: Vectors) -> Combination:
    """Return the node with the most one-vs-one votes, or the first in a tie (step c)."""
    first, second = _get_pair_indexes(len(classifier.nodes))
    votes = np.where(classifier.weights @ vector + classifier.biases > 0, first, second)
    return classifier.nodes[np.bincount(votes, minlength=1).argmax()]


def is_eliminated(node: Node, distance: float) -> bool:
    """Return whether DN(query, mean) > (ICV + DNmax) / 2, which eliminates `node` (Eq. 15, step d)."""
    return distance**2 > ((node.icv + node.farthest) / 2) ** 2 + QUANTISATION_TOLERANCE


def find_matching_nodes(tree: Tree | None, regions: Sequence[Region]) -> list[Combination]:
    """Return the nodes that a subset's classifier predicts and Eq. 15 retains (steps c and d).

    Every classifier predicts a node even for an unrelated query, and Eq. 15 accepts many of those. A
    prediction therefore counts only if it agrees with the segmenter's labels, or is the nearest prediction
    for one region. `regions` is sorted by descending confidence, and the nodes keep that order within each
    level.
    """
    if tree is None or not tree.nodes:
        return []
    matching_nodes: list[Combination] = []
    for region in regions:
        if _matches_node(tree, (region.concept,), region.vector):
            matching_nodes.append((region.concept,))
        if nearest := next(_iter_nearest_nodes(tree, region.vector), None):
            matching_nodes.append(nearest)
    for level in range(2, min(tree.shape.levels, MAX_COMBINED_REGIONS) + 1):
        for group in combinations(regions[:MAX_COMBINED_REGIONS], level):
            concepts = tuple(sorted(region.concept for region in group))
            if concepts in tree.classifiers_by_node:
                vector = compute_mean_direction(np.array([region.vector for region in group]))
                if _matches_node(tree, concepts, vector):
                    matching_nodes.append(concepts)
    return list(dict.fromkeys(matching_nodes))


def select_candidates(
    tree: Tree | None, regions: Sequence[Region], matching_nodes: Sequence[Combination]
) -> list[Region]:
    """Return `regions` without the low-confidence ones that the tree overrides (step e)."""
    if tree is None:
        return list(regions)
    supported_concepts = {concept for node in matching_nodes for concept in node}

    def is_overridden(region: Region) -> bool:
        node = tree.nodes_by_concepts.get((region.concept,))
        has_enough_images = node is not None and node.images >= MIN_OVERRIDE_IMAGE_COUNT
        return (
            has_enough_images
            and region.confidence < OVERRIDE_CONFIDENCE_THRESHOLD
            and region.concept not in supported_concepts
        )

    return [region for region in regions if not is_overridden(region)]


def rank_supplementary_concepts(
    selected_concepts: Sequence[str], counts: Mapping[Combination, int]
) -> list[tuple[str, float]]:
    """Rank the other concepts by descending total ECF in pairs with `selected_concepts` (step f).

    The score is that total divided by its upper bound, which cancels the level weight and P. It equals the
    fraction of the selected concepts' regions whose image contains the other concept. If
    `selected_concepts` is empty, the score is the concept's own ECF as a fraction of the highest.
    """
    selected = set(selected_concepts)
    totals: Counter[str] = Counter()
    for combination, count in counts.items():
        unselected = [concept for concept in combination if concept not in selected]
        if count and len(unselected) == 1 and len(combination) == (2 if selected else 1):
            totals[unselected[0]] += count
    max_total = max([sum(counts.get((concept,), 0) for concept in selected), *totals.values()])
    return [(c, totals[c] / max_total) for c in sorted(totals, key=lambda c: (-totals[c], c))]


def _matches_node(tree: Tree, concepts: Combination, vector: Vectors) -> bool:
    node = tree.nodes_by_concepts.get(concepts)
    if node is None or is_eliminated(node, float(compute_relative_distance(vector, node.mean))):
        return False
    return _is_predicted(tree, concepts, vector)


def _iter_nearest_nodes(tree: Tree, vector: Vectors) -> Iterator[Combination]:
    """Yield the matching level-1 nodes lazily, nearest first, so that few classifiers run for the first."""
    distances = compute_relative_distance(tree.concept_means, vector)
    for row in distances.argsort(kind="stable").tolist():
        node = tree.nodes[row]
        if not is_eliminated(node, distances.item(row)) and _is_predicted(tree, node.concepts, vector):
            yield node.concepts


def _is_predicted(tree: Tree, concepts: Combination, vector: Vectors) -> bool:
    return any(
        classify_vector(classifier, vector) == concepts for classifier in tree.classifiers_by_node[concepts]
    )


@cache
def _get_pair_indexes(node_count: int) -> tuple[NDArray[np.intp], ...]:
    return np.triu_indices(node_count, 1)
