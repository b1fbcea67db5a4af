"""Behaviour specific to the Redis Cluster index. The other modules here run on both index backends."""

import signal
from dataclasses import replace

import numpy as np
import pytest

from segsearch.bootstrap.embedded import open_embedded_services, open_local_search
from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, NodeEntries
from segsearch.core.types import OBJECT
from segsearch.core.vectors import l2_normalise, quantise_vector
from segsearch.db.database import CLUSTER_SYNC_LOCK
from segsearch.db.repositories import regions
from segsearch.errors import InvalidRequest, Unavailable
from segsearch.index.builder import build_collection_tree
from segsearch.index.distance import find_nearest_regions
from segsearch.index.maintenance import should_rebuild
from segsearch.index.probing import TEXT_EFFORT
from segsearch.index.redis_cluster import index, synchroniser, vector_sets
from segsearch.index.redis_cluster.vector_sets import encode_entries, encode_query
from segsearch.schemas import SearchOptions
from segsearch.search.base import RankRequest
from segsearch.services.reindex import Reindexer
from segsearch.settings import Settings
from segsearch.tree.sub_nodes import compute_universal_centroids
from tests.support.processes import find_free_port, wait_until
from tests.support.synthetic import CONCEPTS, MODEL, insert_analyses, make_analysis

rng = np.random.default_rng(6)
QUERY = make_analysis(rng, CONCEPTS)


class ClusterHarness:
    """Services with a `ClusterSynchroniser` that runs only when a test calls it."""

    def __init__(self, services):
        self.services, self.repositories = services, services.repositories
        self.index_cache = services.search._index_cache
        self.index_store = self.index_cache._index_store
        self.vector_sets, self.synchroniser = self.index_store.vector_sets, self.index_store.synchroniser

    def get_collection(self, name="default"):
        return self.repositories.collections.get(name)

    def get_sync_state(self, name="default"):
        return self.repositories.cluster_layouts.get_active_state(self.get_collection(name), None)

    def search_top_ids(self, *concepts, query=QUERY, **options):
        page = self.services.search_service.search_images(
            "default", query, SearchOptions(concepts=concepts or ["sky"], limit=10, **options)
        )
        return [result.record.image_id for result in page.results]

    def list_sub_node_keys(self, sync_state, sub_node_index):
        [names] = self.vector_sets._execute_commands(
            [("VRANGE", vector_sets._format_redis_key(sync_state, sub_node_index), "(0", "+", -1)]
        )
        return [int(name) & vector_sets.IMAGE_KEY_MASK for name in names]

    def is_complete(self):
        """Return whether each node's sub-nodes contain exactly its entries, without duplicates."""
        sync_state, regions_by_concept = (
            self.get_sync_state(),
            self.repositories.analyses.get_changes(self.get_collection(), 0).added,
        )
        return all(
            sorted(key for i in sub_node_indexes for key in self.list_sub_node_keys(sync_state, i))
            == NodeEntries.from_regions(regions_by_concept, concepts).keys.tolist()
            for concepts, sub_node_indexes in sync_state.layout.sub_node_ranges.items()
        )


@pytest.fixture
def harness(copy_collection):
    with open_embedded_services(copy_collection("cluster")) as services:
        yield ClusterHarness(services)


@pytest.fixture(scope="module")
def shared_harness(copy_collection):
    with open_embedded_services(copy_collection("cluster")) as services:
        yield ClusterHarness(services)


def list_tree_keys(cluster, tree_id):
    return [(node, key) for node in cluster.primaries for key in node.client.keys(f"*:{tree_id}:*")]


def try_search(harness):
    try:
        return harness.search_top_ids()
    except Unavailable:
        return None


def test_row_cosine_is_linear_in_region_distance(shared_harness):
    regions_by_concept, concepts = (
        shared_harness.repositories.analyses.get_changes(shared_harness.get_collection(), 0).added,
        ("cat", "sky"),
    )
    entries, query_vectors = (
        NodeEntries.from_regions(regions_by_concept, concepts),
        [quantise_vector(r.vector) for r in QUERY.regions[:2]],
    )
    keys, first_indexes = np.unique(entries.keys, return_index=True)

    cosines = np.maximum.reduceat(
        l2_normalise(encode_entries(entries)) @ l2_normalise(encode_query(query_vectors)), first_indexes
    )

    nearest_by_concept = [
        find_nearest_regions(regions_by_concept[c], keys, vector)
        for c, vector in zip(concepts, query_vectors, strict=True)
    ]
    distances = np.mean([nearest["distance"] for nearest in nearest_by_concept], axis=0)
    assert np.corrcoef(cosines, distances)[0, 1] == pytest.approx(-1, abs=1e-6)


def test_rank_returns_next_images_when_nearest_are_skipped(shared_harness):
    records, cursor = [], None
    for _ in range(2):
        page = shared_harness.services.search_service.search_images(
            "default", QUERY, SearchOptions(concepts=["sky"], limit=200, cursor=cursor)
        )
        records, cursor = records + [result.record for result in page.results], page.next_cursor
    request = {"limit": 10, "max_key": 8000, "skipped_keys": tuple(record.key for record in records[:390])}
    [sky_vector] = (quantise_vector(region.vector) for region in QUERY.regions if region.concept == "sky")

    ranking = shared_harness.services.search.rank_images(
        shared_harness.get_collection(), RankRequest(("sky",), {"sky": sky_vector}, **request)
    )

    assert [hit.key for hit in ranking.hits] == [record.key for record in records[390:]]


def test_large_combination_without_node_uses_partial_nodes(shared_harness, monkeypatch):
    options, search_service = (
        SearchOptions(concepts=["car", "cat", "person", "sky"], limit=5),
        shared_harness.services.search_service,
    )
    expected = search_service.search_images("default", QUERY, options)
    layout = (
        shared_harness.index_cache.get_index(shared_harness.get_collection()).reader.fetch_sync_state().layout
    )
    assert layout.sub_node_ranges
    monkeypatch.setitem(vars(layout), "centroids", {x: c for x, c in layout.centroids.items() if len(x) <= 2})
    monkeypatch.setattr(index, "PARTIAL_NODE_THRESHOLD", 0)
    monkeypatch.setattr(index, "EXACT_SCAN_THRESHOLD", 50)

    page = search_service.search_images("default", QUERY, options)

    assert page.results == expected.results
    assert page.path[0].sub_nodes


def test_search_over_vector_read_limit_raises_unavailable(shared_harness, monkeypatch):
    monkeypatch.setattr(index, "MAX_VECTORS_PER_STEP", 1000)
    with pytest.raises(Unavailable, match="exhaustively"):
        shared_harness.services.search_service.search_images("default", None, SearchOptions(concepts=["sky"]))


def test_unreachable_or_hung_cluster_raises_unavailable(shared_harness, cluster, monkeypatch):
    unreachable_settings = shared_harness.services.settings.model_copy(
        update={"cluster_url": f"redis://127.0.0.1:{find_free_port()}"}
    )
    with open_embedded_services(unreachable_settings) as services:
        assert try_search(ClusterHarness(services)) is None

    monkeypatch.setattr(vector_sets, "SOCKET_TIMEOUT_SECONDS", 0.05)
    with open_embedded_services(shared_harness.services.settings) as services:
        expected = wait_until(lambda: try_search(ClusterHarness(services)))
        try:
            for node in cluster.nodes:
                node.popen.send_signal(signal.SIGSTOP)
            assert try_search(ClusterHarness(services)) is None
        finally:
            for node in cluster.nodes:
                node.popen.send_signal(signal.SIGCONT)
        cluster.wait_until_joined()
        assert wait_until(lambda: try_search(ClusterHarness(services))) == expected


def test_synchroniser_applies_adds_and_deletes_only_with_lock(harness):
    before = harness.get_sync_state()
    insert_analyses(harness.repositories, {"copy": QUERY})
    horses = harness.services.search_service.search_images(
        "default", None, SearchOptions(concepts=["horse"], limit=3)
    ).results
    with harness.repositories.database.try_advisory_lock(CLUSTER_SYNC_LOCK):
        harness.synchroniser.sync_collections()
    assert harness.get_sync_state().version == before.version

    for horse in horses:
        harness.services.images.delete_image("default", horse.record.image_id)
    harness.synchroniser.sync_collections()

    assert (harness.get_sync_state().layout.id, harness.get_sync_state().version) == (before.layout.id, 8004)
    assert harness.is_complete()
    assert harness.search_top_ids()[0] == "copy"


@pytest.mark.parametrize(
    ("ttl_seconds", "deleted_fraction", "expected_removed"),
    [
        (0, synchroniser.MAX_DELETED_FRACTION, True),
        (3600, synchroniser.MAX_DELETED_FRACTION, False),
        (3600, 0, True),
    ],
)
def test_deleted_vectors_are_removed_after_ttl_or_threshold(
    harness, monkeypatch, ttl_seconds, deleted_fraction, expected_removed
):
    monkeypatch.setattr(synchroniser, "MAX_DELETED_FRACTION", deleted_fraction)
    monkeypatch.setattr(synchroniser, "AUDIT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(synchroniser, "DELETED_VECTOR_TTL_SECONDS", ttl_seconds)
    for image_id in "1", "2":
        harness.services.images.delete_image("default", image_id)
        harness.synchroniser.sync_collections()

    assert harness.is_complete() == expected_removed


def test_emptied_cluster_raises_unavailable_until_repopulated(harness, cluster):
    insert_analyses(harness.repositories, {"short-lived": QUERY})
    harness.synchroniser.sync_collections()
    harness.services.images.delete_image("default", "short-lived")
    expected = harness.search_top_ids()
    for node, key in list_tree_keys(cluster, harness.get_sync_state().layout.id):
        node.client.delete(key)

    assert try_search(harness) is None
    harness.synchroniser.sync_collections()

    assert harness.search_top_ids() == expected
    assert harness.is_complete()


def test_background_audit_restores_missing_vector(harness, cluster):
    node, key = list_tree_keys(cluster, harness.get_sync_state().layout.id)[0]
    node.client.vset().vrem(key, node.client.vset().vrange(key, "(0", "+", 1)[0])
    assert not harness.is_complete()

    with (
        open_embedded_services(harness.services.settings) as other_services,
        open_local_search(other_services.settings, other_services.repositories, run_maintenance=True),
    ):
        wait_until(harness.is_complete)


def test_writes_lost_in_failover_are_detected_and_repaired(harness, cluster):
    sync_state = harness.get_sync_state()
    sky_keys = {
        f"segsearch:sub-node:{sync_state.layout.id}:{n}".encode()
        for n in sync_state.layout.sub_node_ranges["sky",]
    }
    primary = next(node for node, key in list_tree_keys(cluster, sync_state.layout.id) if key in sky_keys)
    primary.client.wait(1, 30_000)
    cluster.break_replication(cluster.get_replica(primary))
    insert_analyses(harness.repositories, {f"lost {i}": make_analysis(rng) for i in range(150)})
    harness.synchroniser.sync_collections()
    expected = harness.search_top_ids()

    cluster.fail_over(primary)

    wait_until(lambda: try_search(harness) or harness.vector_sets.data_loss_detected.is_set())
    assert try_search(harness) is None
    insert_analyses(harness.repositories, {f"later {i}": make_analysis(rng, ["person"]) for i in range(50)})
    with pytest.raises(Unavailable, match="lost vectors"):
        synchroniser.write_new_images(
            harness.repositories, harness.vector_sets, harness.get_collection(), harness.get_sync_state()
        )
    harness.synchroniser.sync_collections()
    assert harness.search_top_ids() == expected
    assert harness.is_complete()


def test_interrupted_build_resumes_while_previous_tree_is_active(harness, monkeypatch):
    previous_tree_id, expected, advance = (
        harness.get_sync_state().layout.id,
        harness.search_top_ids(),
        harness.repositories.cluster_layouts.advance_version,
    )

    def interrupt_second_batch(sync_state, version, sub_node_versions):
        if sync_state.version:
            raise KeyboardInterrupt
        return advance(sync_state, version, sub_node_versions)

    monkeypatch.setattr(harness.repositories.cluster_layouts, "advance_version", interrupt_second_batch)
    with pytest.raises(KeyboardInterrupt):
        harness.index_store.build_index(harness.get_collection())
    monkeypatch.undo()
    assert (harness.get_sync_state().layout.id, harness.search_top_ids()) == (previous_tree_id, expected)

    harness.index_store.build_index(harness.get_collection(), keep_tree=True)

    assert harness.get_sync_state().layout.id == harness.get_collection().tree != previous_tree_id
    assert harness.is_complete()


def test_doubling_triggers_rebuild_and_stale_keys_are_deleted(shared_harness, cluster):
    repositories, index_store = (shared_harness.repositories, shared_harness.index_store)

    def add_and_check_rebuild(image_count):
        insert_analyses(
            repositories,
            {str(rng.random()): make_analysis(rng) for _ in range(image_count)},
            collection="small",
        )
        small_index = shared_harness.index_cache.get_index(shared_harness.get_collection("small"))
        return should_rebuild(small_index, is_idle=True, now=0)

    def delete_stale_indexes():
        for _ in range(2):
            index_store.delete_stale_indexes()

    repositories.collections.create("small")
    assert add_and_check_rebuild(20)
    first_tree_id = shared_harness.index_cache.rebuild_index(shared_harness.get_collection("small")).tree_id
    assert not add_and_check_rebuild(19)
    assert add_and_check_rebuild(1)
    second_tree_id = index_store.build_index(shared_harness.get_collection("small")).tree
    delete_stale_indexes()
    assert not list_tree_keys(cluster, first_tree_id)
    assert list_tree_keys(cluster, second_tree_id)

    repositories.collections.delete("small")
    delete_stale_indexes()
    assert not list_tree_keys(cluster, second_tree_id)
    assert shared_harness.is_complete()


def test_reindex_populates_cluster_before_activating_model(harness):
    repositories, new_model = harness.repositories, replace(MODEL, name="new", id="new-1")
    repositories.collections.create("small")
    insert_analyses(
        repositories, {str(i): make_analysis(rng, ["cat"]) for i in range(150)}, collection="small"
    )
    with repositories.database.begin_write() as connection:
        connection.exec_driver_sql("DELETE FROM collections WHERE name = 'default'")

    class DogInference:
        def analyse_images(self, model, working_copies, urgent):
            return [make_analysis(rng, ["dog"], model) for _ in working_copies]

    list(
        Reindexer(
            repositories,
            DogInference(),
            harness.index_store.build_index,
            new_model,
            Settings(),
        ).run()
    )

    page = harness.services.search_service.search_images(
        "small", "7", SearchOptions(concepts=["dog"], limit=3)
    )
    assert (len(page.results), bool(page.path[0].sub_nodes)) == (3, True)


def test_sub_node_size_grows_to_respect_max_leaves(shared_harness, monkeypatch):
    monkeypatch.setattr("segsearch.index.builder.MAX_LEAF_COUNT", 1)
    regions_by_concept = shared_harness.repositories.analyses.get_changes(
        shared_harness.get_collection(), 0
    ).added
    tree = build_collection_tree(
        shared_harness.repositories,
        shared_harness.get_collection(),
        {c: regions_by_concept[c].get_main_vectors() for c in ("cat", WHOLE_IMAGE_KEY)},
    )
    assert (
        len(compute_universal_centroids(regions_by_concept[WHOLE_IMAGE_KEY].get_all_vectors(), tree.shape))
        == 1
    )
    assert len(shared_harness.get_sync_state().layout.universal[WHOLE_IMAGE_KEY]) > 1


def test_cluster_url_requires_postgres_and_inherits_redis_password(tmp_path):
    settings = Settings(data=tmp_path, cluster_url="redis://127.0.0.1:1", redis_password="shared")
    assert settings.cluster_url == "redis://:shared@127.0.0.1:1"
    assert (
        Settings(cluster_url="redis://:own@127.0.0.1:1", redis_password="shared").cluster_url
        == "redis://:own@127.0.0.1:1"
    )
    with pytest.raises(InvalidRequest, match="Postgres"), open_embedded_services(settings):
        pass


def test_vector_lookup_uses_key_index_without_postgres_statistics(shared_harness):
    repositories = shared_harness.repositories
    repositories.collections.create("new")
    insert_analyses(repositories, {str(i): make_analysis(rng, ["cat"]) for i in range(300)}, collection="new")
    collection = shared_harness.get_collection("new")
    parameters = {"collection": collection.id, "model": MODEL.id, "keys": "{7,8}", "concepts": ["cat"]}

    for statement in regions._SELECT_REGIONS, regions._SELECT_WHOLE_IMAGES, regions._SELECT_NAMED_REGIONS:
        with repositories.database.connect() as connection:
            query = statement.compile(connection)
            plan = connection.exec_driver_sql(f"EXPLAIN ANALYZE {query}", query.construct_params(parameters))
            assert "Rows Removed" not in "".join(plan.scalars())
    repositories.collections.delete("new")


def test_text_effort_finds_matches_of_query_far_from_every_region(shared_harness):
    cluster_index = shared_harness.index_cache.get_index(shared_harness.get_collection())
    regions = shared_harness.repositories.analyses.get_changes(shared_harness.get_collection(), 0).added[
        OBJECT
    ]
    recalls = []
    for query in map(quantise_vector, np.random.default_rng(0).normal(size=(10, MODEL.dimensions))):
        keys, probed_sub_nodes = cluster_index.select_shortlist(
            (OBJECT,), {OBJECT: query}, cluster_index.get_concept_bitmap(OBJECT), 10, TEXT_EFFORT
        )
        nearest_indexes = find_nearest_regions(regions, regions.keys, query)["distance"].argsort()[:10]
        recalls.append(np.isin(regions.keys[nearest_indexes], keys).mean())
        assert probed_sub_nodes
    assert np.mean(recalls) >= 0.95
