"""Backup and restore. A backup is a SQLite database with the standard schema, so it can be migrated."""

import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import Mapping
from contextlib import closing
from itertools import product
from pathlib import Path

from sqlalchemy import JSON, ColumnElement, Connection, Table, Text, cast, delete, exc, select, update

from segsearch.db.database import Database, make_sqlite_url, set_statement_timeout
from segsearch.db.repositories.collections import IS_DELETED
from segsearch.db.tables import api_keys, cluster_layouts, collections, images, models, schema, trees
from segsearch.errors import Conflict, InvalidRequest

COPY_BATCH_SIZE = 500


@set_statement_timeout()
def create_backup(database: Database, backup_path: Path) -> None:
    """Write a consistent snapshot of a live database to `backup_path`, atomically."""
    with tempfile.TemporaryDirectory(dir=backup_path.parent) as directory:
        temporary_path = Path(directory, "backup")
        with closing(Database(make_sqlite_url(temporary_path), is_temporary=True)) as backup:
            with backup.connect() as target:
                # A failed copy is discarded and the source enforces its constraints, so skip journalling and
                # foreign key checks.
                target.exec_driver_sql("PRAGMA journal_mode = OFF").all()
                target.exec_driver_sql("PRAGMA foreign_keys = OFF")
            with backup.begin_write() as target, database.begin_snapshot() as source:
                for table in schema.sorted_tables:
                    if table is not cluster_layouts:  # It describes a Redis Cluster, which is not backed up.
                        _copy_table(source, target, table, {})
        temporary_path.chmod(0o600)
        temporary_path.replace(backup_path)


@set_statement_timeout()
def restore_backup(database: Database, backup_path: Path) -> None:
    """Restore into a database without images, in one transaction.

    Existing API keys that are not restricted to a collection stay valid.
    """
    with tempfile.TemporaryDirectory() as directory:
        # Opening a database migrates it, so open a copy and leave the backup unmodified.
        temporary_path = shutil.copyfile(backup_path, Path(directory, "backup"))
        try:
            with (
                closing(Database(make_sqlite_url(temporary_path), is_temporary=True)) as backup,
                backup.begin_snapshot() as source,
            ):
                is_intact = source.exec_driver_sql("PRAGMA quick_check").scalar() == "ok"
                if is_intact and source.scalar(select(collections.c.id).limit(1)):
                    with database.begin_write() as target:
                        return _restore_tables(source, target)
        except exc.DatabaseError as error:
            if not isinstance(error.orig, sqlite3.DatabaseError):
                raise
    raise InvalidRequest(f"{backup_path} is damaged, or was not written by `segsearch backup`.")


def _restore_tables(source: Connection, target: Connection) -> None:
    if target.dialect.name == "postgresql":
        # A restore sends large batches, possibly slowly, and must not count as a stalled writer.
        target.exec_driver_sql(
            "SET LOCAL application_name = 'segsearch restore'; "
            "SET LOCAL idle_in_transaction_session_timeout = '10min'"
        )
    target.execute(select(collections.c.id).with_for_update())
    if target.scalar(select(images.c.key).join(collections).where(~IS_DELETED).limit(1)) is not None:
        raise Conflict("The database contains images. Restore into an empty database.")
    target.execute(delete(collections))
    target.execute(delete(models))
    # As on collection deletion: a key for an empty collection must not grant access to a restored collection
    # with the same name.
    not_in_backup = api_keys.c.id.not_in(source.scalars(select(api_keys.c.id)).all())
    is_restricted = api_keys.c.collection.is_not(None)
    target.execute(update(api_keys).where(not_in_backup, is_restricted).values(revoked=True))
    existing_key_ids = target.scalars(select(api_keys.c.id)).all()
    # New ids stop running services from reusing cached indexes and sessions with the restored data.
    old_ids = source.scalars(select(collections.c.id).union(select(trees.c.id)))
    new_ids = {old_id: secrets.token_hex(8) for old_id in old_ids}
    for table in schema.sorted_tables:
        if table is api_keys:
            _copy_table(source, target, table, {}, api_keys.c.id.not_in(existing_key_ids))
        else:
            _copy_table(source, target, table, new_ids)
    # Otherwise the planner assumes empty tables until the next automatic ANALYZE.
    if target.dialect.name == "postgresql":
        target.exec_driver_sql(f"ANALYZE {', '.join(schema.tables)}")


def _copy_table(
    source: Connection,
    target: Connection,
    table: Table,
    new_ids: Mapping[str, str],
    *where: ColumnElement[bool],
) -> None:
    """Copy the rows of `table`, except those of deleted collections that are not purged yet."""
    if table is collections:
        where += (~IS_DELETED,)
    elif "collection" in table.c and table is not api_keys:
        where += (table.c.collection.not_in(select(collections.c.id).where(IS_DELETED)),)
    columns = (cast(column, Text) if isinstance(column.type, JSON) else column for column in table.c)
    rows = source.execute(select(*columns).where(*where), execution_options={"yield_per": COPY_BATCH_SIZE})
    id_indexes = [index for index, name in enumerate(table.c.keys()) if name in ("id", "collection")]
    for batch in rows.partitions():
        remapped_rows = [list(row) for row in batch]
        for row, index in product(remapped_rows, id_indexes):
            row[index] = new_ids.get(row[index], row[index])
        _insert_rows(target, table, remapped_rows)


def _insert_rows(target: Connection, table: Table, rows: list[list[object]]) -> None:
    """Insert through the driver, which is several times faster than SQLAlchemy statements."""
    column_names = ", ".join(f'"{column.name}"' for column in table.c)
    if target.dialect.name == "sqlite":
        placeholders = ", ".join("?" * len(table.c))
        statement = f"INSERT INTO {table.name} ({column_names}) VALUES ({placeholders})"
        target.exec_driver_sql(statement, list(map(tuple, rows)))
        return
    statement = f"COPY {table.name} ({column_names}) FROM STDIN"
    error_type = target.dialect.loaded_dbapi.Error
    try:
        with closing(target.connection.cursor()) as cursor, cursor.copy(statement) as stream:
            for row in rows:
                stream.write_row(row)
    except error_type as error:
        raise exc.DBAPIError.instance(statement, None, error, error_type) from error
