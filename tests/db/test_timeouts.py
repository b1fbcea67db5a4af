"""Paused writers and a stalled Postgres."""

import subprocess
import sys
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest

from segsearch.db import database
from segsearch.db.backup import create_backup, restore_backup
from segsearch.db.database import INDEX_BUILD_LOCK, set_statement_timeout
from segsearch.db.repositories import Repositories
from segsearch.errors import NotFound, Unavailable
from tests.support.processes import wait_until
from tests.support.synthetic import insert_analyses, make_analysis

ANALYSIS = make_analysis(np.random.default_rng(0), ["cat"])

PAUSING_SCRIPT = """
import os, signal, sys
from segsearch.db import database

def pause():
    os.kill(os.getpid(), signal.SIGSTOP)

url, stage, collection_id = sys.argv[1:]
database.IDLE_WRITER_TIMEOUT_SECONDS = database.ADVISORY_LOCK_LEASE_SECONDS = 1
instance = database.Database(url)
if stage == "advisory":
    with instance.try_advisory_lock(database.INDEX_BUILD_LOCK):
        pause()
with instance.begin_write(collection_id) as connection:
    connection.exec_driver_sql(f"UPDATE collections SET version = 99 WHERE id = '{collection_id}'")
    if stage == "idle":
        pause()
    with connection.connection.cursor().copy("COPY removals FROM STDIN"):
        pause()
"""


@contextmanager
def pause_process(repositories, stage):
    """Run a process that holds a lock when it receives SIGSTOP, at `stage` of `PAUSING_SCRIPT`."""
    arguments = repositories.database.url, stage, repositories.collections.get("default").id
    with subprocess.Popen([sys.executable, "-c", PAUSING_SCRIPT, *arguments]) as process:
        try:
            wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            yield
        finally:
            process.kill()


def add_image(repositories, image_id="a", collection="default"):
    insert_analyses(repositories, {image_id: ANALYSIS}, collection=collection)


def can_lock(repositories):
    with repositories.database.try_advisory_lock(INDEX_BUILD_LOCK) as is_acquired:
        return is_acquired


@pytest.mark.parametrize("repositories", ["postgres", "pgbouncer"], indirect=True)
def test_paused_writer_loses_lock_to_waiting_writer(repositories):
    with pause_process(repositories, "idle"):
        add_image(repositories)
    assert repositories.collections.get("default").version == 1


@pytest.mark.parametrize("repositories", ["postgres", "pgbouncer"], indirect=True)
def test_writer_paused_within_statement_is_terminated(repositories, monkeypatch):
    with pause_process(repositories, "statement"):
        with monkeypatch.context() as patch:
            patch.setattr(database, "LOCK_TIMEOUT_SECONDS", 0.5)
            patch.setattr(database, "IDLE_WRITER_TIMEOUT_SECONDS", 0.4)
            with pytest.raises(Unavailable):
                add_image(repositories)
        add_image(repositories)
    assert repositories.collections.get("default").version == 1


@pytest.mark.parametrize("repositories", ["sqlite"], indirect=True)
def test_paused_sqlite_writer_times_out_writers_but_not_readers(repositories, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT_SECONDS", 0.3)
    with pause_process(repositories, "idle"), ThreadPoolExecutor(200) as pool:
        # Without one deadline for both waits, the last writer would wait for the sum of the others' timeouts.
        futures = [pool.submit(add_image, repositories) for _ in range(200)]
        assert not wait(futures, timeout=30).not_done
        assert {type(future.exception()) for future in futures} == {Unavailable}
        with closing(Repositories(repositories.database.url)) as reader:
            assert reader.collections.get("default").version == 0
    add_image(repositories)


@pytest.mark.parametrize("repositories", ["postgres"], indirect=True)
def test_waiting_writers_leave_pool_to_other_collections(repositories):
    repositories.collections.create("other")
    with (
        closing(Repositories(repositories.database.url)) as blocker,
        ThreadPoolExecutor(30) as pool,
        blocker.database.begin_write() as connection,
    ):
        connection.exec_driver_sql("SELECT 1 FROM collections WHERE name = 'default' FOR UPDATE")
        futures = [pool.submit(add_image, repositories, str(index)) for index in range(30)]
        assert not wait(futures, timeout=0.5, return_when=FIRST_COMPLETED).done
        add_image(repositories, collection="other")
        assert not any(future.done() for future in futures)
    assert repositories.collections.get("default").version == 30


@pytest.mark.parametrize("repositories", ["postgres", "pgbouncer"], indirect=True)
@pytest.mark.parametrize("operation", [add_image, lambda r: r.database.check_ready()], ids=["add", "ready"])
def test_stalled_postgres_raises_unavailable_then_recovers(repositories, postgres, monkeypatch, operation):
    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch, postgres.pause():
        patch.setattr(database, "STATEMENT_TIMEOUT_SECONDS", 0.2)
        patch.setattr(database, "READY_TIMEOUT_SECONDS", 0.2)
        assert isinstance(pool.submit(operation, repositories).exception(timeout=30), Unavailable)
    operation(repositories)


@pytest.mark.parametrize("repositories", ["postgres"], indirect=True)
def test_timeout_within_pipeline_raises_unavailable(repositories):
    with (
        pytest.raises(Unavailable),
        set_statement_timeout(0.2),
        repositories.database.connect() as connection,
    ):
        connection.exec_driver_sql("SELECT pg_sleep(%s)", [(60,), (60,)])
    add_image(repositories)


@pytest.mark.parametrize("repositories", ["postgres"], indirect=True)
def test_backup_and_restore_outlast_request_timeouts(repositories, tmp_path, monkeypatch):
    add_image(repositories)
    with monkeypatch.context() as patch:
        patch.setattr(database, "STATEMENT_TIMEOUT_SECONDS", 1e-9)
        create_backup(repositories.database, tmp_path / "backup")
    repositories.images.delete(repositories.collections.get("default"), "a")
    with monkeypatch.context() as patch:
        patch.setattr(database, "STATEMENT_TIMEOUT_SECONDS", 1e-9)
        with pytest.raises(Unavailable), repositories.database.connect() as connection:
            connection.exec_driver_sql("SELECT pg_sleep(1)")
        patch.setattr(database, "IDLE_WRITER_TIMEOUT_SECONDS", 0.5)
        patch.setattr("segsearch.db.backup.secrets.token_hex", lambda _: time.sleep(0.7) or "restored")
        restore_backup(repositories.database, tmp_path / "backup")
    assert repositories.images.get(repositories.collections.get("default"), "a")


@pytest.mark.parametrize("repositories", ["postgres", "pgbouncer"], indirect=True)
def test_advisory_lock_is_exclusive_beyond_one_lease(repositories, monkeypatch):
    monkeypatch.setattr(database, "ADVISORY_LOCK_LEASE_SECONDS", 1)
    with closing(Repositories(repositories.database.url)) as other:
        with repositories.database.try_advisory_lock(INDEX_BUILD_LOCK) as is_acquired:
            assert (is_acquired, can_lock(other)) == (True, False)
            time.sleep(1.2)
            assert not can_lock(other)
        with pytest.raises(NotFound), other.database.try_advisory_lock(INDEX_BUILD_LOCK) as is_acquired:
            other.collections.get("missing")
        assert (is_acquired, can_lock(repositories)) == (True, True)


@pytest.mark.parametrize("repositories", ["pgbouncer"], indirect=True)
def test_paused_process_loses_advisory_lock(repositories):
    with pause_process(repositories, "advisory"):
        wait_until(lambda: can_lock(repositories), timeout=30)
