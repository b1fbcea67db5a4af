"""Run an application under uvicorn, with graceful shutdown of in-flight requests."""

import gc
import logging
import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from segsearch.errors import InvalidRequest

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 25


def bind_socket(host: str, port: int) -> socket.socket:
    """Bind `host` and `port`. Call this before slow start-up steps, so that a port in use fails early."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        raise InvalidRequest(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose a different --host or --port."
        ) from None
    return listener


def run_server(app: FastAPI, listener: socket.socket) -> None:
    listener.listen()
    host, port, *_ = listener.getsockname()
    log.info("%s is at http://%s:%d", app.title, f"[{host}]" if ":" in host else host, port)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    # Exclude start-up objects from garbage collection, to shorten generation-2 pauses.
    gc.freeze()
    # uvicorn re-raises SIGTERM after a graceful shutdown, which should exit with status 0.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.Server(config).run([listener])
