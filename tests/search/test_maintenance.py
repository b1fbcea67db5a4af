import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from types import SimpleNamespace

import faiss
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from segsearch.bootstrap.embedded import open_embedded_services, open_index_store, open_local_search
from segsearch.core.region_vectors import WHOLE_IMAGE_KEY
from segsearch.db.database import make_sqlite_url
from segsearch.db.repositories import Repositories
from segsearch.errors import Unavailable
from segsearch.index import maintenance
from segsearch.index.cache import IndexCache
from segsearch.index.maintenance import IndexMaintenance, should_rebuild
from segsearch.index.snapshots import SnapshotStore
from segsearch.index.subprocess_builder import SubprocessBuilder
from segsearch.schemas import SearchOptions
from segsearch.settings import Settings
from tests.support.processes import wait_until
from tests.support.synthetic import MODEL, insert_analyses, make_analysis

rng = np.random.default_rng(5)
QUERY = make_analysis(rng, ["cat"])


def search_top_ids(services):
    return [
        r.record.image_id
        for r in services.search_service.search_images(
            "default", QUERY, SearchOptions(concepts=["cat"], limit=5)
        ).results
    ]


@contextmanager
def start_maintenance(services):
    with open_local_search(services.settings, services.repositories, run_maintenance=True) as search:
        yield search._index_cache


@pytest.fixture
def subprocess_builder(services, monkeypatch):
    """Makes `services` rebuild in a subprocess, as a server does."""
    settings = services.settings
    location = settings.cluster_url or str(settings.data / "index")
    with closing(SubprocessBuilder(services.repositories.database.url, location)) as builder:
        monkeypatch.setattr(services.search._index_cache, "_builder", builder)
        yield builder


@pytest.fixture
def empty_services(tmp_path):
    with closing(Repositories(make_sqlite_url(tmp_path / "segsearch.db"))) as repositories:
        repositories.collections.create("default", MODEL)
    with open_embedded_services(Settings(data=tmp_path)) as opened_services:
        yield opened_services


def create_maintenance(services, build_index):
    """Return an `IndexMaintenance` that is not started, and whose large builds call `build_index`."""
    store = SnapshotStore(services.repositories, services.settings.data / "index")
    index_cache = IndexCache(services.repositories, store, SimpleNamespace(build_index=build_index))
    return IndexMaintenance(services.repositories, store, index_cache)


def run_maintenance_cycle(index_maintenance):
    index_maintenance.maintain_indexes()
    if index_maintenance._build_thread.is_alive():
        index_maintenance._build_thread.join()


def add_images(services, image_count, collection="default"):
    if collection != "default":
        services.repositories.collections.create(collection)
    analyses = {f"image {i}": make_analysis(rng) for i in range(image_count)}
    insert_analyses(services.repositories, analyses, collection=collection)


@pytest.mark.usefixtures("subprocess_builder")
def test_searches_and_writes_continue_during_rebuild(services):
    expected, iteration = search_top_ids(services), 0
    with ThreadPoolExecutor() as pool:
        rebuild = pool.submit(services.collections.rebuild_tree, "default")
        while not wait([rebuild], timeout=0.05).done:
            iteration += 1
            insert_analyses(services.repositories, {f"copy {iteration}": QUERY})
            if iteration > 1:
                services.images.delete_image("default", f"copy {iteration - 1}")
            assert search_top_ids(services) == [f"copy {iteration}", *expected[:4]]

    assert rebuild.result().sets
    assert iteration > 3
    assert search_top_ids(services) == [f"copy {iteration}", *expected[:4]]


def test_killed_rebuild_leaves_results_unchanged(services, subprocess_builder):
    expected = search_top_ids(services)
    previous_tree_ids = services.repositories.trees.list_ids()
    with ThreadPoolExecutor() as pool:
        rebuild = pool.submit(services.collections.rebuild_tree, "default")
        # Kill each backend while it writes: FAISS its index file, Redis Cluster its keys.
        wait_until(
            lambda: (
                services.repositories.trees.list_ids() != previous_tree_ids
                or any(services.settings.data.glob("*/*.part"))
            ),
            poll_interval=0.001,
        )
        for process in list(subprocess_builder._processes):
            process.kill()
        with pytest.raises(Unavailable):
            rebuild.result()

    assert search_top_ids(services) == expected
    with open_embedded_services(services.settings) as restarted:
        assert search_top_ids(restarted) == expected


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:1000], lambda data: data[:500_000] + bytes(1000) + data[501_000:]],
    ids=["truncated", "zeroed"],
)
def test_corrupt_index_file_is_rebuilt_without_changing_results(copy_collection, corrupt):
    settings = copy_collection("faiss")
    with open_embedded_services(settings) as services:
        expected = search_top_ids(services)
    [index_file] = (settings.data / "index").glob("*.segsearch-index")
    index_file.write_bytes(corrupt(index_file.read_bytes()))

    with open_embedded_services(settings) as services:
        assert search_top_ids(services) == expected
        collection = services.repositories.collections.get("default")
        with start_maintenance(services) as index_cache:
            wait_until(lambda: index_cache.get_index(collection).tree_id == collection.tree)


@pytest.mark.parametrize("index_backend", ["faiss"], scope="session")
def test_growth_triggers_rebuild_and_removes_old_index_file(services):
    [old_file] = (services.settings.data / "index").glob("*.segsearch-index")
    insert_analyses(services.repositories, {f"new {i}": make_analysis(rng) for i in range(900)})
    collection = services.repositories.collections.get("default")

    with start_maintenance(services) as index_cache:
        wait_until(lambda: index_cache.get_index(collection).built_version == 8900 and not old_file.exists())


def test_deleted_image_triggers_rebuild_after_24_hours(copy_collection):
    with open_embedded_services(copy_collection("faiss")) as services:
        [index_file] = (services.settings.data / "index").glob("*.segsearch-index")

        def is_due(age_hours):
            os.utime(index_file, (time.time() - age_hours * 3600,) * 2)
            with open_local_search(services.settings, services.repositories, run_maintenance=False) as search:
                index = search._index_cache.get_index(services.repositories.collections.get("default"))
            return should_rebuild(index, is_idle=False, now=time.time())

        assert not is_due(25)
        services.images.delete_image("default", "1")
        assert not is_due(23)
        assert is_due(25)
        with start_maintenance(services):
            wait_until(lambda: not index_file.exists())


def test_signature_index_applies_deletes_and_purges_them_after_24_hours(empty_services):
    add_images(empty_services, 3)
    index_cache, collections = empty_services.search._index_cache, empty_services.repositories.collections
    index_cache.get_signature_index(collections.get("default"), "bosp")
    empty_services.images.delete_image("default", "image 1")
    collection = collections.get("default")

    index = index_cache.get_signature_index(collection, "bosp")

    assert list(index.get_concept_bitmap(WHOLE_IMAGE_KEY)) == [1, 3]
    assert not should_rebuild(index, is_idle=True, now=time.time() + 23 * 3600)
    assert should_rebuild(index, is_idle=True, now=time.time() + 25 * 3600)
    index_cache.rebuild_signature_indexes(collection, lambda _: True)
    assert len(index_cache.get_signature_index(collection, "bosp").indexed_regions[WHOLE_IMAGE_KEY].pool) == 2


def test_failed_rebuild_is_retried_with_growing_delay_after_failure(empty_services, monkeypatch):
    clock, attempt_times = SimpleNamespace(monotonic=lambda: clock.now, time=time.time, now=0), []
    monkeypatch.setattr(maintenance, "time", clock)

    def fail_slowly(collection, keep_tree):
        attempt_times.append(clock.now)
        clock.now += 100
        raise MemoryError

    add_images(empty_services, 200)
    index_maintenance = create_maintenance(empty_services, fail_slowly)
    for _ in range(22):
        run_maintenance_cycle(index_maintenance)
        clock.now += 10

    assert list(np.diff(attempt_times) - 100) == [30, 60, 120]


def test_small_and_large_builds_do_not_wait_for_each_other(empty_services):
    may_finish, large_builds = threading.Event(), []

    def build_slowly(collection, keep_tree):
        large_builds.append(collection.name)
        may_finish.wait(60)

    for name, image_count in {"a-small": 1, "b-medium": 200, "c-large": 400, "d-small": 1}.items():
        add_images(empty_services, image_count, name)
    index_maintenance = create_maintenance(empty_services, build_slowly)

    def list_built_collections():
        index_maintenance.maintain_indexes()
        return [c.name for c in empty_services.repositories.collections.list_all() if c.tree]

    try:
        wait_until(lambda: list_built_collections() == ["a-small", "d-small"] and large_builds)
        assert large_builds == ["c-large"]
    finally:
        may_finish.set()
        index_maintenance._build_thread.join()


def test_server_is_unready_while_index_fails_to_load(empty_services, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    add_images(empty_services, 1)
    monkeypatch.setattr(maintenance, "RETRY_DELAY_SECONDS", 0)
    index_maintenance = create_maintenance(empty_services, None)
    with monkeypatch.context() as patch:
        patch.setattr(empty_services.repositories.analyses, "get_changes", raise_memory_error)
        index_maintenance.maintain_indexes()
        with pytest.raises(Unavailable, match="1 of 1 indexes failed to load"):
            index_maintenance._index_cache.check_ready()

    index_maintenance.maintain_indexes()
    index_maintenance._index_cache.check_ready()


def test_files_of_deleted_collection_are_deleted(empty_services):
    add_images(empty_services, 1, "temporary")
    empty_services.collections.rebuild_tree("temporary")
    empty_services.collections.rebuild_tree("temporary")
    directory = empty_services.settings.data / "index"
    assert len(list(directory.glob("*.segsearch-index"))) == 1
    (directory / "0123456789abcdef-1.segsearch-index").write_text("written by release 0.1.0")

    empty_services.repositories.collections.delete("temporary")
    with open_embedded_services(empty_services.settings):
        pass

    assert not list(directory.iterdir())


def test_index_directory_survives_change_of_credentials_or_address(postgres, tmp_path):
    def load_index(url, *, build=False):
        with (
            closing(Repositories(url)) as repositories,
            open_index_store(Settings(data=tmp_path, database_url=url), repositories) as index_store,
        ):
            if build:
                index_store.build_index(repositories.collections.create("default", MODEL))
            return index_store.load_index(repositories.collections.get("default"))

    url, other_database_url = postgres.create_database(), postgres.create_database()
    load_index(other_database_url, build=True)
    load_index(url, build=True)
    directories = set(tmp_path.iterdir())
    (legacy_directory := tmp_path / "index-0123abcd").mkdir()
    (legacy_directory / "0123456789abcdef-1.segsearch-index").write_text("written by release 0.1.0")
    with closing(Repositories(url)) as repositories, repositories.database.connect() as connection:
        connection.exec_driver_sql("CREATE ROLE rotated LOGIN SUPERUSER PASSWORD 'new'")
    new_url = "postgresql://rotated:new@" + url.partition("@")[2]

    assert load_index(new_url)
    assert set(tmp_path.iterdir()) == directories
    assert load_index(new_url.replace("127.0.0.1", "localhost"))
    assert len(list(tmp_path.iterdir())) == 2
    assert load_index(other_database_url)


def test_embedded_use_leaves_host_process_alone(copy_collection, monkeypatch):
    def get_thread_counts():
        blas_pools = (pool for pool in threadpool_info() if pool["user_api"] == "blas")
        return faiss.omp_get_max_threads(), {pool["num_threads"] for pool in blas_pools}

    monkeypatch.delattr(subprocess, "Popen")
    with threadpool_limits(2):
        expected = get_thread_counts()
        with open_embedded_services(copy_collection("faiss")) as services:
            search_top_ids(services)
            assert get_thread_counts() == expected
            add_images(services, 1, "small")
            services.collections.rebuild_tree("small")


def test_search_times_out_while_another_thread_loads_the_index(services, monkeypatch):
    monkeypatch.setattr("segsearch.index.cache.UPDATE_TIMEOUT_SECONDS", 0.01)
    indexes = services.search._index_cache._get_indexes(services.repositories.collections.get("default"))
    with indexes.regions.update_lock, pytest.raises(Unavailable, match="still loading"):
        search_top_ids(services)
