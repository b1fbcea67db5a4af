"""Erasure of deleted data from SQLite's files, and the purge of deleted collections."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from sqlalchemy import func, select

from segsearch.bootstrap.database import open_repositories
from segsearch.core.types import WorkingCopy
from segsearch.db import database, sqlite, tables
from segsearch.db.backup import create_backup, restore_backup
from segsearch.db.database import make_sqlite_url
from segsearch.db.repositories import Repositories, collection_lifecycle
from segsearch.db.repositories.images import ImageUpsert, PreparedImage
from segsearch.errors import NotFound
from segsearch.settings import Settings
from tests.support.processes import wait_until
from tests.support.synthetic import MODEL, make_analysis, make_prepared_image

ANALYSIS = make_analysis(np.random.default_rng(0), ["cat"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "segsearch.db"


@pytest.fixture
def server(path, monkeypatch):
    """Repositories that stay open, as a server's do."""
    monkeypatch.setattr(database, "CHECKPOINT_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(sqlite, "CHECKPOINT_TIMEOUT_SECONDS", 0.05)
    with closing(Repositories(make_sqlite_url(path))) as repositories:
        for name in "default", "shop":
            repositories.collections.create(name, MODEL)
        yield repositories


def add_images(repositories, count, marker="secret", name="shop"):
    """Add images of 56 kB. Their pixels and metadata contain `marker`."""
    content = WorkingCopy(f"{marker}-pixels ".encode() * 4000, 8, 6), ANALYSIS
    images = [
        PreparedImage(
            ImageUpsert(str(index), f"{marker[0]}{index}", {"note": f"{marker}-note"}, replace=True), content
        )
        for index in range(count)
    ]
    collection = repositories.collections.get(name)
    repositories.images.upsert_images(collection, images)
    return collection


def read_files(path):
    # In a subprocess, because closing a file releases this process's POSIX locks on it.
    return subprocess.run(["cat", path, f"{path}-wal"], capture_output=True).stdout


def get_wal_size(path):
    return path.with_name(f"{path.name}-wal").stat().st_size


def count_rows(repositories, table):
    with repositories.database.connect() as connection:
        return connection.scalar(select(func.count()).select_from(table))


@pytest.mark.parametrize(
    ("operation", "marker"),
    [
        (lambda r, c: r.images.delete(c, "0"), b"secret"),
        (lambda r, c: r.images.update_image(c, "0", {"note": "public"}, 1000), b"secret-note"),
        (lambda r, c: add_images(r, 1, "public"), b"secret"),
        (lambda r, c: r.collections.delete("shop"), b"secret"),
    ],
    ids=["delete", "patch", "replace", "delete-collection"],
)
def test_removed_data_is_erased_once_older_reader_ends(server, path, operation, marker):
    collection = add_images(server, 1)
    with closing(Repositories(server.database.url)) as reader:
        with reader.database.begin_snapshot() as connection:
            connection.execute(select(tables.images)).all()
            operation(server, collection)
            assert marker in read_files(path)
            wait_until(lambda: server.database._wal._blocked_frame is not None)
        wait_until(lambda: marker not in read_files(path), timeout=10)


def test_delete_by_killed_process_is_erased_at_default_interval(path):
    with closing(Repositories(make_sqlite_url(path))) as server:
        server.collections.create("shop", MODEL)
        add_images(server, 1)
        script = (
            "import os, sys; from segsearch.db.repositories import Repositories;"
            "r = Repositories(sys.argv[1]); r.images.delete(r.collections.get('shop'), '0'); os._exit(0)"
        )
        subprocess.run([sys.executable, "-c", script, server.database.url], check=True)
        wait_until(lambda: b"secret" not in read_files(path), timeout=10)


def test_sqlite_commits_use_fullfsync(server):
    with server.database.connect() as connection:
        values = [
            connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("fullfsync", "synchronous")
        ]
    assert values == [1, 2]


@pytest.mark.parametrize("auto_vacuum", ["FULL", "NONE"], ids=["new", "0.1.0"])
def test_collection_delete_bounds_wal_admits_writers_and_shrinks_file(server, path, monkeypatch, auto_vacuum):
    add_images(server, 200)
    add_images(server, 5, "public", "default")
    server.close()
    if auto_vacuum == "NONE":
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript("PRAGMA auto_vacuum = NONE; VACUUM")
    monkeypatch.setattr(database, "CHECKPOINT_INTERVAL_SECONDS", 600)
    monkeypatch.setattr(sqlite, "CHECKPOINT_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(database, "MAX_WAL_BYTES", 1_000_000)
    monkeypatch.setattr(collection_lifecycle, "PURGE_BATCH_SIZE", 10)
    monkeypatch.setattr(collection_lifecycle, "PURGE_TIMEOUT_SECONDS", 600)
    wal_sizes = []

    with closing(Repositories(make_sqlite_url(path))) as repositories:
        limit_wal_size = repositories.database.limit_wal_size
        wait_until(limit_wal_size)

        def write_between_batches():
            wal_sizes.append(get_wal_size(path))
            default = repositories.collections.get("default")
            repositories.images.update_image(default, "0", {"batches": len(wal_sizes)}, 1000)
            return limit_wal_size()

        monkeypatch.setattr(repositories.database, "limit_wal_size", write_between_batches)
        assert path.stat().st_size > 11_000_000
        repositories.collections.delete("shop")
        assert count_rows(repositories, tables.working_copies) == 5

    assert len(wal_sizes) == 20
    assert max(wal_sizes) < 2_500_000
    assert path.stat().st_size < 1_000_000


def test_purge_stops_while_reader_prevents_checkpoint(server, path, monkeypatch):
    add_images(server, 100)
    wait_until(lambda: get_wal_size(path) == 0)
    monkeypatch.setattr(database, "MAX_WAL_BYTES", 1_000_000)
    monkeypatch.setattr(collection_lifecycle, "PURGE_BATCH_SIZE", 10)
    with server.database.begin_snapshot() as connection:
        connection.execute(select(tables.collections)).all()
        server.collections.delete("shop")
        assert get_wal_size(path) < 2_500_000
    server.collections.purge_deleted()
    assert count_rows(server, tables.images) == 0


@pytest.fixture
def partly_purged_collection(repositories, monkeypatch):
    """The state that a kill after the first batch leaves."""
    repositories.collections.create("shop")
    collection = add_images(repositories, 30)
    monkeypatch.setattr(collection_lifecycle, "PURGE_BATCH_SIZE", 10)
    monkeypatch.setattr(collection_lifecycle, "PURGE_TIMEOUT_SECONDS", 0)
    repositories.collections.delete("shop")
    assert count_rows(repositories, tables.images) == 20
    return collection


def test_interrupted_purge_is_invisible_and_resumed(repositories, partly_purged_collection, tmp_path):
    assert [collection.name for collection in repositories.collections.list_all()] == ["default"]
    with pytest.raises(NotFound):
        repositories.images.delete(partly_purged_collection, "0")
    assert repositories.models.set_model_if_empty(replace(MODEL, id="another"))
    assert repositories.images.count_images(repositories.collections.create("shop")) == 0

    with open_repositories(Settings(data=tmp_path, database_url=repositories.database.url)):
        wait_until(lambda: count_rows(repositories, tables.collections) == 2)
    assert count_rows(repositories, tables.regions) == 0


def test_backup_and_restore_ignore_partly_purged_collection(repositories, partly_purged_collection, tmp_path):
    create_backup(repositories.database, tmp_path / "backup")
    assert b"secret" not in (tmp_path / "backup").read_bytes()
    restore_backup(repositories.database, tmp_path / "backup")
    assert count_rows(repositories, tables.collections) == 1


def test_deleting_process_finishes_purge_before_exit(server, tmp_path, monkeypatch):
    add_images(server, 30)
    monkeypatch.setattr(collection_lifecycle, "PURGE_BATCH_SIZE", 5)
    monkeypatch.setattr(collection_lifecycle, "PURGE_TIMEOUT_SECONDS", 0)
    with open_repositories(Settings(data=tmp_path)) as repositories:
        repositories.collections.delete("shop")
    assert count_rows(server, tables.images) == 0


def test_rebalanced_pages_keep_no_deleted_metadata(path):
    """With this seed, `secure_delete` alone leaves a value of one deleted image in the file."""
    with closing(Repositories(make_sqlite_url(path))) as repositories:
        collection, rng = repositories.collections.create("default", MODEL), np.random.default_rng(1)
        analysis = make_analysis(rng, ["cat"])
        image_ids = [f"<{rng.bytes(rng.integers(4, 90)).hex()}>" for _ in range(200)]
        tags = {i: [f"{i[:9]}{rng.bytes(rng.integers(1, 60)).hex()}>" for _ in range(12)] for i in image_ids}
        images = [make_prepared_image(i, analysis, {"tags": tags[i]}, sha256="0") for i in image_ids]
        repositories.images.upsert_images(collection, images)
        for image_id in image_ids[:100]:
            repositories.images.delete(collection, image_id)

    content = path.read_bytes()
    assert [i for i in image_ids if i[:9].encode() in content] == image_ids[100:]
    with closing(Repositories(make_sqlite_url(path))) as repositories:
        record = repositories.images.get(collection, image_ids[-1])
    assert (record.metadata, record.concepts) == ({"tags": tags[image_ids[-1]]}, ["cat"])
