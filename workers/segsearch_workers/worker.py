"""The inference worker: reads jobs from the queue, runs the model and sends the replies."""

import logging
import math
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

from prometheus_client import CollectorRegistry, Counter, Histogram
from redis import RedisError

from segsearch.core.types import Analysis, WorkingCopy
from segsearch.errors import SegsearchError, Unavailable
from segsearch.inference.base import Inference
from segsearch.inference.job_queue import LEASE_TIMEOUT_SECONDS, URGENT_STREAM, Delivery, JobQueue, Reply
from segsearch.redis_client import describe_redis_error

log = logging.getLogger(__name__)

GPU_THREAD_COUNT = 4
HEARTBEAT_INTERVAL_SECONDS = 1.0
BATCH_TIMEOUT_SECONDS = 300
"""A longer batch fails the readiness check. The limit allows for downloading a model first."""


@dataclass
class _ConsumerState:
    """State of one thread that reads and runs batches of jobs."""

    deliveries: Sequence[Delivery] = ()
    last_poll_time: float = math.inf
    """The monotonic time at which the thread last polled the queue."""


class Worker:
    """A pool of consumer threads: one per CPU core, or several per GPU to overlap decoding and inference."""

    def __init__(self, queue: JobQueue, inference: Inference, thread_count: int, batch_size: int) -> None:
        self._queue = queue
        self._inference = inference
        self._batch_size = batch_size
        self._name = secrets.token_hex(6)
        self._consumers = [_ConsumerState() for _ in range(thread_count)]
        self._stop_event = threading.Event()
        self._queue_initialised = threading.Event()
        self._last_heartbeat_time = -math.inf
        self._last_redis_error = ""
        self._next_reclaim_time = 0.0

        self.metrics = CollectorRegistry()
        self._job_counter = Counter("segsearch_jobs", "Jobs completed.", ["outcome"], registry=self.metrics)
        self._duration_histogram = Histogram(
            "segsearch_batch_seconds", "Time to run a batch.", registry=self.metrics
        )

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Process jobs until the `with` block exits, then finish the jobs in progress."""
        threads = [threading.Thread(target=self._consume_jobs, args=[state]) for state in self._consumers]
        heartbeat_thread = threading.Thread(target=self._send_heartbeats, args=(threads,))
        try:
            for thread in *threads, heartbeat_thread:
                thread.start()
            log.info("Worker started.", extra={"worker": self._name})
            yield
        finally:
            self.stop()
            heartbeat_thread.join()

    def stop(self) -> None:
        """Stop reading new jobs."""
        self._stop_event.set()

    def check_ready(self) -> None:
        """Raise `Unavailable` unless this worker is processing jobs."""
        now = time.monotonic()
        if now - self._last_heartbeat_time > LEASE_TIMEOUT_SECONDS:
            raise Unavailable(self._last_redis_error or f"No heartbeat for {LEASE_TIMEOUT_SECONDS} s.")
        if any(now - consumer.last_poll_time > BATCH_TIMEOUT_SECONDS for consumer in self._consumers):
            raise Unavailable(f"A batch has run for over {BATCH_TIMEOUT_SECONDS} s. Restart this worker.")
        self._inference.check_ready()

    def _send_heartbeats(self, threads: list[threading.Thread]) -> None:
        while live_threads := [thread for thread in threads if thread.is_alive()]:
            with self._suppress_and_log_errors():
                self._queue.create_consumer_groups()
                if not self._queue_initialised.is_set():
                    self._queue.delete_legacy_dead_letters()
                    self._queue_initialised.set()
                deliveries = [delivery for consumer in self._consumers for delivery in consumer.deliveries]
                self._queue.renew_leases(self._name, deliveries)
                self._queue.check_server()
                self._last_heartbeat_time, self._last_redis_error = time.monotonic(), ""
                self._queue.delete_idle_consumers()
            live_threads[0].join(HEARTBEAT_INTERVAL_SECONDS)

    def _consume_jobs(self, consumer: _ConsumerState) -> None:
        while not self._stop_event.is_set():
            if not self._queue_initialised.wait(HEARTBEAT_INTERVAL_SECONDS):
                continue
            consumer.last_poll_time = time.monotonic()
            with self._suppress_and_log_errors():
                # Only one thread reclaims jobs, and it runs them unbatched, so that an image that crashes
                # workers does not repeatedly fail the other jobs of its batch.
                reclaimed = self._reclaim_job() if consumer is self._consumers[0] else []
                consumer.deliveries = reclaimed or self._queue.read_jobs(self._name, self._batch_size)
                for batch in _group_into_batches(consumer.deliveries):
                    self._run_batch(batch)
            consumer.deliveries = ()

    def _reclaim_job(self) -> list[Delivery]:
        if time.monotonic() >= self._next_reclaim_time:
            if delivery := self._queue.reclaim_expired_job(self._name):
                return [delivery]
            self._next_reclaim_time = time.monotonic() + HEARTBEAT_INTERVAL_SECONDS
        return []

    def _run_batch(self, batch: list[Delivery]) -> None:
        try:
            with self._duration_histogram.time():
                replies = self._compute_replies(batch)
        except SegsearchError as error:
            replies = [Reply.from_error(error)] * len(batch)
        results = list(zip(batch, replies, strict=True))
        self._queue.send_replies([(delivery.entry, reply) for delivery, reply in results])
        for delivery, reply in results:
            outcome, message = reply.error or ("analysed" if reply.analysis else "encoded", "job")
            self._job_counter.labels(outcome).inc()
            log_fields = {"request_id": delivery.job.request_id, "batch": len(batch)}
            log.log(logging.ERROR if reply.error else logging.INFO, "%s", message, extra=log_fields)

    def _compute_replies(self, batch: list[Delivery]) -> list[Reply]:
        job, is_urgent = batch[0].job, batch[0].entry.stream == URGENT_STREAM
        if not isinstance(job.content, WorkingCopy):
            return [Reply(text_vectors=tuple(self._inference.encode_texts(job.model, job.content)))]
        working_copies = [cast(WorkingCopy, delivery.job.content) for delivery in batch]
        return [
            Reply(outcome) if isinstance(outcome, Analysis) else Reply.from_error(outcome)
            for outcome in self._inference.analyse_images(job.model, working_copies, urgent=is_urgent)
        ]

    @contextmanager
    def _suppress_and_log_errors(self) -> Iterator[None]:
        """Log and suppress an exception. Jobs left without a reply are reclaimed when their lease ends."""
        try:
            yield
        except RedisError as error:
            self._last_redis_error = describe_redis_error(error)
            log.warning("%s Cause: %s", self._last_redis_error, error)
            time.sleep(HEARTBEAT_INTERVAL_SECONDS / 2)
        except Exception:
            log.exception("Unexpected worker error.")


def _group_into_batches(deliveries: Sequence[Delivery]) -> list[list[Delivery]]:
    """Group image jobs by stream and model. A text job is its own batch, since one text can fail it."""
    batches = defaultdict[object, list[Delivery]](list)
    for delivery in deliveries:
        is_image = isinstance(delivery.job.content, WorkingCopy)
        batches[(delivery.entry.stream, delivery.job.model) if is_image else delivery.entry].append(delivery)
    return list(batches.values())
