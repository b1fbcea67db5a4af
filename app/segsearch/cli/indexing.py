"""`segsearch tree` and `signatures`, which show and configure how a collection is indexed."""

from typing import TYPE_CHECKING, Annotated

import rich
from rich.console import Console
from rich.text import Text
from rich.tree import Tree
from typer import Option

from segsearch.cli import options
from segsearch.cli.output import print_status
from segsearch.core.search_methods import Descriptor, Detector

if TYPE_CHECKING:
    from segsearch import schemas
    from segsearch.tree.tuning import TuningResult


def print_tree(
    rebuild: Annotated[bool, Option("--rebuild", help="Rebuild the tree first.")] = False,
    tune: Annotated[
        bool, Option("--tune", help="Select K, U and V by cross-validation, and store them.")
    ] = False,
    as_json: options.Json = False,
    data: options.Data = None,
    url: options.Url = None,
    collection: options.Collection = None,
) -> None:
    """Print the tree of concept combinations: sets, subsets, nodes and sub-nodes."""
    location = {"data": data, "url": url, "collection": collection}
    settings = options.load_settings(**location)
    if tune:
        _print_tuning_result(options.create_admin(**location).tune_tree())
    with options.open_client(**location) as client:
        tree = client.get_tree()
        # A service builds its first tree by itself, but nothing does for a data directory.
        if rebuild or tune or not (tree.sets or settings.url):
            tree = client.rebuild_tree()
    if as_json:
        print(tree.model_dump_json())
    else:
        rich.print(_render_tree(client.collection, tree))


def configure_signatures(
    detector: Annotated[Detector | None, Option(help="The keypoint detector of BoSL.")] = None,
    descriptor: Annotated[Descriptor | None, Option(help="The descriptor that BoSW averages.")] = None,
    as_json: options.Json = False,
    data: options.Data = None,
    url: options.Url = None,
    collection: options.Collection = None,
) -> None:
    """Show or set the features of BoSL and BoSW, and backfill the stored images."""
    with options.open_client(data=data, url=url, collection=collection) as client:
        status = client.get_signatures()
        if detector or descriptor:
            with Console(stderr=True).status("Computing signatures"):
                status = client.set_signatures(detector or status.detector, descriptor or status.descriptor)
    if as_json:
        print(status.model_dump_json())
    else:
        pending = (
            ""
            if status.serves
            else f" ({status.pending:,} images pending; the defaults are active until then)"
        )
        print(f"detector {status.detector}, descriptor {status.descriptor}{pending}")


def _print_tuning_result(result: TuningResult) -> None:
    print_status("   K   U   V   CICS  accuracy")
    for trial in result.trials:
        params, accuracy = trial.parameters, "-" if trial.accuracy is None else f"{trial.accuracy:.3f}"
        suffix = "  chosen" if params == result.parameters else ""
        print_status(
            f"{params.set_size:4}{params.subsets:4}{params.subset_size:4}{trial.cics:7.3f}{accuracy:>10}{suffix}"
        )


def _render_tree(collection_name: str, summary: schemas.Tree) -> Tree:
    root = Tree(Text(collection_name, "bold"))
    rendered_concepts = set()
    for set_number, concept_set in enumerate(summary.sets, 1):
        branch = root.add(Text(f"set {set_number}", "bold"))
        for subset in concept_set.subsets:
            subset_branch = branch.add(Text(f"subset: {', '.join(subset)}", "cyan"))
            for node in summary.nodes:
                if set(node.concepts) <= set(subset):
                    subset_branch.add(_format_node(node))
                    rendered_concepts.add(tuple(node.concepts))
    if other_nodes := [node for node in summary.nodes if tuple(node.concepts) not in rendered_concepts]:
        branch = root.add(Text("other nodes", "bold"))
        for node in other_nodes:
            branch.add(_format_node(node))
    return root


def _format_node(node: schemas.Node) -> Text:
    statistics = f"  images {node.images:,}, sub-nodes {node.sub_nodes}, ECF {node.ecf:.3f}"
    return Text.assemble(" + ".join(node.concepts), (statistics, "dim"))
