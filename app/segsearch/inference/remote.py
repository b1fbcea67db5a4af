"""Inference on remote workers, through the job queue."""

import secrets
import time
from collections.abc import Sequence

from segsearch import logging_config
from segsearch.core.types import Analysis, ModelInfo, Vector, WorkingCopy
from segsearch.errors import Unavailable, UnreadablePhoto, make_error_from_code
from segsearch.inference.job_queue import BULK_STREAM, URGENT_STREAM, Job, JobQueue, Reply
from segsearch.redis_client import translate_redis_errors


class QueueInference:
    def __init__(self, queue: JobQueue, max_length: int, timeout_seconds: float) -> None:
        self._queue = queue
        self._max_length = max_length
        self._timeout_seconds = timeout_seconds

    def analyse_images(
        self, model: ModelInfo, working_copies: Sequence[WorkingCopy], *, urgent: bool
    ) -> Sequence[Analysis | UnreadablePhoto]:
        replies = self._run_jobs(URGENT_STREAM if urgent else BULK_STREAM, model, working_copies)
        return list(map(_unwrap_analysis, replies))

    def encode_texts(self, model: ModelInfo, texts: Sequence[str]) -> list[Vector]:
        [reply] = self._run_jobs(URGENT_STREAM, model, [tuple(texts)])
        if reply.error:
            raise make_error_from_code(*reply.error)
        return list(reply.text_vectors)

    @translate_redis_errors()
    def check_ready(self) -> None:
        self._queue.check_server()
        if not self._queue.has_workers():
            raise Unavailable("No worker is running. Start `segsearch worker`.")

    @translate_redis_errors()
    def _run_jobs(
        self, stream: str, model: ModelInfo, contents: Sequence[WorkingCopy | tuple[str, ...]]
    ) -> list[Reply]:
        """Submit one job for each of `contents`, and return the replies in the same order."""
        call_id, deadline = secrets.token_hex(12), time.monotonic() + self._timeout_seconds
        jobs = [Job(model, content, logging_config.request_id.get()) for content in contents]
        job_ids = self._queue.submit_jobs(stream, call_id, jobs, self._max_length)
        if len(job_ids) < len(jobs):
            raise Unavailable(f"The job queue is full (SEGSEARCH_MAX_QUEUE={self._max_length}).")
        replies: dict[bytes, Reply] = {}
        while len(replies) < len(jobs):
            if time.monotonic() > deadline:
                self._queue.cancel_jobs(stream, call_id, job_ids)
                raise Unavailable(f"No worker replied in {self._timeout_seconds} s (SEGSEARCH_JOB_SECONDS).")
            if item := self._queue.pop_reply(call_id):
                replies.update([item])
        return [replies[job_id] for job_id in job_ids]


def _unwrap_analysis(reply: Reply) -> Analysis | UnreadablePhoto:
    if reply.analysis:
        return reply.analysis
    assert reply.error
    error = make_error_from_code(*reply.error)
    if isinstance(error, UnreadablePhoto):
        return error
    raise error
