import shutil
from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from segsearch.bootstrap.embedded import open_embedded_services, open_index_store
from segsearch.db.backup import restore_backup
from segsearch.db.database import make_sqlite_url
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.trees import assign_new_tree_id
from segsearch.index.redis_cluster.vector_sets import VectorSets, _iter_redis_keys
from segsearch.settings import Settings
from tests.support.cluster import Cluster
from tests.support.synthetic import MODEL, insert_analyses, make_analysis

IMAGE_COUNT = 8000


@pytest.fixture(scope="session")
def analyses():
    rng = np.random.default_rng(3)
    return {str(i): make_analysis(rng) for i in range(IMAGE_COUNT)}


@pytest.fixture(scope="session")
def indexed_data_directory(tmp_path_factory, analyses):
    """A data directory large enough for quantised sub-nodes. Each image's `number` metadata is its id."""
    settings = Settings(data=tmp_path_factory.mktemp("indexed"))
    with closing(Repositories(make_sqlite_url(settings.data / "segsearch.db"))) as repositories:
        repositories.collections.create("default", MODEL)
        insert_analyses(repositories, analyses, lambda image_id: {"number": int(image_id)})
        with open_index_store(settings, repositories) as index_store:
            index_store.build_index(repositories.collections.get("default"))
    return settings.data


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running_cluster:
        yield running_cluster


@pytest.fixture(scope="session")
def template_database(postgres, indexed_data_directory, cluster):
    """The name of a Postgres database with the same images and tree, and a Redis dump of each sub-node."""
    settings = Settings(
        data=indexed_data_directory, database_url=postgres.create_database(), cluster_url=cluster.url
    )
    with (
        closing(Repositories(settings.database_url)) as repositories,
        open_index_store(settings, repositories) as index_store,
    ):
        restore_backup(repositories.database, indexed_data_directory / "segsearch.db")
        collection = index_store.build_index(repositories.collections.get("default"), keep_tree=True)
        dumps = index_store.vector_sets._execute_commands(
            ("DUMP", key)
            for key in _iter_redis_keys(repositories.cluster_layouts.get_active_state(collection, None))
        )
    return settings.database_url.rpartition("/")[2], dumps


def restore_sub_nodes(repositories, vector_sets, dumps):
    """Restore `dumps` under a new tree id, which isolates each copy's keys. Writing the vectors is slow."""
    previous_state = repositories.cluster_layouts.get_active_state(
        repositories.collections.get("default"), None
    )
    collection = assign_new_tree_id(repositories.collections.get("default"))
    repositories.cluster_layouts.delete(previous_state.layout.id)
    repositories.trees.put(collection, previous_state.layout.tree)
    repositories.cluster_layouts.create_layout(collection, replace(previous_state.layout, id=collection.tree))
    sync_state = repositories.cluster_layouts.advance_version(
        repositories.cluster_layouts.get_state(collection.tree),
        previous_state.version,
        previous_state.sub_node_versions,
    )
    vector_sets._execute_commands(
        ("RESTORE", key, 0, dump) for key, dump in zip(_iter_redis_keys(sync_state), dumps, strict=True)
    )
    repositories.cluster_layouts.activate_layout(collection, collection.tree)


@pytest.fixture(scope="session")
def copy_collection(request, indexed_data_directory, tmp_path_factory):
    """A factory that copies the indexed collection for "faiss" or "cluster" and returns its `Settings`."""

    def create_copy(backend):
        data_directory = tmp_path_factory.mktemp(backend)
        if backend == "faiss":
            return Settings(data=shutil.copytree(indexed_data_directory, data_directory / "data"))
        postgres, (name, dumps), cluster = map(
            request.getfixturevalue, ["postgres", "template_database", "cluster"]
        )
        settings = Settings(
            data=data_directory, database_url=postgres.create_database(template=name), cluster_url=cluster.url
        )
        with (
            closing(Repositories(settings.database_url)) as repositories,
            closing(VectorSets(cluster.url)) as vector_sets,
        ):
            restore_sub_nodes(repositories, vector_sets, dumps)
        return settings

    return create_copy


@pytest.fixture(scope="session", params=["faiss", "cluster"])
def index_backend(request):
    return request.param


@pytest.fixture
def settings(copy_collection, index_backend):
    return copy_collection(index_backend)


@pytest.fixture
def services(settings):
    with open_embedded_services(settings) as opened_services:
        yield opened_services
