"""The files of `--report`: plots and a self-contained HTML page. Requires the `plots` extra."""

import warnings
from base64 import b64encode
from functools import cache
from io import BytesIO
from pathlib import Path

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from segsearch.imaging.resize import create_thumbnail
from segsearch.imaging.working_copy import create_working_copy
from segsearch_workers.evaluation.concept_search import ConceptSearchReport
from segsearch_workers.evaluation.tables import iter_whole_image_sections
from segsearch_workers.evaluation.tree_metrics import TreeMetrics
from segsearch_workers.evaluation.whole_image import (
    DEPTHS,
    FALSE_POSITIVE_RATES,
    ClassificationScores,
    WholeImageReport,
)

MAX_LABELLED_CATEGORIES = 25
"""Plots with more categories omit the category names, which would not fit."""


def write_plots(report: ConceptSearchReport, output_directory: Path) -> None:
    """Write the paper's Figures 4 to 6 as PNG files."""
    figures = {"figure-5-retrieval": _plot_retrieval(report)}
    if report.tree_metrics:
        figures["figure-4-cics"] = _plot_cics(report.tree_metrics)
        figures["figure-6-node-accuracy"] = _plot_node_accuracy(report.tree_metrics)
    for name, figure in figures.items():
        figure.savefig(output_directory / f"{name}.png", dpi=90)


def _plot_retrieval(report: ConceptSearchReport) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    map_axes, precision_axes = figure.subplots(1, 2)
    # Hollow markers of different shapes keep overlapping curves visible.
    for method, marker in zip(report.methods, "oxv^sDP", strict=True):
        scores = {
            row.depth: row.all_queries for row in report.filter_rows(method, depth=None) if row.all_queries
        }
        map_axes.plot(
            [*scores], [s.map for s in scores.values()], marker=marker, fillstyle="none", label=method
        )
        precision_axes.plot(
            [*scores], [s.precision for s in scores.values()], marker=marker, fillstyle="none"
        )
    map_axes.set(xlabel="D", ylabel="MAP@D")
    precision_axes.set(xlabel="D", ylabel="P@D")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _plot_cics(tree_metrics: TreeMetrics) -> Figure:
    figure = Figure((5, 4), layout="constrained")
    axes, points = figure.subplots(), tree_metrics.cics_curve
    sizes = [point.set_size for point in points]
    axes.plot(sizes, [point.dataset_concepts for point in points], "o-", label="the dataset's concepts")
    axes.plot(sizes, [point.all_concepts for point in points], "s-", label="all concepts")
    axes.set(xlabel="set size K", ylabel="CICS", xticks=sizes)
    axes.legend(frameon=False)
    return figure


def _plot_node_accuracy(tree_metrics: TreeMetrics) -> Figure:
    figure = Figure((5, 4), layout="constrained")
    axes, rows = figure.subplots(), tree_metrics.accuracy
    levels = [row.level for row in rows]
    axes.plot(levels, [row.organised for row in rows], "o-", label="within a subset")
    axes.plot(levels, [row.unorganised for row in rows], "s-", label="without subsets")
    axes.set(xlabel="level", ylabel="node accuracy", xticks=levels)
    axes.legend(frameon=False)
    return figure


def render_html_report(report: WholeImageReport) -> str:
    # Category names are user input: do not parse `$` as maths, and use browser fonts for any script.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        plots = {
            "Precision by depth": _encode_figure_uri(_plot_precision(report)),
            "Confusion matrix of the linear SVM on BoSP": _encode_figure_uri(
                _plot_confusion_matrix(report.svm)
            ),
            "ROC of the linear SVM on BoSP": _encode_figure_uri(_plot_roc_curves(report.svm)),
        }
    loader = PackageLoader("segsearch_workers.evaluation", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    heading, *tables = iter_whole_image_sections(report)
    return environment.get_template("report.html").render(
        report=report,
        heading=heading,
        tables=tables,
        plots=plots,
        encode_thumbnail=cache(_encode_thumbnail_uri),
    )


def _plot_precision(report: WholeImageReport) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for row in report.retrieval:
        if row.variant.rerank:
            axes[int(row.variant.semantic_filter)].plot(DEPTHS, row.precision, ".-", label=row.variant.method)
    axes[0].set(title="without the filter", xlabel="results", ylabel="precision")
    axes[1].set(title="with the semantic filter", xlabel="results")
    axes[1].legend(frameon=False)
    return figure


def _plot_confusion_matrix(svm: ClassificationScores) -> Figure:
    figure, counts = Figure((8, 7), layout="constrained"), np.array(svm.confusion)
    axes, fractions = figure.subplots(), counts / counts.sum(axis=1, keepdims=True)
    figure.colorbar(
        axes.imshow(fractions, cmap="Blues", aspect="auto", vmin=0, vmax=1),
        label="fraction of the true category",
    )
    axes.set(xlabel="predicted", ylabel="true")
    if len(counts) <= MAX_LABELLED_CATEGORIES:
        axes.set_xticks(range(len(counts)), svm.categories, rotation=45, ha="right")
        axes.set_yticks(range(len(counts)), svm.categories)
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
    return figure


def _plot_roc_curves(svm: ClassificationScores) -> Figure:
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(FALSE_POSITIVE_RATES, curve, linewidth=1)[0] for curve in svm.roc]
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    if len(lines) <= MAX_LABELLED_CATEGORIES:
        labels = [f"{auc:.3f}  {name}" for name, auc in zip(svm.categories, svm.auc, strict=True)]
        figure.legend(lines, labels, loc="outside right upper", frameon=False, title="AUC", fontsize=8)
    return figure


def _encode_figure_uri(figure: Figure) -> str:
    figure.savefig(buffer := BytesIO(), format="svg")
    return f"data:image/svg+xml;base64,{b64encode(buffer.getvalue()).decode()}"


def _encode_thumbnail_uri(path: str) -> str:
    thumbnail = create_thumbnail(create_working_copy(Path(path).read_bytes()).jpeg)
    return f"data:image/jpeg;base64,{b64encode(thumbnail).decode()}"
