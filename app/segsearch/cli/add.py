"""`segsearch add`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from segsearch.cli import options
from segsearch.cli.output import create_progress_bar, escape_unprintable, print_status
from segsearch.client import Client
from segsearch.errors import Conflict, InvalidRequest

if TYPE_CHECKING:
    from segsearch.ingest.metadata_file import MetadataRow
    from segsearch.ingest.sync import ImportFiles, ImportPlan

METADATA_PANEL = "Metadata file"
MAX_SKIPPED_KINDS = 8
TYPE_LABELS = {int: "Numbers", float: "Numbers", bool: "Booleans", str: "Text"}


def add_images(
    paths: Annotated[list[Path], Argument(metavar="PATH", help="Image files or directories.")],
    replace: Annotated[
        bool, Option("--replace", help="Overwrite a different image that has a file's id.")
    ] = False,
    sync: Annotated[
        bool, Option("--sync", help="Also remove the images whose files were deleted from the directory.")
    ] = False,
    allow_empty: Annotated[
        bool,
        Option("--allow-empty", help="Let --sync remove the images of a directory that now has no images."),
    ] = False,
    metadata: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="CSV or JSON Lines, with a column file or id.",
            rich_help_panel=METADATA_PANEL,
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="Such as cp1252, if not Unicode.", rich_help_panel=METADATA_PANEL),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None,
        Option(help="The decimal separator, if it is ambiguous.", rich_help_panel=METADATA_PANEL),
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None,
        Option(help="The order of day, month and year, if it is ambiguous.", rich_help_panel=METADATA_PANEL),
    ] = None,
    text: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN", help="Keep this column as text. Repeatable.", rich_help_panel=METADATA_PANEL
        ),
    ] = None,
    data: options.Data = None,
    url: options.Url = None,
    collection: options.Collection = None,
    model: options.Model = None,
    device: options.Device = None,
) -> None:
    """Add images. Run it again to resume, or to apply changed, moved and new files."""
    from segsearch.ingest.column_types import CsvOptions
    from segsearch.ingest.metadata_file import read_metadata_file

    if (sync or metadata) and (len(paths) > 1 or not paths[0].is_dir()):
        cause = f"{len(paths)} paths were given" if len(paths) > 1 else f"{paths[0]} is not a directory"
        raise InvalidRequest(f"{'--sync' if sync else '--metadata'} requires one directory, but {cause}.")
    if not metadata and (encoding or decimal or date_order or text):
        raise InvalidRequest("--encoding, --decimal, --date-order and --text require --metadata.")
    if allow_empty and not sync:
        raise InvalidRequest("--allow-empty requires --sync.")

    csv_options = CsvOptions(encoding, decimal, text or (), date_order)
    rows = read_metadata_file(metadata, csv_options) if metadata else []
    with options.open_client(data=data, url=url, collection=collection, model=model, device=device) as client:
        files = client.find_files(paths, rows)
        if sync and not (files.listing.files or allow_empty):
            raise InvalidRequest(
                f"No image was found in {paths[0]}, so nothing was removed. Is its drive mounted? If it is "
                "meant to be empty, pass --allow-empty."
            )
        if metadata:
            _print_metadata_summary(metadata, rows, files)
        plan = client.plan_import(files, replace=replace, sync=sync)
        succeeded = print_import(client, files, plan, sync=sync, allow_empty=allow_empty)
    raise Exit(0 if succeeded else 1)


def print_import(
    client: Client,
    files: ImportFiles,
    plan: ImportPlan,
    *,
    sync: bool = False,
    allow_empty: bool = False,
) -> bool:
    """Run an import with a progress bar, print each failure and a summary, and return whether none failed."""
    counts = Counter(dict.fromkeys(["added", "updated", "unchanged", *["removed"] * sync, "failed"], 0))
    with create_progress_bar() as bar:
        failure_count = len(files.unmatched_rows) + len(files.listing.unreadable_paths)
        total = len(plan.uploads) + len(plan.unchanged_files) + failure_count
        task = bar.add_task("Adding", total=total)
        for event in client.run_import(files, plan, allow_empty=allow_empty):
            counts[event.status] += 1
            bar.advance(task, event.status not in ("removed", "kept"))
            if event.status == "removed":
                print_status(f"Removed {event.name}")
            elif event.error:
                hint = (
                    " (Rename the directory, or pass --replace.)" if isinstance(event.error, Conflict) else ""
                )
                print_status(f"{event.name}: {event.error}{hint}")
            if files.stop.is_set():
                break
    for directory, images in () if allow_empty else plan.unmounted_images.items():
        print_status(
            f"{directory} has no images, so its {len(images):,} stored images were not removed. Is its drive "
            "mounted? To remove them, pass --allow-empty or delete the directory."
        )
    if counts["left deleted"]:
        print_status("Files whose images were deleted were not added again. `segsearch add` adds them.")
    skipped = files.listing.skipped
    kinds = ", ".join(f"{count} {kind}" for kind, count in skipped.most_common(MAX_SKIPPED_KINDS))
    if len(skipped) > MAX_SKIPPED_KINDS:
        kinds += ", ..."
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(
        escape_unprintable(f"{summary}, {skipped.total()} skipped{f' ({kinds})' if kinds else ''}"),
        flush=True,
    )
    return not counts["failed"]


def _print_metadata_summary(path: Path, rows: Sequence[MetadataRow], files: ImportFiles) -> None:
    """Print each column's inferred type, because filters distinguish numbers from text."""
    if len(files.unmatched_rows) == len(rows):
        row, cause = files.unmatched_rows[0]
        raise InvalidRequest(
            f"{path}: No row matches an image. Line {row.line}: {cause} "
            "Put each image's path, relative to the directory, in a column named file."
        )
    fields_by_type: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        for name, value in row.metadata.items():
            if value is not None:
                fields_by_type[TYPE_LABELS.get(type(value), "Other")][name] = None
    types = "".join(f" {label}: {', '.join(names)}." for label, names in fields_by_type.items())
    unmatched_count = len(files.listing.files) - len(files.rows_by_file)
    print_status(f"{path}: {len(rows)} rows.{types} Images with no row: {unmatched_count}.")
