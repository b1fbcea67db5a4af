"""`segsearch keys`, `collections`, `backup`, `restore` and `reindex`. Each is safe while a service runs."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer, confirm

from segsearch.cli import options
from segsearch.cli.output import create_progress_bar, print_status
from segsearch.client import Client
from segsearch.schemas.collections import DEFAULT_RATE_LIMIT

keys_app = Typer(help="Manage API keys. Once one exists, every request needs one.", no_args_is_help=True)
collections_app = Typer(help="Manage collections, which are isolated from each other.", no_args_is_help=True)

CollectionName = Annotated[str, Argument(help="Letters, digits, dots, dashes and underscores.")]


@keys_app.command("create")
def create_key(
    scope: Annotated[Literal["read", "write", "admin"], Option(help="Each includes those before it.")],
    collection: Annotated[
        str | None,
        Option(metavar="NAME", envvar="SEGSEARCH_COLLECTION", help="Restrict the key to this collection."),
    ] = None,
    rate_limit: Annotated[int, Option(min=1, max=10**9, help="Requests per minute.")] = DEFAULT_RATE_LIMIT,
    data: options.Data = None,
) -> None:
    """Create an API key and print it. Only its hash is stored."""
    print(options.create_admin(data=data).create_key(scope, collection, rate_limit))


@keys_app.command("list")
def list_keys(data: options.Data = None) -> None:
    """List each API key's id, scope, collection and rate limit."""
    for key in options.create_admin(data=data).list_keys():
        state = "revoked" if key.revoked else "valid"
        print(key.id, key.scope, key.collection or "*", f"{key.rate_limit}/min", state, sep="\t")


@keys_app.command("revoke")
def revoke_key(key: Annotated[str, Argument(help="The key, or its id.")], data: options.Data = None) -> None:
    """Revoke an API key, with effect from the next request."""
    options.create_admin(data=data).revoke_key(key)


@collections_app.command("create")
def create_collection(name: CollectionName, data: options.Data = None, url: options.Url = None) -> None:
    """Create an empty collection."""
    with _open_client(data, url) as client:
        client.create_collection(name)


@collections_app.command("list")
def list_collections(data: options.Data = None, url: options.Url = None) -> None:
    """List each collection's name, image count and model."""
    with _open_client(data, url) as client:
        for collection in client.list_collections():
            print(collection.name, collection.images, collection.model, sep="\t")


@collections_app.command("delete")
def delete_collection(
    name: CollectionName,
    yes: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
    data: options.Data = None,
    url: options.Url = None,
) -> None:
    """Delete a collection and all its images, and revoke the API keys restricted to it."""
    with _open_client(data, url, collection=name) as client:
        if not yes:
            confirm(f"Delete {client.list_images(limit=1).total:,} images?", abort=True)
        client.delete_collection(name)


def create_backup(
    file: Annotated[Path, Argument(dir_okay=False, help="The file to write.")],
    force: Annotated[bool, Option("--force", help="Overwrite the file if it exists.")] = False,
    data: options.Data = None,
) -> None:
    """Write a consistent snapshot of all collections and API keys to one file."""
    options.create_admin(data=data).create_backup(file, overwrite=force)
    print_status(f"Wrote {file} ({file.stat().st_size / 1e6:,.1f} MB).")


def restore_backup(
    file: Annotated[Path, Argument(dir_okay=False, exists=True)], data: options.Data = None
) -> None:
    """Restore a backup into a database that has no images. A SQLite backup can be restored to Postgres."""
    print_status(f"Restored {options.create_admin(data=data).restore_backup(file):,} images.")


def reindex_images(
    model: Annotated[str, Option(metavar="NAME", envvar="SEGSEARCH_MODEL", help=options.MODEL_HELP)],
    data: options.Data = None,
    device: options.Device = None,
) -> None:
    """Reanalyse the stored images with another model. The old model serves searches until this completes."""
    admin = options.create_admin(data=data, device=device)
    with create_progress_bar() as bar:
        task = bar.add_task("Analysing", total=None)
        admin.reindex(model, lambda completed, total: bar.update(task, completed=completed, total=total))
    print_status(f"Every collection now uses {model}.")


def _open_client(data: Path | None, url: str | None, **overrides: str) -> Client:
    """Without --url, use the database as `keys` does: SEGSEARCH_URL may name another deployment."""
    if url is None:
        options.create_admin(data=data)  # It rejects SEGSEARCH_URL alone.
        data = data or options.load_settings().data
    return options.open_client(data=data, url=url, **overrides)
