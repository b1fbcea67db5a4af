import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segsearch.core.linear_classifier import train_linear_classifier
from segsearch.core.vectors import l2_normalise, quantise_vector

AXES = np.eye(64, dtype=np.float32)


def sample_cluster(centre, count, rng, noise=0.1):
    return l2_normalise(centre + noise * rng.normal(size=(count, 64)))


def compute_match_fraction(classifier, vectors):
    return len(classifier.find_matches(np.array([quantise_vector(vector) for vector in vectors]))) / len(
        vectors
    )


@pytest.mark.parametrize("shared_weight", [0, 1.5], ids=["mixed collection", "all much alike"])
def test_five_examples_separate_concept_from_collection(shared_weight):
    rng = np.random.default_rng(0)
    positives, *negatives = (sample_cluster(shared_weight * AXES[0] + axis, 50, rng) for axis in AXES[1:9])

    classifier = train_linear_classifier(list(positives[:5, None]), [], np.vstack([positives, *negatives]))

    assert compute_match_fraction(classifier, positives[5:]) > 0.95
    assert compute_match_fraction(classifier, np.vstack(negatives)) < 0.05


@pytest.mark.parametrize("stored_count", [5, 200])
def test_classifier_trains_on_single_category_collection(stored_count):
    positives = sample_cluster(AXES[0], 300, np.random.default_rng(0))
    assert (
        compute_match_fraction(
            train_linear_classifier(list(positives[:5, None]), [], positives[5 : 5 + stored_count]),
            positives[205:],
        )
        > 0.9
    )


@given(seed=st.integers(0, 1000), positive_count=st.integers(1, 12), negative_count=st.integers(0, 12))
def test_classifier_labels_all_training_examples_correctly(seed, positive_count, negative_count):
    rows = sample_cluster(AXES[0], positive_count + negative_count, np.random.default_rng(seed))

    classifier = train_linear_classifier(
        list(rows[:positive_count, None]), list(rows[positive_count:, None]), rows[:0]
    )

    assert [row for row, _ in classifier.find_matches(np.array([quantise_vector(row) for row in rows]))] == [
        *range(positive_count)
    ]


def test_classifier_without_examples_matches_nothing():
    assert compute_match_fraction(train_linear_classifier([], [], AXES), AXES) == 0
