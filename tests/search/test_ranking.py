from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.types import OBJECT
from segsearch.errors import InvalidRequest
from segsearch.index.distance import CONFIDENCE_PENALTY
from segsearch.schemas import SearchOptions, TagOptions
from segsearch.services.tagging import suggest_tags
from tests.support.synthetic import CONCEPTS, insert_analyses, make_analysis

rng = np.random.default_rng(4)


def get_image_ids(page):
    return [result.record.image_id for result in page.results]


def list_concepts(image_analysis):
    return [region.concept for region in image_analysis.regions]


def compute_reference_ranking(analyses, query, concepts, predicate=lambda image_id, list_concepts: True):
    """Return (missing concept count, score, image id) for each image by brute force, best first."""
    query_vectors = {region.concept: region.vector for region in reversed(query.regions)}

    def compute_distance(concept, region):
        penalty = 0 if concept == OBJECT else CONFIDENCE_PENALTY * (1 - region.confidence)
        return (1 - region.vector @ query_vectors.get(concept, query.vector)) * (1 + penalty)

    rows = []
    for image_id, image_analysis in analyses.items():
        if predicate(image_id, [region.concept for region in image_analysis.regions]):
            distances_by_concept = (
                [compute_distance(c, r) for r in image_analysis.regions if c in (r.concept, OBJECT)]
                for c in concepts
            )
            distances = [min(values) for values in distances_by_concept if values]
            if distances:
                rows.append((len(concepts) - len(distances), 1 / (1 + np.mean(distances)), image_id))
    return sorted(rows, key=lambda row: (row[0], -row[1]))


@pytest.fixture(scope="module")
def shared_services(copy_collection, index_backend):
    with open_embedded_services(copy_collection(index_backend)) as services:
        yield services


@given(
    seed=st.integers(0, 1000),
    concepts=st.lists(st.sampled_from([*CONCEPTS, OBJECT]), min_size=1, max_size=5, unique=True),
    exclude=st.lists(st.sampled_from(CONCEPTS), max_size=1),
    upper_bound=st.sampled_from([8000, 5000, 300]),
)
def test_page_matches_reference_ranking(shared_services, analyses, seed, concepts, exclude, upper_bound):
    query, exclude = make_analysis(np.random.default_rng(seed)), list(set(exclude) - set(concepts))
    expected = compute_reference_ranking(
        analyses,
        query,
        concepts,
        lambda image_id, present: int(image_id) < upper_bound and not set(present) & set(exclude),
    )

    page = shared_services.search_service.search_images(
        "default",
        query,
        SearchOptions(concepts=concepts, exclude=exclude, filter={"number": {"lt": upper_bound}}, limit=10),
    )

    assert [len(result.missing) for result in page.results] == [row[0] for row in expected[:10]]
    assert [result.score for result in page.results] == pytest.approx(
        [row[1] for row in expected[:10]], abs=0.004
    )


def test_frequent_combination_probes_sub_nodes(shared_services):
    [step] = shared_services.search_service.search_images(
        "default", make_analysis(rng, CONCEPTS), SearchOptions(concepts=["person", "sky"])
    ).path
    assert step.node == ("person", "sky")
    assert step.sub_nodes


@pytest.mark.parametrize("other_concepts", [[], ["sky"]])
def test_secondary_region_ranks_own_image_first_with_matching_box(shared_services, analyses, other_concepts):
    crowd_ids = [
        image_id
        for image_id, image_analysis in analyses.items()
        if {"sky"} < set(list_concepts(image_analysis)) and list_concepts(image_analysis).count("person") > 2
    ]
    for image_id in crowd_ids[:10]:
        query = shared_services.search_service.create_query("default", analyses[image_id])
        region_index, last_region = [
            (n, c.region) for n, c in enumerate(query.candidates) if c.region.concept == "person"
        ][-1]

        page = shared_services.search_service.confirm_query(
            "default",
            query.session_id,
            SearchOptions(concepts=other_concepts, regions=[region_index], limit=1),
        )

        assert (get_image_ids(page), page.results[0].matches[-1].box) == ([image_id], last_region.box)
        assert page.path[0].sub_nodes
    assert len(crowd_ids) >= 10


def test_images_with_duplicate_regions_still_fill_page(shared_services):
    query = make_analysis(rng, [OBJECT])
    duplicated = replace(query, regions=query.regions * 8)
    shared_services.repositories.collections.create("packs")
    insert_analyses(
        shared_services.repositories, {str(i): duplicated for i in range(200)}, collection="packs"
    )
    shared_services.collections.rebuild_tree("packs")

    page = shared_services.search_service.search_images(
        "packs", query, SearchOptions(concepts=[OBJECT], limit=50)
    )

    assert len(set(get_image_ids(page))) == 50
    assert page.path[0].sub_nodes


def test_selective_filter_returns_all_matching_images(shared_services):
    expected_numbers = list(range(5, 8000, 700))
    page = shared_services.search_service.search_images(
        "default", make_analysis(rng), SearchOptions(filter={"number": expected_numbers})
    )
    assert sorted(map(int, get_image_ids(page))) == expected_numbers


def test_search_without_query_image_sorts_by_confidence(shared_services, analyses):
    confidences = {
        image_id: r.confidence
        for image_id, image_analysis in analyses.items()
        for r in image_analysis.regions[::-1]
        if r.concept == "horse"
    }
    image_ids = get_image_ids(
        shared_services.search_service.search_images(
            "default", None, SearchOptions(concepts=["horse"], strict=True, limit=250)
        )
    )
    assert [confidences[image_id] for image_id in image_ids] == pytest.approx(
        sorted(confidences.values(), reverse=True), abs=1e-5
    )


def test_pagination_is_unique_and_ordered_up_to_max_depth(services):
    query, results, cursor = make_analysis(rng, ["sky"]), [], None
    for _ in range(7):
        page = services.search_service.search_images(
            "default", query, SearchOptions(limit=150, cursor=cursor)
        )
        results, cursor = results + page.results, page.next_cursor
        services.images.delete_image("default", page.results[0].record.image_id)
        insert_analyses(services.repositories, {f"copy {len(results)}": query})

    assert len({result.record.image_id for result in results}) == len(results) == 1000
    assert [result.score for result in results] == sorted((result.score for result in results), reverse=True)
    assert cursor is None


def test_cursor_past_lowered_max_depth_raises_invalid_request(settings):
    query = make_analysis(rng, ["sky"])
    with open_embedded_services(settings) as services:
        cursor = services.search_service.search_images("default", query, SearchOptions()).next_cursor
    with (
        open_embedded_services(settings.model_copy(update={"max_depth": 10})) as services,
        pytest.raises(InvalidRequest, match="10 results"),
    ):
        services.search_service.search_images("default", query, SearchOptions(cursor=cursor))


def test_adds_and_deletes_are_visible_without_rebuild(services):
    query = make_analysis(rng, ["person", "sky"])
    before = get_image_ids(
        services.search_service.search_images(
            "default", query, SearchOptions(concepts=["person", "sky"], limit=5)
        )
    )

    services.images.delete_image("default", before[0])
    insert_analyses(services.repositories, {"copy": query})

    assert get_image_ids(
        services.search_service.search_images(
            "default", query, SearchOptions(concepts=["person", "sky"], limit=5)
        )
    ) == [
        "copy",
        *before[1:],
    ]


def test_region_rejected_by_tree_is_used_if_concept_is_requested(shared_services):
    image_analysis = make_analysis(rng, ["sky"])
    misclassified = replace(
        image_analysis, regions=(replace(image_analysis.regions[0], concept="cat", confidence=0.4),)
    )
    confident = replace(image_analysis, regions=(replace(misclassified.regions[0], confidence=1.0),))

    assert not shared_services.search_service.create_query("default", misclassified).candidates
    rankings = [
        get_image_ids(
            shared_services.search_service.search_images("default", query, SearchOptions(concepts=["cat"]))
        )
        for query in (misclassified, confident)
    ]
    assert rankings[0] == rankings[1]


def test_low_confidence_region_ranks_own_image_first(shared_services, analyses):
    low_confidence_ids = [
        image_id
        for image_id, image_analysis in analyses.items()
        if len(set(list_concepts(image_analysis))) == len(list_concepts(image_analysis)) > 0
        and image_analysis.regions[-1].confidence < 0.52
    ][:30]
    for image_id in low_confidence_ids:
        options = SearchOptions(concepts=[analyses[image_id].regions[-1].concept], limit=1)
        assert get_image_ids(
            shared_services.search_service.search_images("default", analyses[image_id], options)
        ) == [image_id]
    assert len(low_confidence_ids) == 30


@pytest.mark.parametrize(
    "options",
    [{}, {"concepts": ["cat"]}, {"concepts": [OBJECT]}, {"method": "whole"}, {"method": "bosw"}],
    ids=str,
)
def test_one_irrelevant_label_keeps_most_other_top_results(shared_services, options):
    search_service, kept_counts = shared_services.search_service, []
    for rank in range(0, 10, 2):
        query = search_service.create_query("default", make_analysis(np.random.default_rng(rank), ["cat"]))
        page = search_service.confirm_query("default", query.session_id, SearchOptions(limit=10, **options))
        top_ids = get_image_ids(page)

        new_ids = get_image_ids(
            search_service.apply_feedback("default", query.session_id, [], [top_ids[rank]])
        )

        assert top_ids[rank] not in new_ids
        kept_counts.append(len(set(top_ids) & set(new_ids)))
    assert np.mean(kept_counts) >= 0.6 * 9


def test_default_limits_adapt_to_max_page(settings):
    query = make_analysis(rng, ["cat"])
    with open_embedded_services(settings.model_copy(update={"max_page": 5})) as services:
        search_service = services.search_service
        insert_analyses(services.repositories, {"copy": query}, lambda _: {"tags": "pet"})
        session_id = search_service.create_query("default", query).session_id

        assert len(search_service.apply_feedback("default", session_id, [], []).results) == 5
        assert len(search_service.search_images("default", query, SearchOptions()).results) == 5
        assert len(services.images.list_images("default", None, None).items) == 5
        assert [tag.tag for tag in suggest_tags(search_service, "default", query, TagOptions())] == ["pet"]
        with pytest.raises(InvalidRequest, match="not 6"):
            search_service.search_images("default", query, SearchOptions(limit=6))
