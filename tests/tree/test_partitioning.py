from itertools import combinations
from math import ceil

import numpy as np
import pytest

from segsearch.tree.cooccurrence import compute_ecf, count_combinations
from segsearch.tree.partitioning import (
    compute_affinity,
    compute_attraction,
    compute_average_distance,
    compute_cumulative_ecf,
    form_sets,
    form_subsets,
    select_carried_over_concepts,
)
from tests.tree.synthetic import make_collection, make_combination_table, make_random_images


def format_sets(sets):
    return ["".join(concepts) for concepts in sets]


def test_attraction_sums_ecf_of_one_non_member_with_members():
    ecf = make_combination_table(a=9, c=9, ab=9, ac=1, bc=2, abc=4, ad=8, cd=16, acd=32)
    assert compute_attraction(ecf, {"a", "b"}) == {"c": 7, "d": 8}


def test_affinity_is_mean_of_level_means():
    assert compute_affinity(make_combination_table(a=99, ab=1, ac=3, abc=6)) == (2 + 6) / 2


def test_concept_is_carried_over_if_it_reaches_pool_affinity():
    ecf = make_combination_table(xy=2, ax=1, ay=3, bx=1, ab=9, dx=9)
    assert select_carried_over_concepts(ecf, {"a", "b", "c"}, pool={"x", "y"}) == {"a"}


def test_form_sets_starts_from_highest_ecf_and_carries_concept_over():
    ecf = make_combination_table(a=5, b=4, c=3, d=2, e=2, ab=6, ac=2, bc=2, ad=3, de=1)
    # The attraction of c is 2 + 2 and that of d is 3. Then a is carried over: ECF(ad) = 3 >= ECF(de) = 1.
    assert format_sets(form_sets(ecf, 3)) == ["abc", "ade"]


def test_undersized_pool_draws_from_all_previous_sets():
    ecf = make_combination_table(a=9, b=8, c=7, d=6, e=1, ab=5, cd=4, ae=1)
    # Only the first set contains a concept that co-occurs with e.
    assert format_sets(form_sets(ecf, 2)) == ["ab", "cd", "ae"]


def test_form_sets_breaks_ties_by_name():
    assert format_sets(form_sets(make_combination_table(e=1, d=1, c=1, b=1, a=1), 2)) == ["ab", "cd", "e"]


def test_carried_over_concepts_fill_at_most_half_of_set():
    frequent, rare = "abcd", "efghij"
    ecf = {(c,): 9 for c in frequent} | {(c,): 1 for c in rare} | dict.fromkeys(combinations(frequent, 2), 8)
    ecf |= {(p, r): 1 for p in frequent for r in rare}
    assert format_sets(form_sets(ecf, 4)) == ["abcd", "abef", "abgh", "abij"]


@pytest.mark.parametrize("seed", range(40))
def test_form_sets_covers_all_concepts_for_any_set_size(seed):
    rng = np.random.default_rng(seed)
    images = make_random_images(rng, rng.integers(1, 17), rng.integers(1, 30), density=rng.random() / 2)
    ecf = compute_ecf(count_combinations(make_collection(images), 3), len(images))
    set_size = 1 + seed % 13
    sets = form_sets(ecf, set_size)
    covered = set()
    for concepts in sets:
        assert set(concepts) - covered
        covered |= set(concepts)
    assert covered == set("".join(images))
    assert all(len(concepts) == set_size for concepts in sets[:-1])
    assert all(len(concepts) <= set_size for concepts in sets)
    assert len(sets) <= ceil(2 * len(covered) / set_size)


ABCD = tuple("abcd")
GROUPS = np.array([[1, 1, 1, 0], [0, 1, 1, 1]], bool)
DISTANCES = np.array([[9, 1, 2, 4], [1, 9, 3, 5], [2, 3, 9, 1], [4, 5, 1, 9]], np.float32)


def format_subsets(subsets):
    return ["".join(subset) for subset in subsets]


def test_cecf_sums_combinations_within_group():
    ecf = make_combination_table(a=99, ab=1, bc=2, abc=4, cd=8, az=99)
    assert compute_cumulative_ecf(GROUPS, ABCD, ecf).tolist() == [7, 10]


def test_cid_averages_pairs_within_group():
    assert compute_average_distance(GROUPS, DISTANCES).tolist() == [(1 + 2 + 3) / 3, (3 + 5 + 1) / 3]


def test_most_distant_concepts_share_subset():
    assert format_subsets(form_subsets(ABCD, {}, DISTANCES, 2)) == ["bd", "ac"]


def test_form_subsets_is_invariant_to_ecf_scale():
    # Alpha is 0.8 for ab and 0.6 for ad; beta is 1 and 4 over sqrt(56). So 2 * gamma is 0.93 and 1.13.
    for scale in 1e-6, 1e6:
        ecf = make_combination_table(ab=4 * scale, ad=3 * scale)
        assert format_subsets(form_subsets(ABCD, ecf, DISTANCES, 2)) == ["ad", "bc"]


def test_form_subsets_breaks_ties_by_name():
    assert format_subsets(form_subsets(tuple("abcdefg"), {}, np.full((7, 7), 0.7), 3)) == ["abc", "def", "g"]


@pytest.mark.parametrize(("k", "v"), [(1, 4), (4, 1), (4, 4), (12, 4), (14, 3), (12, 6), (16, 8), (20, 6)])
def test_subsets_partition_their_set(k, v):
    rng = np.random.default_rng(k)
    concepts = tuple("abcdefghijklmnopqrst"[:k])
    ecf = {pair: rng.random() for pair in combinations(concepts, 2)}
    subsets = form_subsets(concepts, ecf, rng.random((k, k)), v)
    assert sorted(concept for subset in subsets for concept in subset) == list(concepts)
    assert len(subsets) == ceil(k / v)
    assert all(len(subset) == v for subset in subsets[:-1])
