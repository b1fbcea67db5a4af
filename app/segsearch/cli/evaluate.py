"""`segsearch eval`."""

from importlib.util import find_spec
from json import dumps
from pathlib import Path
from typing import Annotated

from msgspec import to_builtins
from typer import Argument, Option

from segsearch.cli import options
from segsearch.cli.output import create_progress_bar, print_status
from segsearch.core.search_methods import Descriptor, Detector, Features
from segsearch.errors import InvalidRequest


def evaluate(
    directory: Annotated[
        Path,
        Argument(
            metavar="DIRECTORY",
            help="A directory with category subdirectories; the VOC layout; images/, masks/ and classes.txt; "
            "catalogue/ and photos/; or images/ with COCO's instances.json or captions.json.",
            exists=True,
            file_okay=False,
        ),
    ],
    split: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The split to evaluate.", show_default="test if it has labels, or else val"
        ),
    ] = None,
    index_split: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Index this split, and use every image of --split as a query.",
            show_default="every fifth image is a query, and the rest are indexed",
        ),
    ] = None,
    folds: Annotated[
        int, Option(metavar="N", min=1, max=5, help="Use N of the five folds as queries, in turn.")
    ] = 1,
    limit: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="Use at most N images per split, category or product, evenly spaced."
        ),
    ] = None,
    paper: Annotated[bool, Option("--paper", help="Add the paper's Table 9 and Figures 4 to 6.")] = False,
    regions: Annotated[
        bool, Option("--regions", help="Measure only concept detection and instance separation.")
    ] = False,
    phrases: Annotated[
        bool, Option("--phrases", help="For categories: search by their names, not by image.")
    ] = False,
    phrase_file: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help='Also search by these phrases: {"SET": {"CLASS": "PHRASE"}}. Implies --phrases.',
        ),
    ] = None,
    report: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            file_okay=False,
            help="Write report.json here, with report.html for categories or else the plots of --paper.",
        ),
    ] = None,
    detector: Annotated[Detector, Option(help="For categories: the keypoint detector of BoSL.")] = "corners",
    descriptor: Annotated[Descriptor, Option(help="For categories: the descriptor of BoSW.")] = "patches",
    cache: Annotated[
        Path | None,
        Option(metavar="DIR", file_okay=False, help="Cache model outputs in this directory."),
    ] = None,
    json: options.Json = False,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help=options.MODEL_HELP, show_default="dinov2-small"),
    ] = None,
    device: options.Device = None,
) -> None:
    """Evaluate segmentation, concepts and retrieval on labelled images. Your collection is not modified."""
    from segsearch_workers.datasets import coco
    from segsearch_workers.datasets.categories import is_catalogue_layout, read_catalogue, read_categories
    from segsearch_workers.evaluation import EvaluationContext, comparison, tables
    from segsearch_workers.evaluation.concept_search import evaluate_concept_search
    from segsearch_workers.evaluation.regions import evaluate_regions
    from segsearch_workers.evaluation.whole_image import evaluate_whole_image_search

    settings, features = options.load_settings(model=model, device=device), Features(detector, descriptor)
    is_catalogue, is_coco = is_catalogue_layout(directory), coco.is_coco_layout(directory)
    categories = {} if is_catalogue or is_coco else read_categories(directory, limit)
    is_text_search = is_coco or phrases or phrase_file is not None
    if is_text_search and not (is_coco or categories):
        raise InvalidRequest("--phrases and --phrase-file apply only to categories or COCO annotations.")
    if (categories or is_catalogue or is_coco) and (split or regions or index_split or folds > 1 or paper):
        raise InvalidRequest("--split, --index-split, --folds, --paper and --regions require VOC or masks.")
    if regions and (index_split or folds > 1 or paper):
        raise InvalidRequest("--index-split, --folds and --paper cannot be combined with --regions.")
    if features.non_default_methods and (is_text_search or not categories):
        raise InvalidRequest("--detector and --descriptor apply only to image search in categories.")
    if report:
        if not (find_spec("matplotlib") and find_spec("jinja2")):
            raise InvalidRequest("--report requires matplotlib. Install segsearch with its `plots` extra.")
        from segsearch_workers.evaluation import plots

        report.mkdir(parents=True, exist_ok=True)

    metrics: object
    with create_progress_bar() as progress:
        context = EvaluationContext(directory, settings, progress, limit, cache)
        if is_catalogue:
            metrics = comparison.evaluate_catalogue(context, *read_catalogue(directory, limit))
            sections = tables.iter_comparison_sections(metrics)
        elif is_text_search:
            images = [coco.AnnotatedImage(path, {category: []}) for path, category in categories.items()]
            phrase_sets = comparison.read_phrase_sets(phrase_file) if phrase_file else {}
            images = images or coco.read_coco_dataset(directory, limit)
            metrics = comparison.evaluate_text_search(context, images, phrase_sets)
            sections = tables.iter_comparison_sections(metrics)
        elif categories:
            metrics = evaluate_whole_image_search(context, categories, features)
            sections = tables.iter_whole_image_sections(metrics)
            for reason in metrics.skip_reasons:
                print_status(f"Skipped {reason}")
            if report:
                (report / "report.html").write_text(plots.render_html_report(metrics), "utf-8", "replace")
        elif regions:
            metrics = evaluate_regions(context, split)
            sections = tables.iter_region_sections(metrics)
        else:
            metrics = evaluate_concept_search(context, split, index_split, folds, paper or report is not None)
            sections = tables.iter_concept_search_sections(metrics)
            if report:
                plots.write_plots(metrics, report)
    document = to_builtins(metrics, enc_hook=lambda numpy_scalar: numpy_scalar.item())
    if json:
        print(dumps(document))
    else:
        tables.print_sections(sections)
    if report:
        (report / "report.json").write_text(dumps(document, indent=2))
        print_status(f"Wrote the report to {report}.")
