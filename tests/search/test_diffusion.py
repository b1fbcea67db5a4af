from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segsearch.bootstrap.embedded import open_embedded_services, open_local_search
from segsearch.core.search_methods import SIGNATURES
from segsearch.core.vectors import l2_normalise
from segsearch.schemas import SearchOptions
from segsearch.search.diffusion import MAX_DISTANCE_RATIO, rerank_by_diffusion
from segsearch.services.container import Services
from segsearch.services.sessions import MemorySessionStore
from segsearch_workers.evaluation.whole_image import score_ranking
from tests.support.processes import wait_until
from tests.support.synthetic import insert_analyses, make_analysis

METHODS = "whole", *SIGNATURES
QUERY = make_analysis(np.random.default_rng(9), ["cat", "sky"])


@pytest.fixture(scope="module")
def services(copy_collection, index_backend):
    with open_embedded_services(copy_collection(index_backend)) as opened_services:
        yield opened_services


def search_images(services, query_image=QUERY, **options):
    return services.search_service.search_images("default", query_image, SearchOptions(**options))


def get_image_ids(page):
    return [result.record.image_id for result in page.results]


def test_reranking_improves_map_on_noisy_categories():
    rng = np.random.default_rng(0)
    categories = np.arange(240) % 8
    rows = l2_normalise(rng.normal(size=(8, 64))[categories] + 1.6 * rng.normal(size=(240, 64)))
    average_precisions = []
    for query in range(20):
        vectors, is_relevant = (
            np.roll(rows, -query, axis=0),
            np.roll(categories, -query)[1:] == categories[query],
        )
        average_precisions.append(
            [
                score_ranking(is_relevant[np.argsort(d)])[0]
                for d in (-vectors[1:] @ vectors[0], rerank_by_diffusion(vectors)[1])
            ]
        )
    baseline, reranked = np.mean(average_precisions, axis=0)
    assert reranked > baseline + 0.1


@given(seed=st.integers(0, 1000), count=st.integers(1, 40), dimensions=st.sampled_from([1, 3, 64]))
def test_reranked_distances_are_finite_and_bounded(seed, count, dimensions):
    rows = l2_normalise(np.random.default_rng(seed).normal(size=(count + 1, dimensions)))
    diffused, distances = rerank_by_diffusion(rows)
    assert np.isfinite(diffused).all()
    assert (distances >= 0).all()
    assert (distances <= MAX_DISTANCE_RATIO * (1 - rows[1:] @ rows[0]) + 1e-5).all()


def test_reranking_keeps_nearest_image_first(services):
    rng, reordered_count = np.random.default_rng(1), 0
    for query in (make_analysis(rng) for _ in range(10)):
        plain_ids, reranked_ids = (
            get_image_ids(search_images(services, query, method="whole", rerank=rerank))
            for rerank in (False, True)
        )
        assert reranked_ids[0] == plain_ids[0]
        reordered_count += reranked_ids != plain_ids
    assert reordered_count == 10


def test_query_far_from_all_images_is_not_reranked(services):
    noise = l2_normalise(np.random.default_rng(1).normal(size=len(QUERY.vector)))
    outlier = replace(QUERY, vector=l2_normalise(QUERY.vector + noise))
    plain_page = search_images(services, outlier, method="whole", rerank=False)
    assert search_images(services, outlier, method="whole").results == plain_page.results


def test_reranking_is_equal_before_and_after_index_build(services, analyses):
    def get_rankings():
        options, queries = SearchOptions(method="whole"), list(analyses.values())[-10:]
        pages = [services.search_service.search_images("new", query, options) for query in queries]
        return pages[0].path[0].sub_nodes, [page.results for page in pages]

    services.repositories.collections.create("new")
    insert_analyses(services.repositories, dict(list(analyses.items())[:1200]), collection="new")
    sub_nodes_before, rankings_before = get_rankings()
    services.collections.rebuild_tree("new")
    sub_nodes_after, rankings_after = get_rankings()

    assert (bool(sub_nodes_before), bool(sub_nodes_after)) == (False, True)
    assert rankings_after == rankings_before


@pytest.mark.parametrize("method", SIGNATURES)
def test_score_without_reranking_uses_signature_distance(services, analyses, method):
    matching = [a for a in list(analyses.values())[:5000] if "car" not in {r.concept for r in a.regions}]
    scores = sorted(
        (1 / (2 - a.signatures[method] @ QUERY.signatures[method]) for a in matching), reverse=True
    )

    page = search_images(
        services, method=method, rerank=False, exclude=["car"], filter={"number": {"lt": 5000}}
    )

    assert [result.score for result in page.results] == pytest.approx(scores[:20], abs=0.004)


@pytest.mark.parametrize("semantic_filter", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_concatenated_pages_equal_single_page(services, method, semantic_filter):
    options = {"method": method, "semantic_filter": semantic_filter, "filter": {"number": {"lt": 240}}}
    pages = [search_images(services, limit=70, **options)]
    while pages[-1].next_cursor:
        pages.append(search_images(services, limit=70, cursor=pages[-1].next_cursor, **options))

    single_page = search_images(services, limit=250, **options)
    assert [image_id for page in pages for image_id in get_image_ids(page)] == get_image_ids(single_page)
    assert sorted(map(int, get_image_ids(single_page))) == list(range(240))
    order = [(len(result.missing), -result.score) for result in single_page.results]
    assert order == sorted(order)


def test_semantic_filter_ranks_images_with_large_concepts_first(services, analyses):
    areas = {"cat": 0.05, "sky": 0.6}
    query = replace(QUERY, regions=tuple(replace(r, area=areas[r.concept]) for r in QUERY.regions))
    sky_ids = {str(n) for n in range(30) if "sky" in {r.concept for r in analyses[str(n)].regions}}
    options = {"method": "bosp", "semantic_filter": True, "filter": {"number": {"lt": 30}}, "limit": 30}

    page = search_images(services, query, **options)

    assert page.concepts == ["sky"]
    assert [r.missing for r in page.results] == [[]] * len(sky_ids) + [["sky"]] * (30 - len(sky_ids))
    assert set(get_image_ids(search_images(services, query, strict=True, **options))) == sky_ids


@pytest.mark.parametrize("method", METHODS)
def test_added_duplicates_rank_first_until_deleted(services, method):
    before = get_image_ids(search_images(services, method=method))
    insert_analyses(services.repositories, {"copy": QUERY, "another": QUERY})

    page = search_images(services, method=method)
    assert [(r.record.image_id, r.score) for r in page.results[:2]] == [("copy", 1), ("another", 1)]
    assert get_image_ids(search_images(services, "copy", method=method))[0] == "another"

    for image_id in "copy", "another":
        services.images.delete_image("default", image_id)
    assert get_image_ids(search_images(services, method=method)) == before


def test_maintenance_builds_signature_sub_nodes_after_first_use(copy_collection):
    settings = copy_collection("faiss")
    with (
        open_embedded_services(settings) as cli_services,
        open_local_search(settings, cli_services.repositories, run_maintenance=True) as maintained_search,
    ):
        server = Services(
            settings,
            cli_services.repositories,
            cli_services.inference,
            MemorySessionStore(1, 1),
            maintained_search,
        )
        wait_until(lambda: search_images(server, method="bosp").path[0].sub_nodes, 60, poll_interval=0.3)

        exact, probed = (
            search_images(services, method="bosp", rerank=False) for services in (cli_services, server)
        )
        assert not exact.path[0].sub_nodes
        assert get_image_ids(probed) == get_image_ids(exact)
        server.images.delete_image("default", get_image_ids(exact)[0])
        insert_analyses(server.repositories, {"copy": QUERY})
        assert get_image_ids(search_images(server, method="bosp", rerank=False)) == [
            "copy",
            *get_image_ids(exact)[1:],
        ]


def test_signature_indexes_are_keyed_by_name(services):
    indexes, collection = services.search._index_cache, services.repositories.collections.get("default")
    assert indexes.get_signature_index(collection, "bosl").keys_by_concept
    assert not indexes.get_signature_index(collection, "bosl other").keys_by_concept
