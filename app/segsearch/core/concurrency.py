"""Threading utilities: an ordered parallel map and periodic background tasks."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

from segsearch.errors import ModelMismatch, NotFound, Unavailable

log = logging.getLogger(__name__)

RETRY_DELAY_SECONDS = 30.0


class PeriodicTask:
    """Calls `callback` every `interval_seconds`. `task_name` completes the log message "Could not ..."."""

    def __init__(self, task_name: str, callback: Callable[[], None], interval_seconds: float) -> None:
        self._task_name = task_name
        self._callback = callback
        self._interval_seconds = self._delay_seconds = interval_seconds
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=task_name, daemon=True)

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def start(self) -> None:
        self._thread.start()

    def close(self, *, wait: bool = False) -> None:
        self._closed.set()
        if wait and self._thread.is_alive():
            self._thread.join()

    @contextmanager
    def suppress_and_log_errors(self, task_name: str) -> Iterator[None]:
        """Log and suppress an exception from `task_name`, so that the remaining collections are processed."""
        try:
            yield
        except Unavailable, NotFound, ModelMismatch:
            pass  # `Unavailable` is logged where it is raised. The others resolve by the next iteration.
        except Exception:
            log.exception("Could not %s.", task_name)
            self._delay_seconds = RETRY_DELAY_SECONDS

    def _run_loop(self) -> None:
        while not self.is_closed:
            self._delay_seconds = self._interval_seconds
            with self.suppress_and_log_errors(self._task_name):
                self._callback()
            self._closed.wait(self._delay_seconds)


def map_ordered[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], thread_count: int
) -> Iterator[Result]:
    """Yield `function(task)` in order, and start no task after one has raised.

    Tasks run in the caller's context, so logs keep the request id.
    """
    context, pool = copy_context(), ThreadPoolExecutor(thread_count)
    errors: list[Exception] = []

    def run_task(task: Task) -> Result:
        if errors:
            raise errors[0]
        try:
            return context.copy().run(function, task)
        except Exception as error:
            errors.append(error)
            raise

    try:
        yield from pool.map(run_task, tasks, buffersize=2 * thread_count)
    finally:
        pool.shutdown(cancel_futures=True)
