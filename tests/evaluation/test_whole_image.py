import json
import re

import numpy as np
import pytest

from segsearch.imaging.working_copy import create_working_copy
from segsearch.schemas import SearchOptions
from segsearch.vision.model import load_model
from segsearch_workers.datasets.categories import read_categories
from segsearch_workers.evaluation.temporary_collection import open_temporary_collection
from segsearch_workers.evaluation.whole_image import (
    DEPTHS,
    SEARCH_VARIANTS,
    cross_validate_svm,
    rank_other_images,
    score_ranking,
)
from tests.evaluation.dataset_fixtures import MODEL, list_keys
from tests.support import sample_images
from tests.support.processes import run_segsearch

CATEGORIES = {"<b>$cats$ [red] 猫": "cat", "bikes": "motorcycle", "space/launches": "rocket"}


@pytest.fixture(scope="module")
def category_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("categories")
    for category, name in CATEGORIES.items():
        (directory / category).mkdir(parents=True)
        for trim in 0, 20, 40:
            (directory / category / f"{trim}.jpg").write_bytes(sample_images.make_jpeg(name, trim))
    sample_images.write_images(directory / "alone", ["coffee"])
    (directory / "bikes" / "broken.jpg").write_bytes(sample_images.make_jpeg("cat")[:3000])
    (directory / "stray.jpg").write_bytes(sample_images.make_jpeg("cat"))
    return directory


def test_average_precision_covers_full_ranking():
    average_precision, *precision = score_ranking(np.isin(np.arange(1, 301), [1, 4, 200]))
    assert average_precision == pytest.approx((1 / 1 + 2 / 4 + 3 / 200) / 3)
    assert precision == pytest.approx([1, *(2 / depth for depth in DEPTHS[1:])])


def test_svm_separates_two_categories_except_one_outlier():
    scores = cross_validate_svm([[1, 0]] * 9 + [[0, 1]] * 11, ["a"] * 10 + ["b"] * 10)
    assert (scores.confusion, scores.accuracy) == ([[9, 1], [0, 10]], 0.95)
    assert scores.roc[0][0] == 0.9


def test_read_categories_ignores_images_outside_subdirectories(category_directory):
    assert sorted(read_categories(category_directory, limit=1).values()) == [
        "<b>$cats$ [red] 猫",
        "alone",
        "bikes",
        "space",
    ]


def test_evaluated_ranking_matches_search_results(tmp_path):
    model_outputs = load_model(MODEL).analyse_images(
        [create_working_copy(sample_images.make_jpeg(name)) for name in sample_images.NAMES]
    )
    analyses = {
        tmp_path / name: analysis for name, analysis in zip(sample_images.NAMES, model_outputs, strict=True)
    }
    with open_temporary_collection(MODEL, analyses, with_tree=False) as collection:
        for variant in SEARCH_VARIANTS:
            page = collection.services.search_service.search_images(
                "default", "2", SearchOptions(**vars(variant))
            )
            assert rank_other_images(collection, 2, model_outputs[2], variant) == [
                int(r.record.image_id) for r in page.results
            ]


def test_eval_writes_metrics_and_self_contained_html_report(category_directory, tmp_path):
    process = run_segsearch(
        "eval", category_directory, "--report", tmp_path, "--detector", "harris", "--model", MODEL
    )
    report, page = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.html").read_text()

    assert (report["photos"], len(report["left_out"]), len(report["retrieval"])) == (9, 2, 16)
    assert all(
        row["overall"] == pytest.approx({"map": 1, "p_at_20": 0.1, "p_at_100": 0.02})
        for row in report["retrieval"]
    )
    assert (report["svm"]["accuracy"], report["tagging"]["f1"]) == (1, 1)
    released_keys = """model features detector descriptor queries way method semantic_filter rerank categories
        precision confusion auc roc samples query results"""
    assert list_keys(report) >= set(released_keys.split())
    assert "broken.jpg" in process.stderr
    assert "[red]" in process.stdout
    assert "<b>" not in page
    assert set(re.findall(r'(?:src|href)="([^;"]*)', page)) == {"data:image/svg+xml", "data:image/jpeg"}


def test_eval_rejects_single_category(tmp_path):
    sample_images.write_images(tmp_path / "all", ["cat", "coffee"])
    assert "at least 2 categories" in run_segsearch("eval", tmp_path, "--model", MODEL, check=False).stderr
