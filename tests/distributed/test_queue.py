"""The job queue, with real Redis and workers that run a fake model."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from segsearch import logging_config, redis_client
from segsearch.core import serialisation
from segsearch.core.types import Analysis
from segsearch.errors import InvalidRequest, ModelUnavailable, Unavailable, UnreadablePhoto
from segsearch.inference import job_queue
from segsearch.inference.job_queue import (
    BULK_STREAM,
    CONSUMER_GROUP,
    DEAD_LETTER_STREAM,
    HEARTBEAT_KEY,
    JOB_STREAMS,
    JOBS_KEY,
    LEASE_TIMEOUT_SECONDS,
    MAX_DELIVERIES,
    PROBE_KEY,
    URGENT_STREAM,
    Job,
    JobQueue,
)
from segsearch.inference.local import LocalInference
from segsearch.inference.remote import QueueInference
from segsearch.redis_client import connect_redis
from segsearch.vision.registry import get_model_info
from segsearch_workers import worker as worker_module
from segsearch_workers.worker import Worker
from tests.distributed.fake_inference import MODEL, FakeModel, create_inference, make_working_copies
from tests.support.processes import Process, find_free_port, wait_until
from tests.support.programs import ROOT
from tests.support.redis import Redis
from tests.support.services import pause_process

PIXELS = b"private pixels"


@pytest.fixture
def queue(redis):
    with connect_redis(redis.url) as connection:
        yield JobQueue(connection)


@pytest.fixture
def submit_images(queue):
    """A function that enqueues images as a gateway does, and returns a future of their outcomes."""

    def submit_images(*contents, urgent=False, max_length=100, timeout_seconds=90):
        inference = QueueInference(queue, max_length, timeout_seconds)
        return pool.submit(inference.analyse_images, MODEL, make_working_copies(*contents), urgent=urgent)

    with ThreadPoolExecutor(8, initializer=logging_config.request_id.set, initargs=["request-1"]) as pool:
        yield submit_images


@pytest.fixture
def worker_process(redis, tmp_path):
    command = [sys.executable, "-m", "tests.distributed.fake_inference", redis.url]
    process = Process(command, {}, tmp_path / "worker.log", cwd=ROOT)
    yield process
    process.kill()


@contextmanager
def run_worker(queue, thread_count=1, batch_size=1):
    model = FakeModel()
    model.worker = Worker(queue, create_inference(model), thread_count, batch_size)
    with model.worker.run_in_background():
        try:
            yield model
        finally:
            model.resume_event.set()


def get_result_widths(future):
    return [analysis.width for analysis in future.result()]


def get_readiness_error(component):
    try:
        component.check_ready()
    except Unavailable as error:
        return str(error)
    return ""


def dump_redis(redis):
    """Return an uncompressed snapshot, which also contains stream entries that are only marked deleted."""
    redis.client.config_set("rdbcompression", "no")
    redis.client.save()
    return redis.log.with_name("dump.rdb").read_bytes()


def test_jobs_are_batched_across_requests_and_routed_back(queue, submit_images):
    first_future = submit_images(b"a", b"a", b"a")
    wait_until(lambda: queue.get_length(BULK_STREAM) == 3)
    second_future = submit_images(b"b", b"b")
    wait_until(lambda: queue.get_length(BULK_STREAM) == 5)
    with run_worker(queue, batch_size=4) as model:
        assert (get_result_widths(first_future), get_result_widths(second_future)) == ([0, 1, 2], [0, 1])
    assert model.batches == [[b"a", b"a", b"a", b"b"], [b"b"]]


def test_urgent_job_runs_before_earlier_bulk_jobs(queue, submit_images):
    with run_worker(queue) as model:
        add_future = submit_images(b"wait", b"add", b"add")
        wait_until(lambda: model.batches)
        query_future = submit_images(b"query", urgent=True)
        wait_until(lambda: queue.get_length(URGENT_STREAM))
        model.resume_event.set()
        assert (get_result_widths(add_future), get_result_widths(query_future)) == ([0, 1, 2], [0])
    assert model.batches == [[b"wait"], [b"query"], [b"add"], [b"add"]]


def test_job_of_dead_worker_is_redelivered(redis, queue, submit_images, worker_process):
    worker_process.start().wait_until(queue.has_workers)
    future = submit_images(b"wait")
    wait_until(lambda: redis.client.xpending(BULK_STREAM, CONSUMER_GROUP)["pending"])
    worker_process.kill()
    with run_worker(queue) as model:
        model.resume_event.set()
        assert get_result_widths(future) == [0]


def test_slow_job_is_not_reclaimed_from_live_worker(queue, submit_images):
    with run_worker(queue) as slow_model:
        future = submit_images(b"wait")
        wait_until(lambda: slow_model.batches)
        with run_worker(queue) as other_model:
            time.sleep(LEASE_TIMEOUT_SECONDS + 2)
            slow_model.resume_event.set()
            assert get_result_widths(future) == [0]
    assert other_model.batches == []


def test_poison_job_is_dead_lettered_and_rest_of_batch_succeeds(redis, submit_images, worker_process):
    future, crash_count = submit_images(b"before", b"kill", b"after"), 0
    worker_process.start()
    while not future.done():
        wait_until(lambda: future.done() or worker_process.popen.poll() is not None)
        if worker_process.popen.poll() is not None:
            crash_count += 1
            worker_process.start()

    first_outcome, poison_outcome, last_outcome = future.result()
    assert (first_outcome.width, type(poison_outcome), last_outcome.width) == (0, UnreadablePhoto, 2)
    assert crash_count == MAX_DELIVERIES
    [(_, dead_letter)] = redis.client.xrange(DEAD_LETTER_STREAM)
    assert (dead_letter[b"code"], dead_letter[b"request_id"]) == (b"unreadable_photo", b"request-1")
    assert b"kill" not in dump_redis(redis)


def test_failed_batch_is_retried_per_image(queue, submit_images):
    with run_worker(queue, batch_size=2) as model:
        assert get_result_widths(submit_images(b"raise once", b"other")) == [0, 1]
    assert model.batches == [[b"raise once", b"other"], [b"raise once"], [b"other"]]


def test_model_exception_fails_only_its_image(queue, submit_images):
    with run_worker(queue, batch_size=2) as model:
        assert list(map(type, submit_images(b"raise", b"other").result())) == [UnreadablePhoto, Analysis]
        wait_until(lambda: not get_readiness_error(model.worker))


def test_text_jobs_are_urgent_and_fail_independently(queue, submit_images):
    inference, calls = QueueInference(queue, 10, 90), [["a", "ñandú"], ["too long"], ["raise"]]
    image_future = submit_images(b"image", urgent=True)
    with ThreadPoolExecutor() as pool:
        valid, too_long, failing = (pool.submit(inference.encode_texts, MODEL, texts) for texts in calls)
        wait_until(lambda: queue.get_length(URGENT_STREAM) == 4)
        with run_worker(queue, batch_size=8):
            vectors = valid.result()
            assert [(v.tolist(), v.dtype) for v in vectors] == [([1, 1], "float32"), ([5, 1], "float32")]
            assert (type(too_long.exception()), type(failing.exception())) == (InvalidRequest, Unavailable)
            assert get_result_widths(image_future) == [0]


def test_worker_encodes_texts_with_real_model(queue):
    model, local_inference = get_model_info("siglip2-base"), LocalInference("cpu", 1, None)
    inference, texts = QueueInference(queue, 10, 600), ["a cat", "eine Katze"]
    with Worker(queue, local_inference, 1, 1).run_in_background():
        vectors = inference.encode_texts(model, texts)
        with pytest.raises(InvalidRequest, match="64"):
            inference.encode_texts(model, ["cat " * 65])
    np.testing.assert_array_equal(vectors, local_inference.encode_texts(model, texts))
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1], atol=1e-4)
    assert np.shape(vectors) == (2, model.dimensions)


def test_worker_error_propagates_to_caller(queue, submit_images):
    with run_worker(queue), pytest.raises(ModelUnavailable, match="is missing"):
        submit_images(b"unavailable").result()


def test_full_bulk_queue_rejects_batch_but_accepts_urgent_jobs(queue, submit_images):
    add_future = submit_images(b"a", b"a", max_length=3)
    wait_until(lambda: queue.get_length(BULK_STREAM) == 2)
    with pytest.raises(Unavailable, match="full"):
        submit_images(b"b", b"b", max_length=3).result()
    query_future = submit_images(b"q", b"q", urgent=True, max_length=3)
    wait_until(lambda: queue.get_length(URGENT_STREAM) == 2)
    with run_worker(queue) as model:
        assert get_result_widths(add_future) == get_result_widths(query_future) == [0, 1]
    assert [b"b"] not in model.batches


def test_job_is_removed_after_timeout(redis, queue, submit_images):
    with pytest.raises(Unavailable, match="No worker"):
        submit_images(PIXELS, timeout_seconds=1).result()
    assert queue.get_length(BULK_STREAM) == 0
    assert PIXELS not in dump_redis(redis)


def test_late_reply_is_not_stored(redis, queue, submit_images):
    with run_worker(queue) as model:
        wait_until(queue.has_workers)
        with pytest.raises(Unavailable, match="No worker"):
            submit_images(b"wait", timeout_seconds=1).result()
    assert (model.completed_images, redis.client.keys("segsearch:call:*")) == ([b"wait"], [])


def test_job_of_dead_gateway_expires_but_awaited_job_does_not(redis, queue, submit_images, monkeypatch):
    monkeypatch.setattr(job_queue, "CALL_TTL_SECONDS", 3)
    future = submit_images(b"awaited")
    wait_until(lambda: queue.get_length(BULK_STREAM))
    queue.submit_jobs(BULK_STREAM, "abandoned", [Job(MODEL, *make_working_copies(PIXELS), None)], 10)
    assert PIXELS in dump_redis(redis)
    wait_until(lambda: PIXELS not in dump_redis(redis), poll_interval=0.5)
    with run_worker(queue) as model:
        assert get_result_widths(future) == [0]
        wait_until(lambda: queue.get_length(BULK_STREAM) == 0)
    assert model.batches == [[b"awaited"]]


@pytest.mark.parametrize("payload", [b"\xc1" + PIXELS, serialisation.encode({"new_field": PIXELS})])
def test_undecodable_job_is_dead_lettered_and_fails_alone(redis, queue, submit_images, payload):
    failing_future = submit_images(b"replaced")
    [(job_id, fields)] = wait_until(lambda: redis.client.xrange(BULK_STREAM))
    redis.client.hset(JOBS_KEY.format(fields[b"call"].decode()), job_id, payload)
    other_future = submit_images(b"other")
    wait_until(lambda: queue.get_length(BULK_STREAM) == 2)
    with run_worker(queue, batch_size=2):
        with pytest.raises(Unavailable, match="cannot be decoded"):
            failing_future.result()
        assert get_result_widths(other_future) == [0]
    assert (queue.get_length(BULK_STREAM), queue.get_length(DEAD_LETTER_STREAM)) == (0, 1)
    assert PIXELS not in dump_redis(redis)


def test_jobs_and_dead_letters_of_first_release_are_deleted(redis, queue):
    for stream in BULK_STREAM, DEAD_LETTER_STREAM:
        redis.client.xadd(stream, {"job": serialisation.encode({"photo": {"jpeg": PIXELS}})})
    with run_worker(queue):
        wait_until(lambda: queue.get_length(BULK_STREAM) == 0)
    assert queue.get_length(DEAD_LETTER_STREAM) == 1
    assert PIXELS not in dump_redis(redis)


def test_redis_restart_fails_in_flight_requests_and_worker_recovers(redis, queue, submit_images):
    with run_worker(queue) as model:
        future = submit_images(b"wait")
        wait_until(lambda: model.batches)
        redis.kill()
        with pytest.raises(Unavailable, match="Redis"):
            future.result()
        redis.start().wait_until(redis.is_ready)
        model.resume_event.set()
        assert get_result_widths(submit_images(b"a")) == [0]


def test_completed_jobs_leave_no_data_in_redis(redis, queue, submit_images):
    def get_used_memory():
        return redis.client.info("memory")["used_memory_dataset"]

    content = bytes(100_000)
    with run_worker(queue, thread_count=2, batch_size=4):
        submit_images(*[content] * 10).result()
        initial_memory = get_used_memory()
        for index in range(100):
            submit_images(*[content] * 10, urgent=index % 2).result()
        assert {key.decode() for key in redis.client.scan_iter()} <= {*JOB_STREAMS, HEARTBEAT_KEY, PROBE_KEY}
        assert [redis.client.xpending(stream, CONSUMER_GROUP)["pending"] for stream in JOB_STREAMS] == [0, 0]
        assert get_used_memory() - initial_memory < 5e6, "memory grew after 100 MB of jobs"


def test_stopped_worker_completes_current_job_and_reads_no_more(queue, submit_images):
    with run_worker(queue) as model:
        running_future = submit_images(b"wait")
        wait_until(lambda: model.batches)
        queued_future = submit_images(b"queued")
        wait_until(lambda: queue.get_length(BULK_STREAM) == 2)
        model.worker.stop()
    assert (get_result_widths(running_future), model.batches) == ([0], [[b"wait"]])
    with run_worker(queue):
        assert get_result_widths(queued_future) == [0]


def test_readiness_fails_while_batch_is_stuck_or_redis_is_down(redis, queue, submit_images, monkeypatch):
    monkeypatch.setattr(worker_module, "BATCH_TIMEOUT_SECONDS", 2)
    with run_worker(queue) as model:
        wait_until(lambda: not get_readiness_error(model.worker))
        future = submit_images(b"wait")
        assert wait_until(lambda: get_readiness_error(model.worker))
        model.resume_event.set()
        future.result()
        assert wait_until(lambda: not get_readiness_error(model.worker))
        redis.kill()
        assert wait_until(lambda: get_readiness_error(model.worker))


def test_broken_model_returns_unavailable_and_fails_readiness(queue, submit_images):
    with run_worker(queue) as model:
        wait_until(lambda: not get_readiness_error(model.worker))
        model.is_broken = True
        with pytest.raises(Unavailable, match="model failed"):
            submit_images(b"image").result()
        assert "model failed" in get_readiness_error(model.worker)


def test_redis_at_maxmemory_is_reported_and_running_job_completes(redis, queue, submit_images):
    with run_worker(queue) as model:
        running_future = submit_images(b"wait")
        wait_until(lambda: model.batches)
        redis.client.config_set("maxmemory", 1)
        with pytest.raises(Unavailable, match="maxmemory"):
            submit_images(b"rejected").result()
        assert "maxmemory" in get_readiness_error(QueueInference(queue, 10, 90))
        model.resume_event.set()
        assert get_result_widths(running_future) == [0]
        wait_until(lambda: "maxmemory" in get_readiness_error(model.worker))
        redis.client.config_set("maxmemory", 0)
        assert get_result_widths(submit_images(b"accepted")) == [0]


@pytest.mark.parametrize("has_slots", [True, False])
def test_cluster_node_as_queue_is_unready_and_names_cause(tmp_path, has_slots):
    node = Redis(tmp_path)
    node.command += ["--cluster-enabled", "yes", "--cluster-port", find_free_port()]
    with node, connect_redis(node.url) as connection:
        if has_slots:
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            wait_until(lambda: node.client.cluster("info")["cluster_state"] == "ok")
        inference = QueueInference(queue := JobQueue(connection), 10, 90)
        with run_worker(queue) as model:
            wait_until(lambda: "Redis Cluster" in get_readiness_error(model.worker))
            assert "Redis Cluster" in get_readiness_error(inference)
            with pytest.raises(Unavailable, match="Redis Cluster"):
                inference.analyse_images(MODEL, make_working_copies(b"image"), urgent=True)


def test_request_times_out_while_redis_is_paused(redis, monkeypatch):
    monkeypatch.setattr(redis_client, "COMMAND_TIMEOUT_SECONDS", 0.2)
    with connect_redis(redis.url) as connection, pause_process(redis):
        inference = QueueInference(JobQueue(connection), 10, 90)
        with pytest.raises(Unavailable, match=r"Redis did not respond within 0\.2 s"):
            inference.analyse_images(MODEL, make_working_copies(b"image"), urgent=True)
