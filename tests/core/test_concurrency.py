from segsearch.core import concurrency
from segsearch.core.concurrency import PeriodicTask
from segsearch.errors import NotFound
from tests.support.processes import wait_until


def test_periodic_task_survives_errors_and_logs_only_unexpected_ones(monkeypatch, caplog):
    monkeypatch.setattr(concurrency, "RETRY_DELAY_SECONDS", 0)
    errors, remaining_counts = [NotFound(), KeyError()], []

    def run_iteration():
        with task.suppress_and_log_errors("do the first part"):
            if errors:
                raise errors.pop()
        remaining_counts.append(len(errors))
        if len(remaining_counts) == 3:
            raise KeyError

    task = PeriodicTask("do a round", run_iteration, interval_seconds=0.001)
    task.start()
    wait_until(lambda: len(remaining_counts) > 3)
    task.close(wait=True)

    assert remaining_counts[:4] == [1, 0, 0, 0]
    assert caplog.messages == ["Could not do the first part.", "Could not do a round."]
