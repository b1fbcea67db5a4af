"""Connections, transactions, locks and migrations, with the same interface for SQLite and Postgres."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from sqlalchemy import URL, Connection, Insert, Table, exc, inspect

from segsearch.core.concurrency import PeriodicTask
from segsearch.db import sqlite
from segsearch.db.tables import SCHEMA_REVISION, attributes, images
from segsearch.errors import InvalidRequest, SegsearchError, Unavailable

log = logging.getLogger(__name__)

MIGRATION_LOCK, INDEX_BUILD_LOCK, CLUSTER_SYNC_LOCK, SIGNATURE_BACKFILL_LOCK = range(0x5E65EA, 0x5E65EE)

POOL_TIMEOUT_SECONDS = 10.0
IDLE_WRITER_TIMEOUT_SECONDS = 10.0
"""A Postgres write transaction that sends nothing for this long is rolled back, and loses its locks."""
LOCK_TIMEOUT_SECONDS = 15.0
"""Longer than `IDLE_WRITER_TIMEOUT_SECONDS`, so that a writer queued behind a paused one succeeds."""
STATEMENT_TIMEOUT_SECONDS = 20.0
LONG_STATEMENT_TIMEOUT_SECONDS = 3600.0
"""For statements outside requests whose duration grows with the data, such as those of a restore."""
READY_TIMEOUT_SECONDS = 3.0
ADVISORY_LOCK_LEASE_SECONDS = 30.0
CHECKPOINT_INTERVAL_SECONDS = 2.0
"""Bounds how long deleted data stays in SQLite's files."""
ERASURE_PAUSE_FACTOR = 5
"""After a rewrite of SQLite's metadata tables, the next waits this many times as long as that took."""
MAX_WAL_BYTES = 16_000_000
"""The size above which a bulk delete waits for a checkpoint of SQLite's WAL."""

_ENCODING_MESSAGE = (
    "The Postgres database's encoding is not UTF8. Create one with CREATE DATABASE name ENCODING 'UTF8' "
    "TEMPLATE template0, and move any data to it with `segsearch backup` and `segsearch restore`."
)
_PRIVILEGE_MESSAGE = (
    "The role in SEGSEARCH_DATABASE_URL lacks a privilege. It must own segsearch's tables, and needs "
    "GRANT USAGE, CREATE ON SCHEMA public TO role."
)
_MESSAGES_BY_SQLSTATE = {"22P05": _ENCODING_MESSAGE, "3F000": _PRIVILEGE_MESSAGE, "42501": _PRIVILEGE_MESSAGE}
_LOCK_TIMEOUT_SQLSTATE = "55P03"
_READ_ONLY_SQLSTATE = "25006"

_statement_timeout: ContextVar[float] = ContextVar("statement_timeout")
_alembic_lock = threading.Lock()  # Alembic keeps its state in module globals.


def make_sqlite_url(path: Path) -> str:
    return URL.create("sqlite", database=str(path.absolute())).render_as_string()


@contextmanager
def set_statement_timeout(timeout: float = LONG_STATEMENT_TIMEOUT_SECONDS) -> Iterator[None]:
    """Use `timeout` seconds for this context's Postgres statements. Also works as a decorator."""
    with _statement_timeout.set(timeout):
        yield


def build_upsert(
    connection: Connection, table: Table, get_updates: Callable[[Any], dict[str, Any]]
) -> Insert:
    """Build an INSERT that, on a primary key conflict, sets the columns in `get_updates(new_row)`."""
    insert = import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)
    statement: Insert = insert.on_conflict_do_update(
        index_elements=table.primary_key, set_=get_updates(insert.excluded)
    )
    return statement


class Database:
    """An open database whose schema is up to date. A SQLite file that `is_temporary` gets no maintenance."""

    def __init__(self, url: str, *, is_temporary: bool = False) -> None:
        self.url = url
        scheme = url.partition("://")[0]
        self._is_sqlite = scheme == "sqlite"
        if url.startswith("sqlite:///") and url.removeprefix("sqlite:///") not in ("", ":memory:"):
            self._engine = sqlite.create_sqlite_engine(url, POOL_TIMEOUT_SECONDS)
        elif scheme in ("postgres", "postgresql", "postgresql+psycopg"):
            # Imported lazily, so that a SQLite deployment does not load psycopg.
            from segsearch.db import postgres

            self._postgres = postgres
            self._engine = postgres.create_postgres_engine(
                url, POOL_TIMEOUT_SECONDS, lambda: _statement_timeout.get(STATEMENT_TIMEOUT_SECONDS)
            )
        else:
            raise InvalidRequest("SEGSEARCH_DATABASE_URL must be postgresql://HOST/NAME or sqlite:///PATH.")
        self._write_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._write_locks_lock = threading.Lock()
        self._wal: sqlite.WriteAheadLog | None = None
        self._is_erasure_pending = False
        self._next_erasure_time = 0.0
        self._checkpoint_task = PeriodicTask(
            "checkpoint the WAL", self._erase_deleted_data, CHECKPOINT_INTERVAL_SECONDS
        )
        try:
            self._migrate_schema()
            if self._is_sqlite and not is_temporary:
                path = Path(str(self._engine.url.database)).resolve()
                with self.connect() as connection:
                    sqlite.enable_auto_vacuum(connection, path)
                self._wal = sqlite.WriteAheadLog(path)
                self._checkpoint_task.start()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Yield an autocommit connection, on which each statement sees all earlier commits."""
        try:
            with self._engine.connect() as connection:
                yield connection
        except exc.TimeoutError as error:
            raise self._make_unavailable(f"no connection was free for {POOL_TIMEOUT_SECONDS:g} s") from error
        except exc.DBAPIError as error:
            cause, sqlstate = str(error.orig).partition("\n")[0], getattr(error.orig, "sqlstate", "")
            if sqlstate in _MESSAGES_BY_SQLSTATE:
                raise SegsearchError(f"{_MESSAGES_BY_SQLSTATE[sqlstate]} Postgres: {cause}") from error
            if sqlstate == _LOCK_TIMEOUT_SQLSTATE:
                with self.connect() as connection:
                    self._postgres.terminate_stalled_writers(connection, IDLE_WRITER_TIMEOUT_SECONDS)
            is_transient = error.connection_invalidated or sqlstate == _READ_ONLY_SQLSTATE
            if is_transient or isinstance(error, exc.OperationalError | exc.InterfaceError):
                # Postgres errors include the host and user, and unauthenticated callers can see this message.
                raise self._make_unavailable(cause, is_public=self._is_sqlite) from error
            raise

    @contextmanager
    def begin_snapshot(self) -> Iterator[Connection]:
        """Begin a read transaction that sees a consistent snapshot and does not block writers.

        On SQLite, data that is deleted meanwhile stays in the files until the transaction ends.
        """
        with self.connect() as connection:
            statement = "BEGIN" if self._is_sqlite else "BEGIN ISOLATION LEVEL REPEATABLE READ"
            connection.exec_driver_sql(statement)
            yield connection
            connection.commit()

    @contextmanager
    def begin_write(self, collection_id: str = "") -> Iterator[Connection]:
        """Begin a write transaction that is durably committed when the block exits.

        Pass the id of the collection whose row it locks, so that waiting writers hold no pooled connection.
        """
        with self._acquire_write_lock(collection_id) as remaining_seconds, self.connect() as connection:
            if self._is_sqlite:
                sqlite.set_busy_timeout(connection, remaining_seconds)
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                self._postgres.begin_write(connection, remaining_seconds, IDLE_WRITER_TIMEOUT_SECONDS)
            yield connection
            connection.commit()

    @contextmanager
    def try_advisory_lock(self, lock_id: int) -> Iterator[bool]:
        """Yield whether the advisory lock `lock_id` was acquired. A dead or paused process loses it."""
        if self._is_sqlite:  # SQLite deployments have no replicas to coordinate.
            yield True
            return
        with (
            self.connect() as connection,
            self._postgres.try_advisory_lock(connection, lock_id, ADVISORY_LOCK_LEASE_SECONDS) as is_acquired,
        ):
            yield is_acquired

    def check_ready(self) -> None:
        """Raise `Unavailable` unless the database answers within `READY_TIMEOUT_SECONDS`."""
        with set_statement_timeout(READY_TIMEOUT_SECONDS), self.connect() as connection:
            _select_revision(connection)

    def is_local(self) -> bool:
        """Return whether the database is on this machine, and not behind a tunnel or a proxy."""
        with self.connect() as connection:
            return self._is_sqlite or self._postgres.is_local_connection(connection)

    def limit_wal_size(self) -> bool:
        """Truncate SQLite's WAL if it exceeds `MAX_WAL_BYTES`. Return False if a reader prevents that."""
        deadline = time.monotonic() + 2 * sqlite.CHECKPOINT_TIMEOUT_SECONDS
        while self._wal and self._wal.get_size() > MAX_WAL_BYTES:
            self._truncate_wal()
            if time.monotonic() > deadline:
                return self._wal.get_size() <= MAX_WAL_BYTES
            time.sleep(0.01)  # A checkpoint fails at once while another process runs one.
        return True

    def schedule_erasure(self) -> None:
        """Call this after committing the deletion of ids or metadata, to erase SQLite's stale copies."""
        self._is_erasure_pending = True

    def close(self) -> None:
        self._checkpoint_task.close(wait=True)
        self._next_erasure_time = 0
        with self._checkpoint_task.suppress_and_log_errors("checkpoint the WAL"):
            self._erase_deleted_data()
        self._wal = None
        self._engine.dispose()

    @contextmanager
    def _acquire_write_lock(self, collection_id: str) -> Iterator[float]:
        """Queue this process's writers, and yield what remains of `LOCK_TIMEOUT_SECONDS`.

        All SQLite writers share one queue, which spares them its polling for the file's lock.
        """
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        with self._write_locks_lock:
            lock = self._write_locks.setdefault("" if self._is_sqlite else collection_id, threading.Lock())
        if not lock.acquire(timeout=LOCK_TIMEOUT_SECONDS):
            raise self._make_unavailable(f"the write lock was not free for {LOCK_TIMEOUT_SECONDS:g} s")
        try:
            yield max(deadline - time.monotonic(), 0.1)
        finally:
            lock.release()

    def _erase_deleted_data(self) -> None:
        if self._wal and self._is_erasure_pending and time.monotonic() >= self._next_erasure_time:
            with self._acquire_write_lock("") as remaining_seconds, self.connect() as connection:
                start_time = time.monotonic()
                sqlite.set_busy_timeout(connection, remaining_seconds)
                sqlite.rewrite_tables(connection, [images.name, attributes.name])
                self._is_erasure_pending = False
                self._next_erasure_time = start_time + (1 + ERASURE_PAUSE_FACTOR) * (
                    time.monotonic() - start_time
                )
        self._truncate_wal()

    def _truncate_wal(self) -> None:
        # The WAL's size also reveals the commits of other processes, including killed ones.
        if self._wal and self._wal.get_size():
            with self._acquire_write_lock(""), self.connect() as connection:
                self._wal.truncate(connection)

    @staticmethod
    def _make_unavailable(cause: str, *, is_public: bool = True) -> Unavailable:
        log.warning("Database error: %s", cause)
        public_cause = cause if is_public else "see the server log"
        return Unavailable(f"The database is unavailable ({public_cause}). Try again.")

    def _migrate_schema(self) -> None:
        # Checked without a lock, so that a process can start beside a long or paused writer.
        with self.connect() as connection:
            has_schema = inspect(connection).has_table("alembic_version")
            if has_schema and _select_revision(connection) == SCHEMA_REVISION:
                return
        # Imported lazily, because Alembic adds 0.1 s to start-up.
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        with set_statement_timeout(), _alembic_lock, self.begin_write() as connection:
            if not self._is_sqlite:
                if not has_schema and connection.exec_driver_sql("SHOW server_encoding").scalar() != "UTF8":
                    raise SegsearchError(_ENCODING_MESSAGE)
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({MIGRATION_LOCK})")
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "segsearch_migrations:.")
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise SegsearchError(f"A newer segsearch wrote this database ({error}). Upgrade.") from error


def _select_revision(connection: Connection) -> str | None:
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
