"""A deployment of two gateways, each with its own search service, and one worker."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from http.client import HTTPResponse
from pathlib import Path

import httpx
import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

from segsearch.errors import Unavailable
from segsearch.inference.job_queue import URGENT_STREAM
from segsearch.search.remote import RPC_METHODS, RemoteSearch
from segsearch.settings import Settings
from tests.support.api_client import (
    ApiClient,
    assert_ok,
    assert_problem,
    get_result_ids,
    open_empty_collection,
)
from tests.support.processes import wait_until
from tests.support.sample_images import make_jpeg
from tests.support.services import DistributedDeployment, pause_process


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    variables = {"SEGSEARCH_MAX_QUEUE": 2, "SEGSEARCH_MODEL": "dinov2-small"}
    with DistributedDeployment(
        tmp_path_factory.mktemp("replicas"), variables, gateway_count=2, search_service_count=2
    ) as services:
        yield services


@pytest.fixture
def clients(deployment):
    """One client for each gateway, both using the same new collection."""
    with (
        open_empty_collection(deployment.urls[0], deployment.key) as first_api,
        ApiClient(deployment.urls[1], deployment.key, first_api.collection_name) as second_api,
    ):
        yield first_api, second_api


def get_metric_value(url, key, name, **labels):
    text = httpx.get(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"}).raise_for_status().text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def read_log_records(process):
    return [json.loads(line) for line in process.log.read_text().split("\n")[:-1]]


def test_session_is_shared_between_gateways(clients):
    first_api, second_api = clients
    assert_ok(first_api.add_image("cat"))
    assert get_result_ids(
        second_api.confirm(first_api.query(make_jpeg("cat", trim=1)), concepts=["cat"])
    ) == ["cat"]


def test_signed_url_is_valid_on_other_gateway_and_after_restart(deployment, clients):
    thumbnail_url = assert_ok(clients[0].add_image("cat"))["thumbnail_url"]
    (gateway := deployment.gateways[0]).kill()
    gateway.start().wait_until(gateway.is_ready)
    assert [httpx.get(url + thumbnail_url).status_code for url in deployment.urls] == [200, 200]


def test_add_and_delete_are_immediately_visible_on_all_replicas(clients):
    first_api, second_api = clients
    for writer, reader in [(first_api, second_api), (second_api, first_api)] * 2:
        assert_ok(writer.add_image("cat"))
        assert (
            get_result_ids(reader.search(concepts="cat"))
            == get_result_ids(writer.search(concepts="cat"))
            == ["cat"]
        )
        writer.delete("/images/cat").raise_for_status()
        assert (
            get_result_ids(reader.search(concepts="cat"))
            == get_result_ids(writer.search(concepts="cat"))
            == []
        )


def test_rebuilt_tree_propagates_to_other_replica(clients):
    first_api, second_api = clients
    for name in "cat", "astronaut", "astronaut-and-cat":
        assert_ok(first_api.add_image(name))
    assert assert_ok(first_api.post("/tree/rebuild"))["sets"]
    assert wait_until(lambda: assert_ok(second_api.get("/tree")) == assert_ok(first_api.get("/tree")))


def test_concurrent_add_to_both_gateways_stores_image_once(clients):
    with ThreadPoolExecutor() as pool:
        statuses = [response.status_code for response in pool.map(lambda api: api.add_image("cat"), clients)]
    assert sorted(statuses) == [200, 201]


def test_rate_limit_is_shared_between_gateways(deployment):
    key = deployment.run("keys", "create", "--scope", "read", "--rate-limit", 3).stdout.strip()
    headers = {"Authorization": f"Bearer {key}"}
    statuses = [httpx.get(f"{url}/concepts", headers=headers).status_code for url in deployment.urls * 2]
    assert statuses == [200, 200, 200, 429]


def test_gateway_loads_no_model_or_index_library(deployment, clients):
    assert_ok(clients[0].add_image("cat"))
    assert_ok(clients[0].search(make_jpeg("cat")))

    def get_loaded_libraries(process):
        memory_maps = Path(f"/proc/{process.popen.pid}/maps").read_text()
        return {name for name in ("onnxruntime", "faiss", "torch") if f"site-packages/{name}/" in memory_maps}

    assert get_loaded_libraries(deployment.gateways[0]) == set()
    assert get_loaded_libraries(deployment.workers[0]) == {"onnxruntime"}


@pytest.mark.parametrize("path", [f"/{name}" for name in (*sorted(RPC_METHODS), "metrics", "openapi.json")])
def test_search_service_requires_service_token(deployment, path):
    url, token = deployment.search_services[0].url, deployment.read_secret("service_token")
    for invalid_token in None, deployment.key, token[:-1], token + "0":
        headers = {"Authorization": f"Bearer {invalid_token}"} if invalid_token else {}
        assert_problem(httpx.post(url + path, headers=headers), 401, "unauthorized")


def test_rpc_times_out_while_search_service_is_paused(deployment, monkeypatch):
    service = deployment.search_services[0]
    with closing(RemoteSearch(service.url, deployment.read_secret("service_token"))) as search:
        with pause_process(service), monkeypatch.context() as patch:
            patch.setitem(
                RPC_METHODS, "check_ready", replace(RPC_METHODS["check_ready"], timeout_seconds=0.1)
            )
            with pytest.raises(Unavailable, match=r"did not respond in 0\.1 s"):
                search.check_ready()
        assert search.check_ready() is None


def test_rpc_with_unknown_arguments_reports_release_mismatch(deployment):
    token = deployment.read_secret("service_token")
    with (
        closing(RemoteSearch(deployment.search_services[0].url, token)) as search,
        pytest.raises(Unavailable, match="different releases"),
    ):
        search.summarise_tree(collection={"new_field": 1})


def test_redis_at_maxmemory_returns_503_with_cause(deployment, clients):
    deployment.redis.client.config_set("maxmemory", 1)
    try:
        responses = [clients[0].get(path) for path in ("/images", "/readyz")]
    finally:
        deployment.redis.client.config_set("maxmemory", 0)
    for response in responses:
        assert "maxmemory" in assert_problem(response, 503, "unavailable")


def test_gateway_rejects_service_token(deployment):
    with ApiClient(deployment.url, deployment.read_secret("service_token")) as api:
        assert assert_problem(api.get("/images"), 401, "unauthorized")


def test_services_log_json_with_request_id_and_no_secrets(deployment, clients):
    response = clients[0].search(make_jpeg("cat"))
    request_id = response.headers["x-request-id"]
    for process in deployment.gateways[0], deployment.workers[0], deployment.search_services[0]:
        wait_until(
            lambda p=process: any(line.get("request_id") == request_id for line in read_log_records(p))
        )
        secrets = [
            deployment.key,
            *map(deployment.read_secret, ["service_token", "redis_password", "database_password"]),
        ]
        assert not any(secret in process.log.read_text() for secret in secrets)


def test_search_increments_counter_in_every_service(deployment, clients):
    def get_counters():
        token = deployment.read_secret("service_token")
        return (
            get_metric_value(
                deployment.url, deployment.key, "segsearch_requests_total", route="/search", status="200"
            ),
            get_metric_value(deployment.workers[0].url, "unused", "segsearch_jobs_total", outcome="analysed"),
            get_metric_value(
                deployment.search_services[0].url, token, "segsearch_requests_total", route="/rank_images"
            ),
        )

    expected = tuple(count + 1 for count in get_counters())
    assert_ok(clients[0].search(make_jpeg("cat")))
    assert wait_until(lambda: get_counters() == expected)


def test_full_queue_is_reported_in_metrics_and_returns_503(deployment, clients):
    with ThreadPoolExecutor() as pool, pause_process(deployment.workers[0]):
        accepted_futures = [pool.submit(api.search, make_jpeg("cat")) for api in clients]
        wait_until(
            lambda: (
                get_metric_value(deployment.url, deployment.key, "segsearch_queue_length", queue="urgent")
                == 2
            )
        )
        response = clients[0].search(make_jpeg("cat"))
    assert "full" in assert_problem(response, 503, "unavailable")
    assert response.headers["retry-after"] == "1"
    assert [future.result().status_code for future in accepted_futures] == [200, 200]


def test_concurrency_limit_returns_503_while_key_lookups_are_blocked(deployment, clients):
    address = "127.0.0.1", httpx.URL(deployment.url).port
    request_headers = (
        f"POST /images HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {deployment.key}\r\n"
    )
    with ExitStack() as exit_stack, psycopg.connect(deployment.postgres.get_url("segsearch")) as database:
        database.execute("LOCK TABLE api_keys")
        connection_count = Settings().max_in_flight + 1
        connections = [
            exit_stack.enter_context(socket.create_connection(address)) for _ in range(connection_count)
        ]
        for connection in connections:
            connection.sendall(f"{request_headers}\r\n".encode())
        [rejected_connection], _, _ = select.select(connections, [], [], 60)
        (response := HTTPResponse(rejected_connection)).begin()
        assert (response.status, b"busy with 64 adds" in response.read()) == (503, True)
        database.rollback()
    wait_until(lambda: clients[0].add_image("cat").is_success)


def test_gateway_shutdown_completes_in_flight_requests(deployment, clients):
    gateway = deployment.gateways[0]
    with ThreadPoolExecutor() as pool, pause_process(deployment.workers[0]):
        future = pool.submit(clients[0].search, make_jpeg("cat"))
        wait_until(lambda: deployment.redis.client.xlen(URGENT_STREAM))
        gateway.popen.terminate()
        wait_until(lambda: not gateway.is_listening())
    assert (future.result().status_code, gateway.popen.wait(60)) == (200, 0)
    gateway.start().wait_until(gateway.is_ready)


def test_search_service_shutdown_completes_in_flight_requests(deployment, clients):
    search_service = deployment.search_services[0]
    assert_ok(clients[0].add_image("cat", metadata={"shop": "north"}))
    with ThreadPoolExecutor() as pool, psycopg.connect(deployment.postgres.get_url("segsearch")) as database:
        # Only the search service reads this table, and only for a filter.
        database.execute("LOCK TABLE attributes")
        future = pool.submit(clients[0].search, concepts="cat", filter='{"shop": "north"}')
        wait_until(lambda: database.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        search_service.popen.terminate()
        wait_until(lambda: not search_service.is_listening())
    assert (get_result_ids(future.result()), search_service.popen.wait(60)) == (["cat"], 0)
    assert "search service" in assert_problem(clients[0].search(concepts="cat"), 503, "unavailable")
    search_service.start().wait_until(search_service.is_ready)


def test_worker_exits_cleanly_and_replacement_runs_queued_job(deployment, clients):
    worker = deployment.workers[0]
    assert worker.stop() == 0
    with ThreadPoolExecutor() as pool:
        future = pool.submit(clients[0].add_image, "cat")
        worker.start().wait_until(worker.is_ready)
    assert future.result().status_code == 201


@pytest.mark.parametrize("backend_name", ["postgres", "redis"])
def test_deployment_recovers_after_postgres_or_redis_restart(deployment, clients, backend_name):
    first_api, second_api = clients
    assert_ok(first_api.add_image("cat"))
    backend = getattr(deployment, backend_name)
    backend.kill()
    assert "127.0.0.1" not in assert_problem(first_api.search(make_jpeg("cat")), 503, "unavailable")
    assert_problem(first_api.get("/readyz"), 503, "unavailable")
    backend.start()
    deployment.wait_until_ready()
    assert get_result_ids(second_api.search(make_jpeg("cat"))) == ["cat"]
