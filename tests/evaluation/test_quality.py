"""Quality thresholds for `dinov2-small` on the test splits of PASCAL VOC2007 and SIFT Flow."""

import json

import pytest

from segsearch.vision.model import load_model
from tests.evaluation.dataset_fixtures import MODEL, SHARED_DATA, score_segmentation
from tests.support.processes import run_segsearch


@pytest.fixture(scope="module")
def voc_report():
    return json.loads(
        run_segsearch(
            "eval", SHARED_DATA / "voc2007", "--split", "test", "--folds", 5, "--model", MODEL, "--json"
        ).stdout
    )


def get_top_10_row(report, method):
    [row] = [row for row in report["retrieval"] if (row["method"], row["depth"]) == (method, 10)]
    return row


def test_concept_proposal_precision_and_recall_reach_90_percent(voc_report):
    assert voc_report["offers"]["offered"]["recall"] >= 0.90
    assert voc_report["offers"]["offered"]["precision"] >= 0.90


def test_full_method_map_meets_threshold(voc_report):
    assert get_top_10_row(voc_report, "full method")["all_queries"]["map"] >= 0.97
    assert get_top_10_row(voc_report, "full method")["several_concepts"]["map"] >= 0.93


def test_top_10_errors_are_at_most_third_of_whole_image_search(voc_report):
    assert voc_report["wrong_photo_ratio"] <= 1 / 3


def test_map_without_confirmation_meets_threshold(voc_report):
    assert get_top_10_row(voc_report, "no confirmation")["all_queries"]["map"] >= 0.92


def test_tagging_f1_meets_threshold(voc_report):
    assert voc_report["tagging"]["f1"] >= 0.80


def test_feedback_removes_third_of_single_region_search_errors(voc_report):
    [gain] = (gain for gain in voc_report["feedback"] if gain["search"] == "one region, unnamed")
    assert gain["after"] + gain["new"] <= gain["before"] * 2 / 3


def test_voc_mean_iou_meets_threshold(voc_report):
    assert voc_report["segmentation"]["mean_iou"] >= 0.78


def test_sift_flow_pixel_accuracy_meets_threshold():
    model = load_model(MODEL, threads=2)
    assert score_segmentation(model, SHARED_DATA / "sift-flow", "test").pixel_accuracy >= 0.88
