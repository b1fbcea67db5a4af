"""The job queue between gateways and workers: one Redis stream for queries and one for adds.

A stream entry holds only the id of its call, and stays until a worker replies. The call's jobs are in a hash
and its replies in a list. Both expire soon after the gateway stops waiting, so no image outlives its request
in Redis, whichever process fails. Jobs have no side effects, so they can safely run twice.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from msgspec import DecodeError
from redis import Redis, ResponseError

from segsearch.core import serialisation
from segsearch.core.types import Analysis, ModelInfo, Vector, WorkingCopy
from segsearch.errors import SegsearchError, Unavailable, UnreadablePhoto
from segsearch.redis_client import BLOCK_TIMEOUT_SECONDS

log = logging.getLogger(__name__)

URGENT_STREAM = "segsearch:jobs:urgent"
BULK_STREAM = "segsearch:jobs:bulk"
DEAD_LETTER_STREAM = "segsearch:jobs:set-aside"
JOB_STREAMS = URGENT_STREAM, BULK_STREAM
CONSUMER_GROUP = "workers"
HEARTBEAT_KEY = "segsearch:workers:alive"
PROBE_KEY = "segsearch:probe"
JOBS_KEY = "segsearch:call:{}:jobs"
REPLIES_KEY = "segsearch:call:{}:replies"

LEASE_TIMEOUT_SECONDS = 4
"""A worker that does not renew its lease on a job within this time is considered dead."""
CALL_TTL_SECONDS = 8
"""Lifetime of a call's jobs and replies after its gateway last polled for a reply."""
MAX_DELIVERIES = 3
MAX_DEAD_LETTERS = 100
DEAD_LETTER_TTL_SECONDS = 24 * 3600

_SUBMIT_SCRIPT = """
local max_length, call_id, ttl, ids = tonumber(ARGV[1]), ARGV[2], ARGV[3], {}
if redis.call('XLEN', KEYS[1]) + #ARGV - 3 > max_length then return {} end
for i = 4, #ARGV do
  ids[i - 3] = redis.call('XADD', KEYS[1], '*', 'call', call_id)
  redis.call('HSET', KEYS[2], ids[i - 3], ARGV[i])
end
redis.call('EXPIRE', KEYS[2], ttl)
return ids
"""
# Redis lets a script that starts with a deletion finish at `maxmemory`, so workers can drain the queue.
_REPLY_SCRIPT = """
local group, id, reply, ttl = unpack(ARGV)
redis.call('XDEL', KEYS[1], id)
redis.call('XACK', KEYS[1], group, id)
if redis.call('HDEL', KEYS[2], id) == 1 then
  redis.call('RPUSH', KEYS[3], reply)
  redis.call('EXPIRE', KEYS[3], ttl)
end
"""


@dataclass(frozen=True)
class Job:
    model: ModelInfo
    content: WorkingCopy | tuple[str, ...]
    """An image to analyse, or texts to encode."""
    request_id: str | None


@dataclass(frozen=True)
class Reply:
    analysis: Analysis | None = None
    text_vectors: tuple[Vector, ...] = ()
    error: tuple[str, str] | None = None
    """The error's code and message."""

    @classmethod
    def from_error(cls, error: SegsearchError) -> Self:
        return cls(error=(error.code, str(error)))


@dataclass(frozen=True)
class StreamEntry:
    stream: str
    id: bytes
    call_id: str


@dataclass(frozen=True)
class Delivery:
    entry: StreamEntry
    job: Job


class JobQueue:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis  # redis-py types every reply as a union of all possible reply types.

    def submit_jobs(self, stream: str, call_id: str, jobs: Sequence[Job], max_length: int) -> list[bytes]:
        """Add all `jobs` and return their ids, or add none if `stream` would exceed `max_length`."""
        arguments = max_length, call_id, CALL_TTL_SECONDS, *map(serialisation.encode, jobs)
        return list(self._redis.eval(_SUBMIT_SCRIPT, 2, stream, JOBS_KEY.format(call_id), *arguments))

    def pop_reply(self, call_id: str) -> tuple[bytes, Reply] | None:
        """Renew the call's TTL. Return the next job id and reply, or None after `BLOCK_TIMEOUT_SECONDS`."""
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.expire(JOBS_KEY.format(call_id), CALL_TTL_SECONDS)
        _, item = pipeline.blpop([REPLIES_KEY.format(call_id)], BLOCK_TIMEOUT_SECONDS).execute()
        try:
            return serialisation.decode(item[1], tuple[bytes, Reply]) if item else None
        except DecodeError as error:
            raise _make_release_mismatch_error(error) from error

    def cancel_jobs(self, stream: str, call_id: str, job_ids: Sequence[bytes]) -> None:
        pipeline = self._redis.pipeline(transaction=False).xdel(stream, *job_ids)
        pipeline.delete(JOBS_KEY.format(call_id), REPLIES_KEY.format(call_id)).execute()

    def get_length(self, stream: str) -> int:
        return int(self._redis.xlen(stream))

    def check_server(self) -> None:
        """Raise `RedisError` unless Redis accepts writes and multi-key commands, as the queue requires."""
        self._redis.pipeline(transaction=False).exists(*JOB_STREAMS).set(PROBE_KEY, 1, px=1).execute()

    def has_workers(self) -> bool:
        return bool(self._redis.exists(HEARTBEAT_KEY))

    def create_consumer_groups(self) -> None:
        """Create the streams and their consumer group if they are missing, as after a Redis restart."""
        for stream in JOB_STREAMS:
            if not (self._redis.exists(stream) and self._redis.xinfo_groups(stream)):
                with suppress(ResponseError):  # Another worker created it concurrently.
                    self._redis.xgroup_create(stream, CONSUMER_GROUP, "0", mkstream=True)

    def read_jobs(self, worker_name: str, max_count: int) -> list[Delivery]:
        """Return new jobs, blocking up to `BLOCK_TIMEOUT_SECONDS`. Urgent jobs are read before bulk jobs."""
        read = partial(self._redis.xreadgroup, CONSUMER_GROUP, worker_name, count=max_count)
        block_ms = BLOCK_TIMEOUT_SECONDS * 1000
        streams = read({URGENT_STREAM: ">"}) or read(dict.fromkeys(JOB_STREAMS, ">"), block=block_ms)
        return [delivery for name, items in streams for delivery in self._load_jobs(name.decode(), items)]

    def reclaim_expired_job(self, worker_name: str) -> Delivery | None:
        """Claim one job whose lease has expired. Dead-letter those that reached `MAX_DELIVERIES`."""
        idle_ms = LEASE_TIMEOUT_SECONDS * 1000
        for stream in JOB_STREAMS:
            for job in self._redis.xpending_range(stream, CONSUMER_GROUP, "-", "+", 100, idle=idle_ms):
                # The result is empty if another worker claimed the job first, or if it was cancelled.
                items = self._redis.xclaim(stream, CONSUMER_GROUP, worker_name, idle_ms, [job["message_id"]])
                for delivery in self._load_jobs(stream, items):
                    if job["times_delivered"] < MAX_DELIVERIES:
                        return delivery
                    error = (
                        UnreadablePhoto(f"{MAX_DELIVERIES} workers crashed while analysing this image.")
                        if isinstance(delivery.job.content, WorkingCopy)
                        else Unavailable(f"{MAX_DELIVERIES} workers crashed while encoding this text.")
                    )
                    self._move_to_dead_letter(delivery.entry, error, delivery.job.request_id)
        return None

    def renew_leases(self, worker_name: str, deliveries: Sequence[Delivery]) -> None:
        """Refresh the worker heartbeat and renew the leases on `deliveries`."""
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.set(HEARTBEAT_KEY, worker_name, ex=LEASE_TIMEOUT_SECONDS)
        for entry in (delivery.entry for delivery in deliveries):
            pipeline.xclaim(entry.stream, CONSUMER_GROUP, worker_name, 0, [entry.id], justid=True)
        pipeline.execute()

    def send_replies(self, replies: Sequence[tuple[StreamEntry, Reply]]) -> None:
        """Delete each job, and send its reply unless the job was cancelled or already has one."""
        pipeline = self._redis.pipeline(transaction=False)
        for entry, reply in replies:
            keys = entry.stream, JOBS_KEY.format(entry.call_id), REPLIES_KEY.format(entry.call_id)
            message = serialisation.encode((entry.id, reply))
            pipeline.eval(_REPLY_SCRIPT, 3, *keys, CONSUMER_GROUP, entry.id, message, CALL_TTL_SECONDS)
        pipeline.execute()

    def delete_idle_consumers(self) -> None:
        for stream in JOB_STREAMS:
            for consumer in self._redis.xinfo_consumers(stream, CONSUMER_GROUP):
                if not consumer["pending"] and consumer["idle"] > 3600 * 1000:
                    self._redis.xgroup_delconsumer(stream, CONSUMER_GROUP, consumer["name"])

    def delete_legacy_dead_letters(self) -> None:
        """Delete the dead letters of release 0.1.0, which contain images."""
        for entry_id, fields in self._redis.xrange(DEAD_LETTER_STREAM):
            if b"job" in fields:
                self._redis.xdel(DEAD_LETTER_STREAM, entry_id)

    def _load_jobs(self, stream: str, items: list[tuple[bytes, dict[bytes, bytes]]]) -> list[Delivery]:
        """Fetch the jobs of stream `items`. Drop expired jobs, and dead-letter undecodable ones."""
        entries = [
            StreamEntry(stream, entry_id, fields.get(b"call", b"").decode(errors="replace"))
            for entry_id, fields in items
            if fields
        ]
        pipeline, deliveries = self._redis.pipeline(transaction=False), []
        for entry in entries:
            pipeline.hget(JOBS_KEY.format(entry.call_id), entry.id)
        for entry, data in zip(entries, pipeline.execute(), strict=True):
            if not entry.call_id:
                self._move_to_dead_letter(entry, _make_release_mismatch_error("The job has no call id"))
            elif data is None:
                self.send_replies([(entry, Reply())])
            else:
                try:
                    deliveries.append(Delivery(entry, serialisation.decode(data, Job)))
                except (DecodeError, UnicodeDecodeError) as error:
                    self._move_to_dead_letter(entry, _make_release_mismatch_error(error))
        return deliveries

    def _move_to_dead_letter(
        self, entry: StreamEntry, error: SegsearchError, request_id: str | None = None
    ) -> None:
        """Fail the job with `error`, and record the cause. The record has none of the job's content."""
        fields = {"stream": entry.stream, "request_id": request_id or "", "code": error.code}
        fields["detail"] = str(error)
        log.error("Job dead-lettered: %s", error, extra={"request_id": request_id})
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.xadd(DEAD_LETTER_STREAM, fields, maxlen=MAX_DEAD_LETTERS, approximate=False)
        # At `maxmemory` the record is lost, but the job is still deleted.
        pipeline.expire(DEAD_LETTER_STREAM, DEAD_LETTER_TTL_SECONDS).execute(raise_on_error=False)
        self.send_replies([(entry, Reply.from_error(error))])


def _make_release_mismatch_error(cause: object) -> Unavailable:
    return Unavailable(f"Queue message cannot be decoded ({cause}). Run one release on gateways and workers.")
