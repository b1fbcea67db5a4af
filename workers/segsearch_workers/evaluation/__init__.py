"""`segsearch eval`: quality evaluation of models and search, using the production search code."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from rich.progress import Progress

from segsearch.core.concurrency import map_ordered
from segsearch.settings import Settings


@dataclass(frozen=True)
class EvaluationContext:
    """The arguments that every evaluation takes."""

    dataset_directory: Path
    settings: Settings
    """Only the model's settings and `cores` are used. Stored images are not accessed."""
    progress: Progress
    limit: int | None = None
    cache_directory: Path | None = None

    def map_with_progress[T, R](
        self, title: str, function: Callable[[T], R], items: Collection[T]
    ) -> Iterable[R]:
        """Apply `function` to `items` on `settings.cores` threads, in order, with a progress bar."""
        results = map_ordered(function, items, self.settings.cores)
        return self.progress.track(results, len(items), description=title)
