"""Searches after the database has gone back in time, and has assigned the same keys to other images."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import psycopg
import pytest

from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.errors import InvalidRequest, NotFound, Unavailable
from segsearch.index.maintenance import IndexMaintenance
from segsearch.schemas import SearchOptions
from tests.support.synthetic import insert_analyses, make_analysis

rng = np.random.default_rng(11)
LOST_IMAGE, NEW_IMAGE = make_analysis(rng, ["cat"]), make_analysis(rng, ["dog"])


@pytest.fixture
def create_recovery_point(request, services):
    """A function that copies the database, and returns a function that restores it under `services`."""
    database = services.repositories.database

    def copy_sqlite():
        path, copy = services.settings.data / "segsearch.db", sqlite3.connect(":memory:")
        request.addfinalizer(copy.close)
        with closing(sqlite3.connect(path)) as connection:
            connection.backup(copy)

        def restore():
            with closing(sqlite3.connect(path)) as connection:
                copy.backup(connection)

        return restore

    def copy_postgres():
        postgres, name = request.getfixturevalue("postgres"), database.url.rpartition("/")[2]

        def disconnect_and_execute(*statements):
            with psycopg.connect(postgres.get_url("postgres"), autocommit=True) as connection:
                connection.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name]
                )
                for statement in statements:
                    connection.execute(statement)
            database._engine.dispose()

        disconnect_and_execute(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
        return lambda: disconnect_and_execute(
            f"DROP DATABASE {name} WITH (FORCE)", f"ALTER DATABASE {name}_copy RENAME TO {name}"
        )

    return copy_sqlite if database.url.startswith("sqlite") else copy_postgres


def search_images(services, query, **options):
    page = services.search_service.search_images("default", query, SearchOptions(limit=3, **options))
    return [(result.record.image_id, result.score) for result in page.results]


def search_each_index(services, query):
    return [
        search_images(services, query, concepts=[query.regions[0].concept]),
        search_images(services, query, method="bosw", rerank=False),
    ]


@pytest.mark.parametrize("new_count", [0, 2, 3], ids=["behind", "same version", "ahead"])
def test_loaded_indexes_forget_lost_images(services, create_recovery_point, new_count):
    expected = search_each_index(services, LOST_IMAGE)
    restore = create_recovery_point()
    insert_analyses(services.repositories, {"lost": LOST_IMAGE, "also lost": LOST_IMAGE})
    assert [results[0] for results in search_each_index(services, LOST_IMAGE)] == [("lost", 1)] * 2

    restore()
    insert_analyses(services.repositories, {f"new {i}": NEW_IMAGE for i in range(new_count)})

    assert search_each_index(services, LOST_IMAGE) == expected
    for results in search_each_index(services, NEW_IMAGE):
        assert results[:new_count] == [(f"new {i}", 1) for i in range(new_count)]


@pytest.mark.parametrize("index_backend", ["faiss"], scope="session")
def test_index_file_with_lost_images_is_rebuilt(services, create_recovery_point):
    expected, collections = search_each_index(services, LOST_IMAGE), services.repositories.collections
    restore, index_store = create_recovery_point(), services.search._index_cache._index_store
    insert_analyses(services.repositories, {"lost": LOST_IMAGE})
    # A new replica writes its own file for the stored tree, at the current version.
    next(services.settings.data.glob("index/*.segsearch-index")).unlink()
    index_store.build_index(collections.get("default"), keep_tree=True)

    restore()
    insert_analyses(services.repositories, {"new": NEW_IMAGE})

    with open_embedded_services(services.settings) as restarted:
        assert search_each_index(restarted, LOST_IMAGE) == expected
    assert index_store.load_index(collections.get("default")) is None
    assert index_store.load_index(index_store.build_index(collections.get("default"), keep_tree=True))


@pytest.mark.parametrize("index_backend", ["cluster"], scope="session")
@pytest.mark.parametrize("detector", ["search", "synchroniser"])
def test_cluster_layout_with_lost_delete_is_discarded(services, create_recovery_point, analyses, detector):
    image_id, query = next((i, a) for i, a in analyses.items() if [r.concept for r in a.regions] == ["sky"])
    repositories, index_cache = services.repositories, services.search._index_cache
    index_store, restore = index_cache._index_store, create_recovery_point()
    search_images(services, query, concepts=["sky"])
    services.images.delete_image("default", image_id)
    index_store.synchroniser.sync_collections()  # This removes the image's vectors from Redis.
    assert search_images(services, query, concepts=["sky"])[0][0] != image_id

    restore()
    insert_analyses(repositories, {"new": NEW_IMAGE, "newer": NEW_IMAGE})
    if detector == "synchroniser":
        index_store.synchroniser.sync_collections()
    else:
        assert search_images(services, query, concepts=["sky"])[0] == (image_id, 1)

    assert (
        repositories.cluster_layouts.get_active_state(repositories.collections.get("default"), None) is None
    )
    if detector == "synchroniser":
        index_maintenance = IndexMaintenance(repositories, index_store, index_cache)
        index_maintenance.maintain_indexes()
        index_maintenance._build_thread.join()
        page = services.search_service.search_images("default", query, SearchOptions(concepts=["sky"]))
        assert page.results[0].record.image_id == image_id
        assert page.path[0].sub_nodes


@pytest.mark.parametrize("index_backend", ["faiss"], scope="session")
def test_image_count_is_not_cached_across_histories(services, create_recovery_point):
    restore, collections = create_recovery_point(), services.repositories.collections
    insert_analyses(services.repositories, {"lost": LOST_IMAGE})
    assert services.images.count_images(collections.get("default")) == 8001
    restore()
    services.images.delete_image("default", "1")
    assert services.images.count_images(collections.get("default")) == 7999


@pytest.mark.parametrize("index_backend", ["faiss"], scope="session")
def test_version_missing_from_lagging_database_raises_unavailable(services):
    collection = services.repositories.collections.get("default")
    with pytest.raises(Unavailable, match="does not have version 8001"):
        services.search.summarise_tree(replace(collection, version=8001, version_token="from the primary"))


def test_sessions_and_cursors_with_lost_keys_expire(services, create_recovery_point):
    search_service = services.search_service
    older_id, labelled_id = (search_service.create_query("default", "1").session_id for _ in range(2))
    restore = create_recovery_point()
    insert_analyses(services.repositories, {"lost": LOST_IMAGE})
    newer_id = search_service.create_query("default", "lost").session_id
    search_service.apply_feedback("default", labelled_id, ["lost"], [])
    cursor = search_service.search_images("default", LOST_IMAGE, SearchOptions()).next_cursor

    restore()
    insert_analyses(services.repositories, {"new": NEW_IMAGE})

    assert search_service.confirm_query("default", older_id, SearchOptions()).results
    for session_id in newer_id, labelled_id, labelled_id:
        with pytest.raises(NotFound):
            search_service.apply_feedback("default", session_id, ["new"], [])
    with pytest.raises(InvalidRequest, match="expired"):
        search_service.search_images("default", LOST_IMAGE, SearchOptions(cursor=cursor))
