import pytest

from segsearch_workers.evaluation.metrics import (
    ConceptScores,
    RankingScores,
    compute_average_precision,
    compute_precision,
    score_concepts,
    score_rankings,
)
from tests.evaluation.dataset_fixtures import make_ground_truth


def parse_relevance(relevance_labels):
    return [label == "+" for label in relevance_labels]


@pytest.mark.parametrize(
    ("relevance_labels", "depth", "expected"),
    [
        ("+-+--+", 10, (1 / 1 + 2 / 3 + 3 / 6) / 3),
        ("+-+--+", 5, (1 / 1 + 2 / 3) / 2),
        ("---+", 4, 1 / 4),
        ("+---", 4, 1),
        ("---+", 3, 0),
        ("", 10, 0),
    ],
)
def test_average_precision_is_mean_precision_at_relevant_ranks(relevance_labels, depth, expected):
    assert compute_average_precision(parse_relevance(relevance_labels), depth) == pytest.approx(expected)


def test_precision_counts_missing_results_as_irrelevant():
    assert compute_precision(parse_relevance("++-"), 10) == 0.2


def test_score_rankings_weights_queries_equally():
    scores = score_rankings([parse_relevance("++++"), parse_relevance("-+--")], depth=4)
    assert scores == RankingScores(queries=2, map=(1 + 1 / 2) / 2, precision=(1 + 1 / 4) / 2)


def test_score_rankings_returns_none_without_queries():
    assert score_rankings([], 10) is None


def test_score_concepts_micro_averages_over_images():
    proposals = [
        ({"cat", "dog", "cow"}, make_ground_truth(1, "cat")),
        ({"horse"}, make_ground_truth(2, "horse person")),
    ]
    assert score_concepts(proposals) == ConceptScores(precision=2 / 4, recall=2 / 3)


def test_score_concepts_ignores_difficult_concepts():
    ground_truth = make_ground_truth(1, "cat", difficult="chair")
    assert score_concepts([({"cat", "chair"}, ground_truth), ({"cat"}, ground_truth)]) == ConceptScores(1, 1)


def test_score_concepts_precision_is_none_without_proposals():
    assert score_concepts([(set(), make_ground_truth(1, "cat"))]) == ConceptScores(precision=None, recall=0)
