from collections import Counter
from itertools import combinations
from math import log

import numpy as np
import pytest

from segsearch.tree import cooccurrence
from segsearch.tree.cooccurrence import (
    MIN_LEVEL_WEIGHT,
    compute_acf,
    compute_ecf,
    compute_level_weights,
    count_combinations,
)
from tests.tree.synthetic import make_collection, make_combination_table, make_random_images

IMAGES = ["abc", "ab", "ab", "a", "a", "b", "c", "c", "c", ""]
COUNTS = make_combination_table(a=5, b=4, c=4, ab=3, ac=1, bc=1, abc=1)


def test_count_combinations_counts_every_occurring_combination():
    assert count_combinations(make_collection(IMAGES), levels=4) == COUNTS


@pytest.mark.parametrize("seed", range(12))
def test_count_combinations_matches_brute_force(seed):
    images = make_random_images(np.random.default_rng(seed), concept_count=2 * seed, image_count=40)
    levels, min_count = 1 + seed % 5, 1 + seed % 3
    expected = Counter(x for concepts in images for n in range(levels) for x in combinations(concepts, n + 1))
    assert count_combinations(make_collection(images), levels, min_count) == {
        x: count for x, count in expected.items() if count >= min_count
    }


def test_count_combinations_keeps_all_pairs_and_most_frequent_long_ones(monkeypatch):
    vectors_by_concept = make_collection(make_random_images(np.random.default_rng(0), 14, image_count=60))
    all_counts = count_combinations(vectors_by_concept, levels=4)
    monkeypatch.setattr(cooccurrence, "MAX_COUNTED_COMBINATIONS", 200)

    counts = count_combinations(vectors_by_concept, levels=4)

    long_counts = [count for x, count in counts.items() if len(x) > 2]
    assert 0 < len(long_counts) <= 200 < sum(len(x) > 2 for x in all_counts)
    assert counts == {x: count for x, count in all_counts.items() if len(x) <= 2 or count >= min(long_counts)}


def test_count_combinations_is_bounded_for_500_concepts_in_every_image():
    vectors = make_collection(["a"] * 2)["a"]
    counts = count_combinations({f"concept {n}": vectors for n in range(500)}, levels=4)
    assert len(counts) == 500 + 500 * 499 // 2


def test_acf_is_fraction_of_all_images():
    assert compute_acf(COUNTS, 10)[("a", "b")] == 0.3


def test_ecf_weights_levels_by_rarity_relative_to_lower_levels():
    # The levels' average counts are 13/3, 5/3 and 1.
    ecf = compute_ecf(COUNTS, 10)
    assert ecf[("a",)] == 0.5
    assert ecf[("a", "b")] == pytest.approx(log(13 / 5) * 0.3)
    assert ecf[("a", "b", "c")] == pytest.approx(log((13 / 3 + 5 / 3) / 2) * 0.1)


def test_level_weight_is_clamped_when_pairs_exceed_average_count():
    assert compute_level_weights(make_combination_table(a=9, b=9, c=1, ab=9)) == {1: 1.0, 2: MIN_LEVEL_WEIGHT}
