import json
from dataclasses import replace

import pytest

from segsearch.cli.evaluate import evaluate
from segsearch.core.types import Region
from segsearch.errors import InvalidRequest
from segsearch_workers.datasets.voc import VocObject
from segsearch_workers.evaluation.regions import (
    ConceptCounts,
    InstanceScores,
    count_concept_predictions,
    score_instances,
)
from tests.evaluation.dataset_fixtures import (
    MODEL,
    list_keys,
    make_ground_truth,
    write_lines,
    write_mask_dataset,
    write_voc_dataset,
)


def make_region(concept, x0, x1):
    return Region(concept, 1, 0, (x0, 0, x1, 10), None)


def make_voc_object(concept, x0, x1, difficult=False):
    return VocObject(concept, difficult, (x0, 0, x1, 10))


def test_instance_scores_match_worked_example():
    merged = (
        [make_region("dog", 0, 20)],
        [make_voc_object("dog", 0, 12), make_voc_object("dog", 8, 20), make_voc_object("dog", 50, 60, True)],
    )
    fragmented = [make_region("horse", 0, 7), make_region("horse", 7, 10)], [make_voc_object("horse", 0, 10)]
    misclassified = [make_region("cow", 0, 10)], [make_voc_object("horse", 0, 10)]
    intact = [make_region("cat", 0, 10), make_region("cat", 30, 40)], [make_voc_object("cat", 0, 10)]
    assert score_instances([merged, fragmented, misclassified, intact]) == InstanceScores(
        5, 3 / 5, 1 / 2, 1 / 3
    )


def test_proposal_counts_ignore_unlabelled_concepts():
    prominent, tiny = make_ground_truth("a", "cup"), make_ground_truth("b", difficult="cup")
    absent = replace(unknown := make_ground_truth("c"), absent={"cup"})
    proposals = [{"cup"}] * 4 + [set()] * 3
    ground_truths = [prominent, tiny, absent, unknown, prominent, prominent, tiny]
    assert count_concept_predictions("cup", proposals, ground_truths) == ConceptCounts(
        "cup", correct_count=2, predicted_count=3, recalled_count=1, prominent_count=3
    )


def test_voc_dataset_reports_concepts_and_instances(tmp_path, capsys):
    evaluate(write_voc_dataset(tmp_path, 3), regions=True, model=MODEL, json=True)
    report = json.loads(capsys.readouterr().out)
    assert {"concept": "cat", "right": 2, "offered": 2, "found": 2, "plain": 2} in report["concepts"]
    assert (report["instances"]["objects"], report["instances"]["matched"]) == (4, 1)
    released_keys = "model split photos regions_per_photo unnamed_per_photo matched_in_company"
    assert list_keys(report) >= set(released_keys.split())


def test_mask_dataset_prints_concept_table(tmp_path, capsys):
    evaluate(write_mask_dataset(tmp_path, 3), regions=True, model=MODEL)
    assert "person 1.00 of 2 1.00 of 2" in " ".join(capsys.readouterr().out.split())
    write_lines(tmp_path / "test.txt", [])
    with pytest.raises(InvalidRequest, match="is empty"):
        evaluate(tmp_path, regions=True, model=MODEL)
