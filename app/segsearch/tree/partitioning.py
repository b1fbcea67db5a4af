"""Partition a collection's concepts into sets and subsets.

A set groups concepts that co-occur (Table 2, Eq. 5-8). A subset groups those of a set that are visually
dissimilar, and has one classifier per level (Table 3, Eq. 9-10).
"""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass
from heapq import nlargest
from itertools import combinations
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from segsearch.core.vectors import Combination, VectorsByConcept, average_vectors, sample_keys
from segsearch.tree.cooccurrence import (
    Frequencies,
    compute_ecf,
    compute_level_averages,
    compute_level_weights,
    count_combinations,
)
from segsearch.tree.distances import compute_inter_concept_distances
from segsearch.tree.types import ConceptSet, TreeParameters

REGIONS_PER_MIN_COUNT = 100_000
"""The minimum image count of a combination increases by 1 per this many regions. Otherwise, images with
many concepts produce millions of combinations that occur once or twice."""
MAX_PAIRS, MAX_LONG_COMBINATIONS = 10_000, 4000
"""Set formation uses this many pairs and longer combinations, those with the highest ECF. 140 concepts
have fewer pairs."""
DISTANCE_SAMPLE_SIZE = 128

Groups = NDArray[np.bool_]
"""One row per group and one column per concept of the set."""
Scores = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class ConceptStatistics:
    """The inputs of set and subset formation that are independent of K, U and V."""

    concepts: Combination
    level_weights: Mapping[int, float]
    ecf: Frequencies
    distances: NDArray[np.float32]


def compute_concept_statistics(
    vectors_by_concept: VectorsByConcept, image_count: int, levels: int
) -> ConceptStatistics:
    """Compute ECF (Eq. 2) and inter-concept distances (Eq. 11) for the concepts that occur."""
    concepts = tuple(
        sorted(c for c, concept_vectors in vectors_by_concept.items() if len(concept_vectors.keys))
    )
    concept_counts: dict[Combination, int] = {(c,): len(vectors_by_concept[c].keys) for c in concepts}
    counts = concept_counts | count_combinations(
        vectors_by_concept, levels, 1 + sum(concept_counts.values()) // REGIONS_PER_MIN_COUNT
    )
    ecf = compute_ecf(counts, image_count)
    pairs = set(nlargest(MAX_PAIRS, (x for x in ecf if len(x) == 2), key=ecf.__getitem__))
    retained_combinations: list[Combination] = [x for x in ecf if len(x) == 1 or x in pairs]
    retained_combinations += nlargest(
        MAX_LONG_COMBINATIONS, (x for x in ecf if len(x) > 2), key=ecf.__getitem__
    )
    samples = [
        average_vectors(
            vectors_by_concept, (c,), sample_keys(vectors_by_concept[c].keys, DISTANCE_SAMPLE_SIZE)
        )
        for c in concepts
    ]
    return ConceptStatistics(
        concepts,
        compute_level_weights(counts),
        {x: ecf[x] for x in retained_combinations},
        compute_inter_concept_distances(samples),
    )


def partition_concepts(statistics: ConceptStatistics, parameters: TreeParameters) -> tuple[ConceptSet, ...]:
    """Form the sets (Table 2), then the subsets of each set (Table 3)."""
    sets = []
    for concepts in form_sets(statistics.ecf, parameters.set_size):
        indexes = [statistics.concepts.index(concept) for concept in concepts]
        distances = statistics.distances[np.ix_(indexes, indexes)]
        sets.append(
            ConceptSet(concepts, form_subsets(concepts, statistics.ecf, distances, parameters.subset_size))
        )
    return tuple(sets)


def form_sets(ecf: Frequencies, set_size: int) -> list[Combination]:
    """Return overlapping sets of K concepts that cover level 1. The last may be smaller (Table 2).

    The paper's loop can produce the same set indefinitely. Here every set includes an unassigned concept,
    which guarantees termination. At least half of each set is unassigned concepts while any remain, so
    there are at most about 2N / K sets.
    """
    unassigned = {x[0] for x in ecf if len(x) == 1}
    pool = set(unassigned)
    sets: list[Combination] = []
    while unassigned:
        for previous_set in reversed(sets):
            pool |= select_carried_over_concepts(ecf, set(previous_set) - pool, pool)
            if len(pool) >= set_size:
                break
        members = _grow_set(filter_combinations(ecf, pool), pool, unassigned, set_size)
        sets.append(tuple(sorted(members)))
        pool -= members
        unassigned -= members
    return sets


def filter_combinations(ecf: Frequencies, concepts: set[str]) -> dict[Combination, float]:
    """Return the entries of `ecf` whose combination is a subset of `concepts`."""
    return {x: value for x, value in ecf.items() if concepts.issuperset(x)}


def compute_attraction(ecf: Frequencies, members: set[str]) -> dict[str, float]:
    """Return R_i, the total ECF of the combinations of each non-member i with `members` (Eq. 5)."""
    return {
        concept: sum(extensions.values()) for concept, extensions in _group_extensions(ecf, members).items()
    }


def compute_affinity(ecf: Frequencies) -> float:
    """Return the mean, over levels 2 and above, of each level's mean ECF: P in Eq. 7, lambda in Eq. 8."""
    averages = [average for level, average in compute_level_averages(ecf.items()).items() if level > 1]
    return fmean(averages) if averages else 0.0


def select_carried_over_concepts(ecf: Frequencies, previous_set: Set[str], pool: set[str]) -> set[str]:
    """Return the concepts of `previous_set` whose affinity with `pool` satisfies P_j >= lambda (Eq. 6).

    Lambda is the pool's own affinity. A concept that never co-occurs with `pool` is excluded even if
    lambda is 0.
    """
    threshold = compute_affinity(filter_combinations(ecf, pool))
    return {
        c
        for c, extensions in _group_extensions(ecf, pool).items()
        if c in previous_set and compute_affinity(extensions) >= threshold
    }


def _group_extensions(ecf: Frequencies, members: set[str]) -> dict[str, dict[Combination, float]]:
    """Return, for each non-member, the combinations that consist of it and `members` only."""
    extensions: dict[str, dict[Combination, float]] = defaultdict(dict)
    for combination, value in ecf.items():
        if not members.isdisjoint(combination):
            non_members = [concept for concept in combination if concept not in members]
            if len(non_members) == 1:
                extensions[non_members[0]][combination] = value
    return extensions


def _grow_set(ecf: Frequencies, pool: set[str], unassigned: set[str], size: int) -> set[str]:
    """Start from the combination with the highest ECF, and add concepts by highest R (steps 5 to 8)."""
    if len(pool) <= size:
        return set(pool)
    assigned = pool - unassigned
    seeds = (x for x in ecf if len(x) <= size and len(assigned.intersection(x)) <= min(size // 2, len(x) - 1))
    members = set(min(seeds, key=lambda x: (-ecf[x], x)))
    while len(members) < size:
        requires_unassigned = len(members & assigned) >= size // 2 and not unassigned <= members
        attraction = compute_attraction(ecf, members)
        candidates = (unassigned if requires_unassigned else pool) - members
        members.add(min((-attraction.get(concept, 0.0), concept) for concept in candidates)[1])
    return members


def form_subsets(
    concepts: Combination, ecf: Frequencies, distances: NDArray[np.float32], subset_size: int
) -> tuple[Combination, ...]:
    """Partition a set into groups of V, greedily by gamma = (alpha + beta) / 2 (Table 3).

    Alpha is CECF and beta is CIDavg, each divided by its L2 norm over all groups. A group that overlaps a
    higher-scoring one is skipped, and the remaining concepts form the last subset. `distances` is the
    matrix of Eq. 11, in the order of `concepts`.
    """
    if len(concepts) <= subset_size:
        return (concepts,)
    group_indexes = np.array(list(combinations(range(len(concepts)), subset_size)))
    groups = np.zeros((len(group_indexes), len(concepts)), np.bool_, order="F")
    np.put_along_axis(groups, group_indexes, True, axis=1)
    alpha = _normalise_scores(compute_cumulative_ecf(groups, concepts, ecf))
    beta = _normalise_scores(compute_average_distance(groups, distances))
    # Round so that equivalent groups tie exactly. Ties are broken by name.
    gamma = np.round((alpha + beta) / 2, 12)

    subsets = []
    remaining = list(concepts)
    while len(remaining) > subset_size:
        best_group = group_indexes[gamma.argmax()]
        subsets.append(tuple(concepts[i] for i in best_group))
        remaining = [concept for concept in remaining if concept not in subsets[-1]]
        gamma[groups[:, best_group].any(axis=1)] = -np.inf
    return (*subsets, tuple(remaining))


def compute_cumulative_ecf(groups: Groups, concepts: Combination, ecf: Frequencies) -> Scores:
    """Return CECF, the total ECF of the combinations of two or more concepts in each group (Eq. 9)."""
    totals = np.zeros(len(groups))
    for combination, value in filter_combinations(ecf, set(concepts)).items():
        if len(combination) > 1:
            totals[groups[:, [concepts.index(c) for c in combination]].all(axis=1)] += value
    return totals


def compute_average_distance(groups: Groups, distances: NDArray[np.float32]) -> Scores:
    """Return CIDavg, the mean inter-concept distance over the pairs in each group (Eq. 10)."""
    sizes = groups.sum(axis=1)
    totals = (groups @ np.triu(distances, 1).astype(np.float64) * groups).sum(axis=1)
    averages: Scores = totals / np.maximum(sizes * (sizes - 1) / 2, 1)
    return averages


def _normalise_scores(scores: Scores) -> Scores:
    return scores / (float(np.linalg.norm(scores)) or 1.0)
