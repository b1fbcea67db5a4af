"""SQLite connections, and the file maintenance that erases deleted data and frees its space."""

import logging
import shutil
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import Connection, Engine, create_engine, event, exc

log = logging.getLogger(__name__)

CHECKPOINT_TIMEOUT_SECONDS = 1.0
"""How long a checkpoint blocks writers while it waits for readers of older snapshots."""
MAX_REWRITE_ROW_COUNT = 200_000
"""The most rows that `rewrite_tables` rewrites, since it blocks writers for about a second at this size."""


def create_sqlite_engine(url: str, pool_timeout: float) -> Engine:
    engine = create_engine(url, isolation_level="AUTOCOMMIT", pool_timeout=pool_timeout)
    event.listen(engine, "connect", _configure_connection)
    return engine


def _configure_connection(connection: sqlite3.Connection, _: object) -> None:
    # `auto_vacuum` must precede a new file's first write. On an existing file it would take the write lock.
    if connection.execute("PRAGMA page_count").fetchone() == (0,):
        connection.execute("PRAGMA auto_vacuum = FULL")
    # On macOS, only `fullfsync` flushes the drive's cache. It also applies to checkpoints.
    connection.executescript(
        """
        PRAGMA fullfsync = ON;
        PRAGMA journal_mode = WAL;
        PRAGMA journal_size_limit = 16777216;
        PRAGMA synchronous = FULL;
        PRAGMA foreign_keys = ON;
        PRAGMA secure_delete = ON;
        """
    )


def set_busy_timeout(connection: Connection, timeout: float) -> None:
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {timeout * 1000:.0f}").all()


def enable_auto_vacuum(connection: Connection, path: Path) -> None:
    """Rewrite a file of release 0.1.0 once, so that deletes shrink it. On failure it stays as it was."""
    if connection.exec_driver_sql("PRAGMA auto_vacuum").scalar():
        return
    # VACUUM writes one copy to a temporary file and one to the WAL.
    if shutil.disk_usage(path).free < (required_bytes := 2.2 * path.stat().st_size):
        log.warning("%s cannot shrink until a start has %.0f MB of free disk.", path, required_bytes / 1e6)
        return
    log.info("Rewriting %s once, so that deletes free disk space.", path)
    try:
        connection.exec_driver_sql("PRAGMA auto_vacuum = FULL")
        connection.exec_driver_sql("VACUUM")
    except exc.OperationalError as error:
        log.warning("VACUUM of %s failed (%s). It is retried at the next start.", path, error.orig)


def rewrite_tables(connection: Connection, names: Sequence[str]) -> None:
    """Rewrite tables and their indexes, unless they have more than `MAX_REWRITE_ROW_COUNT` rows.

    `secure_delete` misses the stale copies of rows that B-tree rebalancing leaves in unused parts of pages.
    """
    counts = (
        f"(SELECT count(*) FROM (SELECT 1 FROM {name} LIMIT {MAX_REWRITE_ROW_COUNT + 1}))" for name in names
    )
    if connection.exec_driver_sql(f"SELECT {' + '.join(counts)}").scalar_one() > MAX_REWRITE_ROW_COUNT:
        return
    # The rows are inserted again, so their deletion must not cascade.
    connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
    try:
        connection.exec_driver_sql("PRAGMA temp_store = MEMORY")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        for name in names:
            connection.exec_driver_sql(f"CREATE TEMP TABLE live_rows AS SELECT * FROM {name}")
            connection.exec_driver_sql(f"DELETE FROM {name}")
            connection.exec_driver_sql(f"INSERT INTO {name} SELECT * FROM live_rows")
            connection.exec_driver_sql("DROP TABLE live_rows")
        connection.exec_driver_sql("COMMIT")
    finally:
        connection.invalidate()  # Closing it rolls back a failed rewrite, and discards the pragmas.


class WriteAheadLog:
    """The WAL file. `secure_delete` writes zeroed pages to it, but the deleted bytes stay in the database
    file until a checkpoint, and in older WAL frames until truncation."""

    def __init__(self, database_path: Path) -> None:
        self._path = Path(f"{database_path}-wal")
        self._blocked_frame: int | None = None

    def get_size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def truncate(self, connection: Connection) -> None:
        """Checkpoint and truncate the WAL, unless a transaction outlasts `CHECKPOINT_TIMEOUT_SECONDS`."""
        _, frame_count, copied_count = connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").one()
        # Do not block writers again for a long reader, such as a backup, that blocked the last attempt.
        if copied_count == frame_count or copied_count != self._blocked_frame:
            set_busy_timeout(connection, CHECKPOINT_TIMEOUT_SECONDS)
            is_busy, _, copied_count = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()
            self._blocked_frame = copied_count if is_busy else None
