"""Kill (SIGKILL) and pause (SIGSTOP) each component of the distributed deployment under load."""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psycopg

from benchmarks.consistency_checker import ConsistencyChecker
from benchmarks.ingest import write_jpegs
from tests.support.processes import wait_until
from tests.support.services import DistributedDeployment, pause_process

IMAGE_COUNT = 60
RECOVERY_TIMEOUT_SECONDS = 60
BATCH_SIZES = 1, 1, 1, 3, 8
"""Images per add. The largest exceeds the ingest threads of a small machine, so its batches queue."""

DEADLINE_SECONDS = {"worker": 26, "gateway": 15, "search_service": 22, "redis": 7, "postgres": 46}
"""The documented limit on a request's wait for each paused component. For a gateway, it is the wait of
requests to other gateways for its write lock."""
READINESS_DEADLINE_SECONDS = 14
MARGIN_SECONDS = 3
"""Allowance for a request's normal work. A pause lasts its deadline plus twice this margin."""


def run(
    kills: int = 3, pause: str = ",".join(DEADLINE_SECONDS), clients: int = 4, seed: int = 0
) -> dict[str, object]:
    """Kill each component `kills` times, then pause each component named in `pause` past its deadline."""
    start_time = time.monotonic()
    with (
        TemporaryDirectory() as directory,
        DistributedDeployment(Path(directory), gateway_count=2) as deployment,
    ):
        jpegs = [file.read_bytes() for file in write_jpegs(Path(directory, "images"), IMAGE_COUNT)]
        injector = FaultInjector(deployment, jpegs, clients, random.Random(seed))
        with injector.run_clients():
            for _ in range(kills):
                for name in injector.rng.sample(list(injector.components), len(injector.components)):
                    if injector.is_serving:
                        injector.kill_component(name)
        pauses = {
            name: injector.pause_component(name) for name in pause.split(",") if name and injector.is_serving
        }
        if injector.is_serving:
            injector.checker.audit_collection()

    fault_counts = injector.checker.get_fault_counts()
    fault_counts["past_deadline"] = sum(report["past_deadline"] for report in pauses.values())
    return {
        "kills": dict(injector.kill_counts),
        "pauses": pauses,
        **fault_counts,
        "recovered": injector.is_serving,
        "passed": injector.is_serving and not any(fault_counts.values()),
        "slowest_recovery_seconds": injector.max_recovery_seconds,
        **injector.checker.get_totals(),
        "seconds": round(time.monotonic() - start_time),
    }


class FaultInjector:
    def __init__(
        self, deployment: DistributedDeployment, jpegs: list[bytes], client_count: int, rng: random.Random
    ) -> None:
        api_key = deployment.run("keys", "create", "--scope", "write", "--rate-limit", 10**9).stdout.strip()
        self.checker = ConsistencyChecker(deployment.url, api_key, jpegs)
        self.rng = rng
        self.components = {
            "worker": deployment.workers[0],
            "gateway": deployment.gateways[0],
            "search_service": deployment.search_services[0],
            "redis": deployment.redis,
            "postgres": deployment.postgres,
        }
        self.is_serving = True
        self.kill_counts: Counter[str] = Counter()
        self.max_recovery_seconds: dict[str, float] = {}
        self._deployment = deployment
        self._ids_by_client: list[list[int]] = [[] for _ in range(client_count)]

    @contextmanager
    def run_clients(self) -> Iterator[None]:
        """Send adds, deletes, searches and readiness probes until the `with` block exits."""
        stop_event = threading.Event()

        def probe_readiness() -> None:
            while not stop_event.wait(1):
                self.checker.probe_readiness()

        with ThreadPoolExecutor(len(self._ids_by_client) + 1) as pool:
            futures = [pool.submit(probe_readiness)] + [
                pool.submit(run_client, self.checker, owned_ids, random.Random(self.rng.random()), stop_event)
                for owned_ids in self._ids_by_client
            ]
            try:
                yield
            finally:
                stop_event.set()
        for future in futures:
            future.result()

    def kill_component(self, name: str) -> None:
        """Kill and restart only this component."""
        time.sleep(self.rng.uniform(0.2, 1.5))
        self.kill_counts[name] += 1
        with self.checker.allow_dropped_requests() if name == "gateway" else nullcontext():
            self.components[name].kill()
            time.sleep(self.rng.uniform(0, 0.5))
            self.components[name].start()
            self._wait_for_recovery(name, "kill")

    def pause_component(self, name: str) -> dict[str, Any]:
        """Pause a component, and report how long requests waited during the pause."""
        deadline = DEADLINE_SECONDS[name]
        with ExitStack() as clients, ExitStack() as pause:
            if name == "gateway":
                pause.enter_context(self._pause_gateway_in_write())
                clients.enter_context(self.run_clients())
            else:
                clients.enter_context(self.run_clients())
                time.sleep(self.rng.uniform(0.5, 1.5))
                pause.enter_context(pause_process(self.components[name]))
            start_time = time.monotonic()
            time.sleep(deadline + 2 * MARGIN_SECONDS)
            end_time = time.monotonic()
        self._wait_for_recovery(name, "pause")

        waits = self.checker.list_waits(start_time, end_time)
        deadlines = {"/readyz": min(deadline, READINESS_DEADLINE_SECONDS)}
        return {
            "deadline_seconds": deadline,
            "longest_wait_seconds": round(max(wait.seconds for wait in waits), 1),
            "past_deadline": sum(w.seconds > deadlines.get(w.path, deadline) + MARGIN_SECONDS for w in waits),
            "responses": dict(Counter(wait.outcome for wait in waits)),
        }

    @contextmanager
    def _pause_gateway_in_write(self) -> Iterator[None]:
        """Pause the second gateway while it holds the collection's write lock. Clients use the first."""
        gateway = self._deployment.gateways[1]
        with (
            ThreadPoolExecutor(1) as pool,
            psycopg.connect(self._deployment.postgres.get_url("segsearch")) as database,
        ):
            # A writer takes the collection's lock first, and then blocks on this table.
            database.execute("LOCK TABLE regions IN EXCLUSIVE MODE")
            pool.submit(self.checker.add_images, 1, gateway_url=gateway.url)
            wait_until(lambda: database.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
            with pause_process(gateway):
                database.rollback()
                yield

    def _wait_for_recovery(self, name: str, fault: str) -> None:
        """Wait until a new image can be added and found. Clear `is_serving` on timeout."""
        start_time = time.monotonic()
        while not ((added_ids := self.checker.add_images(1)) and self.checker.check_search(added_ids[0])):
            if time.monotonic() - start_time > RECOVERY_TIMEOUT_SECONDS:
                self.is_serving = False
                print(f"No recovery from {fault} of {name}:\n{self.components[name].log.read_text()[-4000:]}")
                return
            time.sleep(0.2)
        elapsed = round(time.monotonic() - start_time, 1)
        self.max_recovery_seconds[name] = max(elapsed, self.max_recovery_seconds.get(name, 0))
        print(f"Recovered from {fault} of {name} in {elapsed} s")


def run_client(
    checker: ConsistencyChecker, owned_ids: list[int], rng: random.Random, stop_event: threading.Event
) -> None:
    """Run one client until `stop_event` is set. It deletes only `owned_ids`, so results are predictable."""
    while not stop_event.is_set():
        if len(owned_ids) > 5 and rng.random() < 0.4:
            image_id = owned_ids.pop(rng.randrange(len(owned_ids)))
            changed_ids = [image_id] if checker.delete_image(image_id) else []
        else:
            changed_ids = checker.add_images(rng.choice(BATCH_SIZES))
            owned_ids += changed_ids
        if changed_ids:
            checker.check_search(rng.choice(changed_ids))
        else:
            stop_event.wait(0.25)
