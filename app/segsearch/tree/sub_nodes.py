"""Split a node into sub-nodes of similar appearance by hierarchical 2-means (Eq. 13-14)."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf

import numpy as np
from numpy.typing import NDArray

from segsearch.core.vectors import (
    Combination,
    ConceptVectors,
    Vectors,
    VectorsByConcept,
    concatenate_vectors,
    intersect_keys,
    l2_normalise,
    sample_keys,
)
from segsearch.tree.distances import compute_inter_concept_distances, compute_mean_direction
from segsearch.tree.types import TreeParameters

PAPER_SPLIT_FACTOR = 0.7
MIN_SPLIT_FRACTION = 0.005
"""Eq. 14 applies only to a group with more than this fraction of the collection's regions."""
MIN_CLUSTER_SIZE = 12
"""A smaller cluster lies close to its own mean, and so satisfies Eq. 14 by chance."""
TARGET_SUB_NODES = 4
"""The paper reports three to five sub-nodes per concept."""

MIN_SAMPLE_SIZE = 512
SAMPLES_PER_LEAF = 48
MAX_SAMPLE_FLOATS = 2**24


def run_two_means(vectors: Vectors) -> tuple[Vectors, Vectors] | None:
    """Split the unit `vectors` into two clusters, or return None if they are nearly identical.

    Lloyd's algorithm starts from a split along the first principal component, so it needs no seed.
    """
    centred = vectors - vectors.mean(axis=0)
    squared_norms = np.einsum("nd,nd->n", centred, centred)
    if squared_norms.max() < 1e-6:
        return None
    direction = centred[squared_norms.argmax()]
    for _ in range(3):
        direction = l2_normalise((centred @ direction) @ centred)
    in_first = centred @ direction > 0
    for _ in range(6):
        first, second = l2_normalise(np.array([in_first, ~in_first], np.float32) @ vectors)
        in_first, previous = vectors @ (first - second) > 0, in_first
        if (in_first == previous).all():
            break
    return (vectors[in_first], vectors[~in_first]) if in_first.any() and not in_first.all() else None


def compute_split_ratio(first: Vectors, second: Vectors) -> float:
    """Return (ICV(S1) + ICV(S2)) / 2 / ID(S1, S2), the minimum factor at which Eq. 14 accepts the split."""
    (icv_first, distance), (_, icv_second) = compute_inter_concept_distances([first, second])
    return float((icv_first + icv_second) / 2 / distance) if distance else inf


def split_node(
    vectors: Vectors, image_count: int, region_count: int, factor: float, leaf_size: int
) -> Vectors:
    """Return the unit sub-node centroids of a node of `image_count` images, sampled in `vectors`.

    A group is split if it has over 0.5% of all regions and factor * ID(S1, S2) >= the mean ICV of the two
    clusters (Eq. 14), or if it has more than `leaf_size` images.
    """
    images_per_vector = image_count / len(vectors)
    centroids = []
    pending = [vectors]
    while pending:
        group = pending.pop()
        if len(group) * images_per_vector > leaf_size:
            clusters = run_two_means(group)
        else:
            clusters = _try_split_group(group, images_per_vector, region_count)
            if clusters and compute_split_ratio(*clusters) > factor:
                clusters = None
        if clusters:
            pending.extend(clusters)
        else:
            centroids.append(compute_mean_direction(group))
    return np.array(centroids)


def compute_sub_node_centroids(
    vectors_by_concept: VectorsByConcept, concepts: Combination, region_count: int, parameters: TreeParameters
) -> Vectors:
    """Run `split_node` on the concatenated vectors of the images that contain `concepts`.

    The result is empty if there are no such images. If `parameters.split_factor` is None, it is calibrated
    on `vectors_by_concept`.
    """
    keys = intersect_keys(vectors_by_concept, concepts)
    dimensions = sum(vectors_by_concept[concept].vectors.shape[1] for concept in concepts)
    if not len(keys):
        return np.zeros((0, dimensions), np.float32)
    factor = parameters.split_factor
    if factor is None:
        factor = calibrate_split_factor(vectors_by_concept, region_count)
    limit = min(SAMPLES_PER_LEAF * len(keys) // parameters.leaf_size, MAX_SAMPLE_FLOATS // dimensions)
    vectors = concatenate_vectors(
        vectors_by_concept, concepts, sample_keys(keys, max(limit, MIN_SAMPLE_SIZE))
    )
    return split_node(vectors, len(keys), region_count, factor, parameters.leaf_size)


def compute_universal_centroids(concept_vectors: ConceptVectors, parameters: TreeParameters) -> Vectors:
    """Return sub-node centroids for a universal concept, which has no node and is split by size only."""
    return compute_sub_node_centroids(
        {"": concept_vectors}, ("",), len(concept_vectors.keys), replace(parameters, split_factor=0)
    )


def find_nearest_sub_nodes(vectors: Vectors, centroids: NDArray[np.floating]) -> NDArray[np.intp]:
    """Return the index of the nearest centroid for each concatenated row (retrieval step g)."""
    nearest: NDArray[np.intp] = (vectors @ centroids.T).argmax(axis=1)
    return nearest


def calibrate_split_factor(vectors_by_concept: VectorsByConcept, region_count: int) -> float:
    """Return the factor of Eq. 14 that gives closest to `TARGET_SUB_NODES` sub-nodes per concept.

    The paper's 0.7 suits its ResNet-101 features, but the ratio's range differs between models. Ties go to
    the factor nearest to 0.7.
    """
    factors = np.array(sorted(range(0, 1001, 5), key=lambda f: abs(f - 1000 * PAPER_SPLIT_FACTOR))) / 1000
    losses = np.zeros(len(factors))
    for concept, concept_vectors in sorted(vectors_by_concept.items()):
        if len(concept_vectors.keys) > MIN_SPLIT_FRACTION * region_count:
            vectors = concatenate_vectors(
                vectors_by_concept, (concept,), sample_keys(concept_vectors.keys, MIN_SAMPLE_SIZE)
            )
            required_factors = sorted(
                _iter_required_factors(vectors, len(concept_vectors.keys) / len(vectors), region_count)
            )
            sub_node_counts = 1 + np.searchsorted(required_factors, factors, side="right")
            losses += np.log(sub_node_counts / TARGET_SUB_NODES) ** 2
    return float(factors[losses.argmin()])


def _iter_required_factors(vectors: Vectors, images_per_vector: float, region_count: int) -> Iterator[float]:
    """Yield, for each possible split, the minimum factor that accepts it and all its ancestors."""
    pending = [(vectors, 0.0)]
    while pending:
        group, parent_factor = pending.pop()
        if clusters := _try_split_group(group, images_per_vector, region_count):
            required_factor = max(parent_factor, compute_split_ratio(*clusters))
            yield required_factor
            pending.extend((cluster, required_factor) for cluster in clusters)


def _try_split_group(
    group: Vectors, images_per_vector: float, region_count: int
) -> tuple[Vectors, Vectors] | None:
    """Split `group` in two, or return None if it or either cluster is too small for Eq. 14."""
    if (
        len(group) * images_per_vector <= MIN_SPLIT_FRACTION * region_count
        or len(group) < 2 * MIN_CLUSTER_SIZE
    ):
        return None
    clusters = run_two_means(group)
    return clusters if clusters and min(map(len, clusters)) >= MIN_CLUSTER_SIZE else None
