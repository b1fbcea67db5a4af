"""`segsearch init`, `gateway`, `worker` and `search-service`."""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated

from typer import Option

from segsearch.cli import options
from segsearch.schemas.collections import DEFAULT_RATE_LIMIT

if TYPE_CHECKING:
    from fastapi import FastAPI

    from segsearch.settings import Settings


def initialise_database(
    locked: Annotated[
        bool, Option("--locked", help="Require API keys without printing one, for logged output.")
    ] = False,
    model: options.Model = None,
) -> None:
    """Initialise the services' database. If it has no API key, create an admin key and print it."""
    from segsearch import logging_config
    from segsearch.bootstrap import distributed

    settings = options.load_settings(model=model)
    logging_config.configure_logging(settings.log_format or "text")
    with distributed.wait_for_repositories(settings) as repositories:
        if not repositories.api_keys.has_keys():
            key = repositories.api_keys.create("admin", None, DEFAULT_RATE_LIMIT)
            if not locked:
                print(f"Admin API key (shown only once): {key}")
                return
            repositories.api_keys.revoke(key)
        print("Database initialised. To create an API key, run `segsearch keys create --scope admin`.")


def serve_gateway(host: options.Host = None, port: options.Port = None, model: options.Model = None) -> None:
    """Serve the HTTP API in front of the workers and the search service."""
    from segsearch.bootstrap.distributed import open_gateway_app

    _serve_app(open_gateway_app, options.load_settings(host=host, port=port, model=model))


def serve_search(host: options.Host = None, port: options.Port = None, data: options.Data = None) -> None:
    """Maintain the tree and its indexes, and serve searches to the gateways. --data holds only a cache."""
    from segsearch.bootstrap.distributed import open_search_app

    _serve_app(open_search_app, options.load_settings(host=host, port=port, data=data))


def _serve_app(open_app: Callable[[Settings], AbstractContextManager[FastAPI]], settings: Settings) -> None:
    from segsearch import logging_config
    from segsearch.api import server

    logging_config.configure_logging(settings.log_format or "json")
    with server.bind_socket(settings.host, settings.port) as listener, open_app(settings) as app:
        server.run_server(app, listener)


def run_worker(
    model: options.Model = None,
    device: options.Device = None,
    host: Annotated[str, Option(help="Address to bind if --port is set.")] = "127.0.0.1",
    port: Annotated[int | None, Option(min=0, max=65535, help="Port for probes and metrics.")] = None,
) -> None:
    """Run queued inference jobs. --model is preloaded; each job specifies the model that it needs."""
    from threadpoolctl import threadpool_limits

    from segsearch import logging_config
    from segsearch.api import server
    from segsearch.api.base_app import create_base_app
    from segsearch.inference.job_queue import JobQueue
    from segsearch.inference.local import LocalInference
    from segsearch.redis_client import connect_redis
    from segsearch.vision.onnx_session import GPU_BATCH_SIZE
    from segsearch.vision.registry import DEFAULT_MODEL, get_model_info
    from segsearch_workers.worker import GPU_THREAD_COUNT, Worker

    settings = options.load_settings(model=model, device=device)
    logging_config.configure_logging(settings.log_format or "json")
    queue = JobQueue(connect_redis(settings.get_required("redis_url")))
    listener = None if port is None else server.bind_socket(host, port)
    thread_count, batch_size = (
        (GPU_THREAD_COUNT, GPU_BATCH_SIZE) if settings.device == "cuda" else (settings.cores, 1)
    )
    # Post-processing is small, and BLAS threads would spin on cores that are processing other images.
    threadpool_limits(1, "blas")
    inference = LocalInference(settings.device, thread_count, settings.weights)
    # A model that cannot run on `device` raises here, before the worker reads a job or reports ready.
    inference.warm_up(get_model_info(settings.model or DEFAULT_MODEL))
    worker = Worker(queue, inference, thread_count, settings.worker_batch or batch_size)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with worker.run_in_background():
        if listener:
            app = create_base_app("The worker", worker.check_ready, worker.metrics, [], thread_count=4)
            server.run_server(app, listener)
        else:
            threading.Event().wait()
