"""The `segsearch` command."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

from typer import Context, Exit, Option, Typer

from segsearch.cli import add, evaluate, indexing, maintenance, models, search, serve, servers
from segsearch.cli.output import print_status
from segsearch.errors import SegsearchError


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(version("segsearch"))
        raise Exit


def _handle_global_options(
    context: Context,
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Search images by the objects in them. Options are also variables: --data is SEGSEARCH_DATA."""
    if context.invoked_subcommand in ("add", "search", "reindex", "eval"):
        # Each image gets one core, so OpenBLAS's threads would only spin. It reads this variable on import.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def create_cli() -> Typer:
    app = Typer(
        callback=_handle_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    commands_by_panel: dict[str, dict[str, Callable[..., None]]] = {
        "Images": {
            "serve": serve.serve_embedded,
            "add": add.add_images,
            "search": search.search_images,
            "tree": indexing.print_tree,
            "signatures": indexing.configure_signatures,
        },
        "Models": {"train": models.train_model, "export": models.export_model, "eval": evaluate.evaluate},
        "Services": {
            "init": servers.initialise_database,
            "gateway": servers.serve_gateway,
            "worker": servers.run_worker,
            "search-service": servers.serve_search,
        },
        "Maintenance": {
            "backup": maintenance.create_backup,
            "restore": maintenance.restore_backup,
            "reindex": maintenance.reindex_images,
        },
    }
    for panel, commands in commands_by_panel.items():
        for name, command in commands.items():
            app.command(name, rich_help_panel=panel)(command)
    app.add_typer(maintenance.keys_app, name="keys", rich_help_panel="Maintenance")
    app.add_typer(maintenance.collections_app, name="collections", rich_help_panel="Maintenance")
    return app


def main() -> None:
    # Raise SystemExit on SIGTERM, so that context managers stop the index builders and close the database.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        create_cli()()
    except (SegsearchError, OSError) as error:
        print_status(f"Error: {error}")
        sys.exit(1)
