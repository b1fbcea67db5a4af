"""Route policies, concurrency limits and slow uploads."""

import asyncio
import os
import tempfile

import httpx
import pytest
from limits.storage import MemoryStorage
from prometheus_client import CollectorRegistry

from segsearch.api.app import create_app
from segsearch.api.middleware import admission
from segsearch.api.middleware.admission import MIN_CONCURRENCY, ConcurrencyLimit
from segsearch.api.policy import RoutePolicy, iter_route_policies
from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.settings import Settings
from tests.support.api_client import assert_problem

MAX_IN_FLIGHT = Settings.model_fields["max_in_flight"].default
JSON_HEADERS = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def local_services(tmp_path_factory):
    with open_embedded_services(Settings(data=tmp_path_factory.mktemp("admission"))) as services:
        yield services


@pytest.fixture
def app(local_services):
    return create_app(local_services, MemoryStorage(), CollectorRegistry())


@pytest.fixture
def client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


async def start_slow_search(client, resume_event, sent_bytes=50):
    """Return the task of a search that has sent `sent_bytes`, and sends the rest after `resume_event`."""
    started_event = asyncio.Event()

    async def iter_body():
        yield b" " * sent_bytes
        started_event.set()
        await resume_event.wait()
        yield b'{"concepts": ["cat"]}'

    task = asyncio.create_task(client.post("/search", content=iter_body(), headers=JSON_HEADERS))
    await asyncio.wait_for(started_event.wait(), 60)
    return task


def test_route_policies_are_as_documented(app):
    policies = {route.operation_id: policy for route, policy in iter_route_policies(app) if policy.scope}

    def select_operations(**values):
        return {name for name, policy in policies.items() if values.items() <= vars(policy).items()}

    assert select_operations(scope="admin") == {
        "rebuild_tree",
        "set_signatures",
        "create_collection",
        "delete_collection",
    }
    assert select_operations(scope="write") >= {
        "add_image",
        "add_images",
        "update_image",
        "delete_image",
        "teach_concept",
        "delete_concept",
    }
    assert select_operations(admission="adds") == {"add_image", "add_images"}
    assert select_operations(admission="queries", body_limit="file") == {
        "query",
        "search",
        "tag_photo",
        "preview",
    }
    assert select_operations(accepts_signed_url=True) == {"get_thumbnail"}
    assert None not in policies


def test_route_without_policy_prevents_start_up(app):
    app.post("/facets")(lambda: None)
    with pytest.raises(TypeError, match="/facets has no @RoutePolicy"):
        app.build_middleware_stack()


def test_slow_uploads_do_not_block_searches(client):
    async def run():
        resume_event = asyncio.Event()
        slow_tasks = [await start_slow_search(client, resume_event) for _ in range(MAX_IN_FLIGHT)]
        assert (await client.post("/search", json={"concepts": ["cat"]})).status_code == 200
        resume_event.set()
        assert {response.status_code for response in await asyncio.gather(*slow_tasks)} == {200}

    asyncio.run(run())


def test_upload_over_limit_aborts_slowest_upload(client, monkeypatch):
    async def run():
        resume_event = asyncio.Event()
        fast_task = await start_slow_search(client, resume_event, sent_bytes=1_000_000)
        slow_task = await start_slow_search(client, resume_event, sent_bytes=1)
        assert (await client.post("/search", json={"concepts": ["cat"]})).status_code == 200
        assert "slowest" in assert_problem(await slow_task, 503, "unavailable")
        resume_event.set()
        assert (await fast_task).status_code == 200

    monkeypatch.setattr(admission, "UPLOADS_PER_SLOT", 2 / MAX_IN_FLIGHT)
    asyncio.run(run())


def test_stalled_upload_returns_408(client, monkeypatch):
    async def run():
        return await (await start_slow_search(client, asyncio.Event()))

    monkeypatch.setattr(admission, "BODY_READ_TIMEOUT_SECONDS", 0.05)
    assert "timed out after 0.05 s" in assert_problem(asyncio.run(run()), 408, "request_timeout")


def test_full_admission_class_returns_503_while_other_classes_are_served(app, client):
    async def run():
        resume_event, started_requests = asyncio.Event(), asyncio.Queue()

        @app.post("/wait", operation_id="wait")
        @RoutePolicy("write", "adds")
        async def wait_for_resume(body: dict):
            started_requests.put_nowait(body)
            await resume_event.wait()

        for _ in range(2):  # The second round fails if a slot leaks.
            resume_event.clear()
            tasks = [asyncio.create_task(client.post("/wait", json={})) for _ in range(MAX_IN_FLIGHT)]
            for _ in tasks:
                await asyncio.wait_for(started_requests.get(), 60)
            assert "64 adds" in assert_problem(response := await client.post("/images"), 503, "unavailable")
            assert response.headers["retry-after"] == "1"
            assert (await client.post("/search", json={"concepts": ["cat"]})).status_code == 200
            resume_event.set()
            assert {response.status_code for response in await asyncio.gather(*tasks)} == {200}
            assert_problem(await client.post("/wait", content=bytes(2**21)), 413, "too_large")

    asyncio.run(run())


def test_full_temporary_directory_returns_503(client, monkeypatch):
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **_: os.fdopen(os.open("/dev/full", os.O_RDWR), "w+b")
    )
    response = asyncio.run(client.post("/images", files={"file": bytes(2_000_000)}))
    assert "temporary directory (TMPDIR): No space left" in assert_problem(response, 503, "unavailable")


@pytest.mark.parametrize(
    ("in_flight_count", "latency_seconds", "expected_limit"),
    [(64, 2.9, 64), (64, 8, 24), (64, 60, MIN_CONCURRENCY), (1, 20, 64)],
    ids=["within-target", "eight-per-second", "minimum-limit", "one-slow-request"],
)
def test_concurrency_limit_shrinks_to_three_seconds_of_throughput(
    in_flight_count, latency_seconds, expected_limit
):
    concurrency_limit = ConcurrencyLimit("queries", max_limit=64, limit=64)
    concurrency_limit.adjust_limit(in_flight_count, latency_seconds)
    assert concurrency_limit.limit == expected_limit


@pytest.mark.parametrize(("latency_seconds", "expected_limit"), [(1.5, 20), (0.01, 64)])
def test_concurrency_limit_grows_as_latency_allows(latency_seconds, expected_limit):
    concurrency_limit = ConcurrencyLimit("queries", max_limit=64, limit=MIN_CONCURRENCY)
    for _ in range(100):
        concurrency_limit.adjust_limit(10, latency_seconds)
    assert concurrency_limit.limit == expected_limit
