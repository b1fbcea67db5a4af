import json
import sys

import pytest
from PIL import Image

from segsearch.cli import evaluate as command
from segsearch.errors import InvalidRequest
from segsearch_workers.evaluation.concept_search import evaluate_concept_search
from tests.evaluation.dataset_fixtures import (
    MODEL,
    list_keys,
    make_context,
    write_lines,
    write_mask_dataset,
    write_voc_dataset,
)
from tests.support.processes import run_segsearch


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("eval")
    write_voc_dataset(directory / "voc", 45)
    return directory


@pytest.fixture(scope="module")
def report(work_directory):
    user_environment = {
        "SEGSEARCH_DATA": work_directory / "data",
        "SEGSEARCH_DATABASE_URL": f"sqlite:///{work_directory}/user.db",
        "SEGSEARCH_MODEL": MODEL,
    }
    arguments = "--json", "--report", work_directory / "report", "--cache", work_directory / "cache"
    return json.loads(
        run_segsearch("eval", work_directory / "voc", *arguments, variables=user_environment).stdout
    )


def test_voc_dataset_uses_every_fifth_image_as_query(report):
    assert (report["split"], report["query_photos"], report["indexed_photos"]) == ("test", 9, 36)
    assert report["offers"]["offered"]["recall"] > 0.9
    first_row = report["retrieval"][0]
    assert (first_row["method"], first_row["percent_indexed"], first_row["depth"]) == ("full method", 80, 10)
    assert (first_row["all_queries"]["queries"], first_row["several_concepts"]["queries"]) == (9, 3)
    assert first_row["all_queries"]["precision"] > 0.9


def test_report_covers_all_methods_sizes_and_depths_with_plots(report, work_directory):
    assert len({(r["method"], r["percent_indexed"], r["depth"]) for r in report["retrieval"]}) == 7 * 3 * 6
    assert [point["set_size"] for point in report["organisation"]["inclusion"]] == list(range(4, 21, 2))
    assert json.loads((work_directory / "report" / "report.json").read_text()) == report
    plots = list((work_directory / "report").glob("*.png"))
    assert len(plots) == 3
    for plot in plots:
        with Image.open(plot) as image:
            assert image.width > 400


def test_json_report_keeps_released_keys(report):
    released_keys = """model split index_split query_photos indexed_photos concepts offers tagging retrieval
        wrong_photo_ratio feedback segmentation organisation precision recall f1 method percent_indexed depth
        all_queries several_concepts queries map search before after unavoidable new inclusion accuracy
        split_factor sub_nodes set_size all_concepts dataset_concepts level examples organised unorganised"""
    assert list_keys(report) >= set(released_keys.split())


def test_eval_does_not_create_user_database_or_data_directory(report, work_directory):
    assert sorted(path.name for path in work_directory.iterdir()) == ["cache", "report", "voc"]


def test_mask_dataset_is_scored_against_index_split(report, work_directory, tmp_path):
    write_mask_dataset(tmp_path, 21)
    write_lines(tmp_path / "test.txt", range(3))
    write_lines(tmp_path / "train.txt", range(21))
    output = run_segsearch(
        "eval", tmp_path, "--model", MODEL, "--index-split", "train", "--cache", work_directory / "cache"
    ).stdout
    for expected in "scored on 2 concepts", "18 other images of train", "mIoU", "all (2 queries)":
        assert expected in output


def test_eval_without_valid_queries_prints_remaining_tables(tmp_path, capsys):
    command.evaluate(write_voc_dataset(tmp_path, 2), paper=True, model=MODEL)
    output = capsys.readouterr().out
    assert "No query has 10 relevant images" in output
    assert "Fig. 4" in output


def test_eval_exits_1_for_directory_without_dataset(tmp_path):
    process = run_segsearch("eval", tmp_path, check=False)
    assert process.returncode == 1
    assert "is not a dataset" in process.stderr


@pytest.mark.parametrize("options", [{"regions": True, "folds": 2}, {"detector": "sift"}], ids=str)
def test_inapplicable_option_raises_invalid_request(tmp_path, options):
    with pytest.raises(InvalidRequest, match=f"--{[*options][-1]}"):
        command.evaluate(write_voc_dataset(tmp_path, 2), **options)


def test_missing_matplotlib_raises_before_evaluation(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(InvalidRequest, match="`plots` extra"):
        command.evaluate(tmp_path, report=tmp_path / "report")


@pytest.mark.parametrize(
    ("relative_path", "content", "options", "message"),
    [
        ("ImageSets/Main/test.txt", "", {}, "is empty"),
        ("ImageSets/Main/test.txt", "0", {}, "index would be empty"),
        ("ImageSets/Main/other.txt", "0", {"split": "val"}, "Its splits are: other, test"),
        ("ImageSets/Main/other.txt", "0", {"index_split": "other", "fold_count": 2}, "--folds cannot be"),
        ("ImageSets/Main/test.txt", "0\n7", {"split": "test"}, r"Cannot read the annotation .*7\.xml"),
        ("Annotations/1.xml", "<annotation>", {}, r"Cannot read the annotation .*1\.xml"),
        ("JPEGImages/1.jpg", "text", {}, r"1\.jpg: .* not "),
    ],
)
def test_invalid_dataset_raises_with_cause(tmp_path, relative_path, content, options, message):
    (write_voc_dataset(tmp_path, 2) / relative_path).write_text(content)
    with pytest.raises(InvalidRequest, match=message):
        evaluate_concept_search(make_context(tmp_path), **options)


def test_dataset_without_known_classes_raises_invalid_request(tmp_path):
    write_lines(write_mask_dataset(tmp_path, 2) / "classes.txt", ["griffin", "unicorn"])
    with pytest.raises(InvalidRequest, match=r"No class of .* is a concept"):
        evaluate_concept_search(make_context(tmp_path))
