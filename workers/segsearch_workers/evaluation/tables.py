"""Reports as text tables, for the terminal and the HTML report."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from itertools import product
from statistics import fmean, median

import rich
from rich import box, table
from rich.text import Text

from segsearch_workers.datasets.ground_truth import MIN_RELEVANT_COUNT
from segsearch_workers.evaluation.comparison import ComparisonReport
from segsearch_workers.evaluation.concept_search import ConceptSearchReport
from segsearch_workers.evaluation.experiment import DEPTHS, FULL_METHOD
from segsearch_workers.evaluation.metrics import RankingScores
from segsearch_workers.evaluation.regions import RegionReport
from segsearch_workers.evaluation.tree_metrics import TreeMetrics
from segsearch_workers.evaluation.whole_image import SearchVariant, WholeImageReport

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    cells: list[list[Cell]]

    @property
    def rows(self) -> list[list[str]]:
        return [[_format_cell(cell) for cell in row] for row in self.cells]


Sections = Iterator[Table | str]


def print_sections(sections: Iterable[Table | str]) -> None:
    # `Text` prevents names in the dataset from being parsed as markup.
    for section in sections:
        if isinstance(section, str):
            rich.print(Text(f"{section}\n"))
            continue
        first_header, *headers = map(Text, section.headers)
        columns = table.Column(first_header), *(table.Column(header, justify="right") for header in headers)
        rich_table = table.Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
        for row in section.rows:
            rich_table.add_row(*map(Text, row))
        rich.print(Text(section.title, "bold"), rich_table, "")


def iter_concept_search_sections(report: ConceptSearchReport) -> Sections:
    yield (
        f"Model: {report.model}, scored on {len(report.concepts)} concepts\n"
        f"Queries: {report.query_count:,} images of {report.split}\n"
        f"Index: {report.indexed_count:,} other images of {report.index_split}"
    )
    if masks := report.segmentation:
        headers = ["masks", "mIoU", "pixel accuracy"]
        yield Table("Segmentation", headers, [[masks.image_count, masks.mean_iou, masks.pixel_accuracy]])
    yield Table(
        "Concepts of the query images",
        ["", "precision", "recall"],
        [[source, *astuple(scores)] for source, scores in report.proposals.items()],
    )
    yield Table("Tagging, with labels as tags", ["precision", "recall", "F1"], [[*astuple(report.tagging)]])
    yield from _iter_top_10_sections(report)
    if report.tree_metrics:
        yield from _iter_size_and_depth_sections(report)
        yield from _iter_tree_sections(report.tree_metrics)


def iter_whole_image_sections(report: WholeImageReport) -> Sections:
    yield (
        f"{report.image_count:,} images in {len(report.svm.categories):,} categories, of which "
        f"{report.query_count:,} are queries. Model {report.model}, detector {report.features.detector}, "
        f"descriptor {report.features.descriptor}."
    )
    scores = {row.variant: row for row in report.retrieval}
    methods = list(dict.fromkeys(variant.method for variant in scores))

    def format_overall(method: str, is_filtered: bool, rerank: bool) -> str:
        return " / ".join(
            map(_format_cell, astuple(scores[SearchVariant(method, is_filtered, rerank)].overall))
        )

    for rerank, title in (True, "Retrieval"), (False, "By distance only (rerank=false)"):
        yield Table(
            f"{title}: mAP / P@20 / P@100",
            ["method", "without the filter", "with the semantic filter"],
            [[m, format_overall(m, False, rerank), format_overall(m, True, rerank)] for m in methods],
        )
    columns = [scores[SearchVariant(*variant)].categories for variant in product(methods, (False, True))]
    for title, field in ("mAP", "map"), ("P@20", "p_at_20"), ("P@100", "p_at_100"):
        yield Table(
            f"{title} by category (+ is with the filter)",
            ["", *(name for method in methods for name in (method, "+"))],
            [[name, *(getattr(column[name], field) for column in columns)] for name in columns[0]],
        )
    yield Table(
        "Linear SVM on BoSP", ["accuracy", "mean AUC"], [[report.svm.accuracy, fmean(report.svm.auc)]]
    )
    yield Table(
        "Tagging, with categories as tags", ["precision", "recall", "F1"], [[*astuple(report.tagging)]]
    )


def iter_region_sections(report: RegionReport) -> Sections:
    yield (
        f"Model: {report.model}, on {report.image_count:,} images of {report.split}\n"
        f"Regions per image: {report.regions_per_image:.1f}, of which {report.unnamed_per_image:.1f} unnamed"
    )
    yield Table(
        "Concepts, by image",
        ["", "precision", "recall"],
        [
            [
                x.concept,
                _format_ratio(x.correct_count, x.predicted_count),
                _format_ratio(x.recalled_count, x.prominent_count),
            ]
            for x in report.concepts
        ],
    )
    if x := report.instances:
        headers = ["objects", "matched", "matched if several", "split"]
        yield Table(
            "Instances", headers, [[x.object_count, x.match_rate, x.multi_instance_match_rate, x.split_rate]]
        )


def iter_comparison_sections(report: ComparisonReport) -> Sections:
    yield f"Model: {report.model}, on an index of {report.image_count:,} images"
    for title, task in report.tasks.items():
        metrics = list(dict.fromkeys(metric for scores in task.scores.values() for metric in scores))
        yield Table(
            f"{title} ({task.query_count:,} queries)",
            ["", *metrics],
            [[method, *map(scores.get, metrics)] for method, scores in task.scores.items()],
        )


def _iter_top_10_sections(report: ConceptSearchReport) -> Sections:
    [full_method] = report.filter_rows(FULL_METHOD)
    if full_method.all_queries is None:
        yield f"No query has {MIN_RELEVANT_COUNT} relevant images in the index, so retrieval is not scored."
        return
    yield Table(
        "Retrieval, MAP@10 / P@10",
        [
            "",
            f"all ({_format_query_count(full_method.all_queries)})",
            f"2+ concepts ({_format_query_count(full_method.multi_concept_queries)})",
        ],
        [
            [method, _format_ranking(row.all_queries), _format_ranking(row.multi_concept_queries)]
            for method in report.methods
            for row in report.filter_rows(method)
        ],
    )
    yield f"Irrelevant results in the top 10, full method / whole image: {_format_cell(report.error_ratio)}"
    yield Table(
        "Feedback on the top 10: irrelevant results on the next page",
        ["", "queries with any", "before", "after", "unavoidable", "new elsewhere"],
        [[*astuple(scores)] for scores in report.feedback],
    )


def _iter_size_and_depth_sections(report: ConceptSearchReport) -> Sections:
    by_size = {method: report.filter_rows(method, percent=None) for method in report.methods}
    yield Table(
        "Table 9: MAP@10 / P@10 by the percentage of images indexed",
        ["", *(f"{x.percent_indexed}% ({_format_query_count(x.all_queries)})" for x in by_size[FULL_METHOD])],
        [[method, *(_format_ranking(row.all_queries) for row in rows)] for method, rows in by_size.items()],
    )
    curves = {m: [row.all_queries for row in report.filter_rows(m, depth=None)] for m in report.methods}
    for title, metric in ("Fig. 5: MAP@D", "map"), ("P@D", "precision"):
        yield Table(
            title,
            ["D", *map(str, DEPTHS)],
            [
                [method, *(getattr(scores, metric, None) for scores in curve)]
                for method, curve in curves.items()
            ],
        )


def _iter_tree_sections(tree_metrics: TreeMetrics) -> Sections:
    yield Table(
        "Fig. 4: CICS by set size",
        ["K", "the dataset's concepts", "all concepts"],
        [[x.set_size, x.dataset_concepts, x.all_concepts] for x in tree_metrics.cics_curve],
    )
    yield Table(
        "Fig. 6: node accuracy (trivial at level V, where a subset has one node)",
        ["level", "examples", "within a subset", "without subsets"],
        [[x.level, x.examples, x.organised, x.unorganised] for x in tree_metrics.accuracy],
    )
    if counts := list(tree_metrics.sub_nodes.values()):
        yield (
            f"The split factor of Eq. 14 is {_format_cell(tree_metrics.split_factor)}. "
            f"A concept has {min(counts)} to {max(counts)} sub-nodes, median {median(counts):g}."
        )


def _format_cell(value: Cell) -> str:
    if isinstance(value, str):
        return value
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def _format_ratio(count: int, total: int) -> str:
    return f"{count / total:.2f} of {total:>3}" if total else "-"


def _format_ranking(scores: RankingScores | None) -> str:
    return f"{scores.map:.3f} / {scores.precision:.3f}" if scores else "-"


def _format_query_count(scores: RankingScores | None) -> str:
    return f"{scores.queries if scores else 0:,} queries"
