"""The three services run without Compose: no `init`, no secrets directory and no start order."""

from contextlib import ExitStack

import pytest

from tests.support.api_client import ApiClient, assert_ok, assert_problem, get_result_ids
from tests.support.processes import SEGSEARCH, Process, find_free_port, is_ready, run_segsearch
from tests.support.sample_images import make_jpeg
from tests.support.services import Postgres, Redis


def test_services_wait_for_postgres_and_redis_and_serve_without_init(tmp_path):
    with Postgres(tmp_path) as postgres, Redis(tmp_path) as redis, ExitStack() as stack:
        port, search_port, wrong_token_port = find_free_port(), find_free_port(), find_free_port()
        variables = {
            "SEGSEARCH_DATABASE_URL": postgres.create_database(),
            "SEGSEARCH_REDIS_URL": redis.url,
            "SEGSEARCH_SEARCH_URL": f"http://127.0.0.1:{search_port}",
            "SEGSEARCH_SERVICE_TOKEN": "token",
            "SEGSEARCH_MODEL": "dinov2-small",
            "XDG_DATA_HOME": tmp_path,
        }

        def start_service(name, *command, **overrides):
            process = Process([SEGSEARCH, *command], variables | overrides, tmp_path / f"{name}.log").start()
            stack.callback(process.kill)
            return process

        postgres.kill()
        redis.kill()
        gateway = start_service("gateway", "gateway", "--port", port)
        search_service = start_service("search", "search-service", "--port", search_port)
        worker = start_service("worker", "worker")
        wrong_token_gateway = start_service(
            "wrong-token",
            *["gateway", "--port", wrong_token_port],
            SEGSEARCH_SERVICE_TOKEN="other",
            SEGSEARCH_JOB_SECONDS=1,
        )
        for process in gateway, search_service, worker, wrong_token_gateway:
            process.wait_until(lambda p=process: "failed" in p.log.read_text())
        postgres.start()
        redis.start()
        gateway.wait_until(lambda: is_ready(f"http://127.0.0.1:{port}"))

        api = stack.enter_context(ApiClient(f"http://127.0.0.1:{port}"))
        assert_ok(api.add_image("cat"))
        assert get_result_ids(api.search(make_jpeg("cat"))) == ["cat"]

        key = run_segsearch("init", variables=variables).stdout.split()[-1]
        assert key not in run_segsearch("init", variables=variables).stdout
        assert_problem(api.get("/images"), 401, "unauthorized")
        assert assert_ok(api.get("/images", headers={"Authorization": f"Bearer {key}"}))["total"] == 1

        wrong_token_api = stack.enter_context(ApiClient(f"http://127.0.0.1:{wrong_token_port}", key))
        assert "SEGSEARCH_SERVICE_TOKEN" in assert_problem(
            wrong_token_api.search(concepts="cat"), 503, "unavailable"
        )

        assert worker.stop() == 0
        timeout_response = wrong_token_api.search(make_jpeg("cat"))
        assert "No worker" in assert_problem(timeout_response, 503, "unavailable")
        assert timeout_response.headers["retry-after"] == "1"


def test_locked_init_creates_only_revoked_key(tmp_path):
    variables = {"SEGSEARCH_DATABASE_URL": f"sqlite:///{tmp_path}/shared.db"}
    process = run_segsearch("init", "--locked", variables=variables)
    assert "seg_" not in process.stdout + process.stderr
    [key_line] = run_segsearch("keys", "list", variables=variables).stdout.splitlines()
    assert key_line.endswith("revoked")


@pytest.mark.parametrize(
    ("command", "missing_variable"),
    [
        (["gateway", "--port", 0], "SEGSEARCH_REDIS_URL"),
        (["search-service", "--port", 0], "SEGSEARCH_SERVICE_TOKEN"),
        (["worker"], "SEGSEARCH_REDIS_URL"),
        (["init"], "SEGSEARCH_DATABASE_URL"),
    ],
)
def test_service_error_names_missing_variable(command, missing_variable):
    process = run_segsearch(*command, check=False)
    assert (process.returncode, missing_variable in process.stderr) == (1, True)


def test_worker_without_requested_cuda_exits_1_before_reading_jobs(redis):
    variables = {"SEGSEARCH_REDIS_URL": redis.url, "CUDA_VISIBLE_DEVICES": ""}
    process = run_segsearch("worker", "--device", "cuda", variables=variables, check=False)
    assert (process.returncode, "CUDA" in process.stderr, redis.client.dbsize()) == (1, True, 0)
