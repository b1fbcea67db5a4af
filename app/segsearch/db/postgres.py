"""Postgres connections with client-side timeouts. No state outlives a transaction behind PgBouncer."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import Any

import psycopg
from sqlalchemy import Connection, Engine, create_engine, event, exc, make_url

from segsearch.errors import Unavailable

CONNECT_TIMEOUT_SECONDS = 5
_WRITER_APPLICATION_NAME = "segsearch writer"


class _TimeoutConnection(psycopg.Connection[Any]):
    """Times out every wait for the server. `statement_timeout` cannot: a stalled server does not apply it."""

    get_timeout: Callable[[], float]
    is_direct = False

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        timeout = timeout or self.get_timeout()
        try:
            return super().wait(gen, interval, timeout)
        except psycopg.errors._WaitTimeout:
            if self.is_direct:  # A cancel request that times out crashes PgBouncer 1.18.
                with suppress(psycopg.Error):
                    self.cancel_safe(timeout=1)
            self.pgconn.finish()
            raise psycopg.OperationalError(f"statement timed out after {timeout:g} s") from None


def create_postgres_engine(url: str, pool_timeout: float, get_timeout: Callable[[], float]) -> Engine:
    """Create an autocommit engine. `get_timeout` returns the timeout of a statement, in seconds."""
    engine = create_engine(
        make_url(url).set(drivername="postgresql+psycopg"),
        isolation_level="AUTOCOMMIT",
        pool_size=10,
        pool_timeout=pool_timeout,
        connect_args={
            "connect_timeout": CONNECT_TIMEOUT_SECONDS,
            "tcp_user_timeout": 10_000,
            "keepalives_idle": 10,
            "client_encoding": "utf8",
        },
    )

    @event.listens_for(engine, "do_connect")
    def open_connection(_dialect: object, _record: object, arguments: Any, options: Any) -> Any:
        connection = _TimeoutConnection.connect(*arguments, **options, autocommit=True)
        connection.get_timeout = get_timeout
        # A pooler reports a process id of its own, and shares each server session among its clients.
        server_process = connection.execute("SELECT pg_backend_pid()").fetchone()
        connection.is_direct = server_process == (connection.info.backend_pid,)
        if connection.is_direct:
            connection.execute("SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5")
        else:
            connection.prepare_threshold = None
        return connection

    event.listen(engine, "checkout", _check_connection_open)
    return engine


def _check_connection_open(connection: _TimeoutConnection, *_: object) -> None:
    """Discard the pool if the server has closed `connection`. Unlike `pool_pre_ping`, use no round trip."""
    try:
        for _read in range(2):  # The server's last message, then the end of the stream.
            connection.pgconn.consume_input()
    except psycopg.OperationalError:
        raise exc.InvalidatePoolError from None


def begin_write(connection: Connection, lock_timeout: float, idle_timeout: float) -> None:
    """Begin a transaction that the server rolls back if the client is idle for `idle_timeout` seconds."""
    connection.exec_driver_sql(
        f"""
        BEGIN ISOLATION LEVEL READ COMMITTED;
        SET LOCAL application_name = '{_WRITER_APPLICATION_NAME}';
        SET LOCAL lock_timeout = {lock_timeout * 1000:.0f};
        SET LOCAL idle_in_transaction_session_timeout = {idle_timeout * 1000:.0f}
        """
    )


def terminate_stalled_writers(connection: Connection, idle_timeout: float) -> None:
    """End write transactions that stalled within a statement or pipeline, where no server timeout applies."""
    connection.exec_driver_sql(
        f"""
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND usename = session_user
            AND application_name = '{_WRITER_APPLICATION_NAME}' AND wait_event_type = 'Client'
            AND state_change < now() - interval '{idle_timeout} s'
        """
    )


@contextmanager
def try_advisory_lock(connection: Connection, lock_id: int, lease_seconds: float) -> Iterator[bool]:
    """Hold the lock in a transaction, which the server ends if no heartbeat arrives for `lease_seconds`."""

    def send_heartbeats() -> None:
        with suppress(exc.DBAPIError):  # Reported below, as `connection.invalidated`.
            while not is_released.wait(lease_seconds / 6):
                connection.exec_driver_sql("SELECT 1")

    connection.exec_driver_sql(
        "BEGIN ISOLATION LEVEL READ COMMITTED; "
        f"SET LOCAL idle_in_transaction_session_timeout = {lease_seconds * 1000:.0f}"
    )
    is_acquired = connection.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({lock_id})").scalar_one()
    is_released, thread = threading.Event(), threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    try:
        yield is_acquired
    finally:
        is_released.set()
        thread.join()
    if connection.invalidated:
        raise Unavailable(f"The connection that held advisory lock {lock_id} was lost. Try again.")
    connection.commit()


def is_local_connection(connection: Connection) -> bool:
    """Return whether the server's client is `connection`'s own socket, on this machine, and not a tunnel."""
    client_port = connection.exec_driver_sql("SELECT inet_client_port()").scalar()
    with socket.socket(fileno=socket.dup(connection.connection.fileno())) as own_socket:
        if own_socket.family not in (socket.AF_INET, socket.AF_INET6):
            return client_port is None
        host, port, *_ = own_socket.getsockname()
    return bool(ip_address(host).is_loopback and port == client_port)
