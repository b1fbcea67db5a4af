"""Status messages and progress bars."""

import sys

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn


def print_status(message: str) -> None:
    """Print `message` to stderr, leaving stdout for machine-readable output."""
    print(escape_unprintable(message), file=sys.stderr, flush=True)


def escape_unprintable(text: str) -> str:
    """Escape unprintable characters. A file name can contain terminal escape sequences."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def create_progress_bar() -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), refresh_per_second=4)
