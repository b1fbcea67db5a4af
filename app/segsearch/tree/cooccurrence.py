"""Concept co-occurrence statistics: ACF, level weights and ECF (Eq. 1-4)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import log
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from segsearch.core.vectors import Combination, VectorsByConcept

Frequencies = Mapping[Combination, float]

MIN_LEVEL_WEIGHT = 0.01
"""Lower bound for Eq. 3, which is zero or negative if long combinations are as frequent as short ones."""
MAX_COUNTED_COMBINATIONS = 100_000
"""Limit on the counted combinations of three or more concepts. 500 concepts can have billions."""


def count_concept_sets(vectors_by_concept: VectorsByConcept) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """Return the distinct concept sets of the images, and the image count of each.

    The table has one row per set and one column per concept, sorted by name.
    """
    columns = [vectors_by_concept[concept].keys for concept in sorted(vectors_by_concept)]
    if not columns:
        return np.zeros((0, 0), np.bool_), np.zeros(0, np.int64)
    keys = np.unique(np.concatenate(columns))
    bits = np.zeros((len(keys), (len(columns) + 7) // 8), np.uint8)
    for column, concept_keys in enumerate(columns):
        bits[keys.searchsorted(concept_keys), column // 8] |= 128 >> column % 8
    # Sorting rows viewed as scalars is many times faster than `np.unique(axis=0)`.
    _, first_indexes, image_counts = np.unique(
        bits.view(f"V{bits.shape[1]}"), return_index=True, return_counts=True
    )
    return np.unpackbits(bits[first_indexes], axis=1, count=len(columns)).view(np.bool_), image_counts


def count_combinations(
    vectors_by_concept: VectorsByConcept, levels: int, min_count: int = 1
) -> dict[Combination, int]:
    """Count the images that contain each combination of up to `levels` concepts (b in Eq. 1).

    A combination with fewer than `min_count` images is pruned, together with all its extensions. For
    three or more concepts, that threshold doubles until at most `MAX_COUNTED_COMBINATIONS` remain.
    """
    names = sorted(vectors_by_concept)

    def iter_extensions(
        prefix: Combination, table: NDArray[np.bool_], image_counts: NDArray[np.int64]
    ) -> Iterator[tuple[Combination, int]]:
        # `table` has the rows that contain `prefix` and the columns that follow it.
        totals = np.einsum("r,rc->c", image_counts, table)
        for column in np.flatnonzero(totals >= (min_count if len(prefix) < 2 else min_long_count)).tolist():
            combination = (*prefix, names[column - table.shape[1]])
            yield combination, int(totals[column])
            if len(combination) < levels and (not prefix or totals[column] >= min_long_count):
                rows = np.flatnonzero(table[:, column])
                yield from iter_extensions(combination, table[rows, column + 1 :], image_counts[rows])

    concept_sets = count_concept_sets(vectors_by_concept)
    min_long_count = min_count = max(min_count, 1)
    while True:
        counts, long_count = {}, 0
        for combination, count in iter_extensions((), *concept_sets):
            counts[combination] = count
            long_count += len(combination) > 2
            if long_count > MAX_COUNTED_COMBINATIONS:
                break
        else:
            return counts
        min_long_count *= 2


def compute_acf(counts: Mapping[Combination, int], image_count: int) -> dict[Combination, float]:
    """Return ACF(x) = b / P, the fraction of all images that contain x (Eq. 1)."""
    return {combination: count / image_count for combination, count in counts.items()}


def compute_level_averages(frequencies: Iterable[tuple[Combination, float]]) -> dict[int, float]:
    """Return the mean frequency of the combinations that occur at each level (Eq. 4)."""
    by_level = defaultdict(list)
    for combination, frequency in frequencies:
        by_level[len(combination)].append(frequency)
    return {level: fmean(values) for level, values in sorted(by_level.items())}


def compute_level_weights(counts: Mapping[Combination, int]) -> dict[int, float]:
    """Return a_1 = 1 and a_n = ln(mean over m < n of ACFavg_m / ACFavg_n) (Eq. 3). P cancels out."""
    averages = compute_level_averages(counts.items())
    return {
        n: max(log(fmean(averages[m] for m in range(1, n)) / averages[n]), MIN_LEVEL_WEIGHT) if n > 1 else 1.0
        for n in averages
    }


def compute_ecf(counts: Mapping[Combination, int], image_count: int) -> dict[Combination, float]:
    """Return ECF(x) = a_n * ACF(x), which compensates for the rarity of long combinations (Eq. 2)."""
    weights = compute_level_weights(counts)
    return {x: weights[len(x)] * acf for x, acf in compute_acf(counts, image_count).items()}
