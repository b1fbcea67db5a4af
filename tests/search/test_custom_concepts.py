"""Custom concepts in an indexed collection, on both index backends."""

import numpy as np
import pytest

from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.linear_classifier import LinearClassifier
from segsearch.core.vectors import quantise_vector
from segsearch.db.repositories.custom_concepts import CustomConcept
from segsearch.errors import Conflict
from segsearch.index.maintenance import should_rebuild
from segsearch.schemas import SearchOptions
from tests.support.synthetic import MODEL, insert_analyses, make_analysis

rng = np.random.default_rng(7)
FIRST, SECOND = make_analysis(rng, ["dog"]), make_analysis(rng, ["cat"])


def make_custom_concept(example):
    return CustomConcept("pet", [], LinearClassifier(20 * example.regions[0].vector, -14.0))


def store_custom_concept(services, example):
    services.repositories.custom_concepts.put(
        services.repositories.collections.get("default"), MODEL, make_custom_concept(example)
    )


def find_expected_ids(analyses, example):
    def find_matches(image_analysis):
        return make_custom_concept(example).classifier.find_matches(
            np.array([quantise_vector(region.vector) for region in image_analysis.regions])
        )

    return {
        image_id
        for image_id, image_analysis in analyses.items()
        if image_analysis.regions and find_matches(image_analysis)
    }


def search_all_ids(services, example):
    image_ids, cursor = [], None
    while cursor or not image_ids:
        page = services.search_service.search_images(
            "default", example, SearchOptions(concepts=["pet"], limit=250, cursor=cursor)
        )
        image_ids, cursor = image_ids + [result.record.image_id for result in page.results], page.next_cursor
    return set(image_ids)


def test_custom_concept_applies_to_existing_and_new_images(services, analyses):
    insert_analyses(services.repositories, {"before": FIRST})
    store_custom_concept(services, FIRST)
    insert_analyses(services.repositories, {"after": FIRST})
    expected = find_expected_ids(analyses, FIRST) | {"before", "after"}

    assert 20 < len(expected) < 1000
    assert search_all_ids(services, FIRST) == expected
    with open_embedded_services(services.settings) as restarted:
        assert search_all_ids(restarted, FIRST) == expected


def test_custom_concept_update_invalidates_sub_nodes_until_rebuild(services, analyses):
    index_cache = services.search._index_cache
    store_custom_concept(services, FIRST)
    assert should_rebuild(
        index_cache.get_index(services.repositories.collections.get("default")), is_idle=True, now=0
    )
    services.collections.rebuild_tree("default")
    assert not should_rebuild(
        index_cache.get_index(services.repositories.collections.get("default")), is_idle=True, now=0
    )
    assert (
        services.search_service.search_images("default", FIRST, SearchOptions(concepts=["pet"], limit=1))
        .path[0]
        .sub_nodes
    )

    store_custom_concept(services, SECOND)

    assert (
        search_all_ids(services, SECOND)
        == find_expected_ids(analyses, SECOND)
        != find_expected_ids(analyses, FIRST)
    )


@pytest.mark.parametrize("index_backend", ["faiss"], scope="session")
def test_put_keeps_concurrent_changes_and_rejects_stale_revision(services, analyses):
    stale_collection, deleted_id = (
        services.repositories.collections.get("default"),
        min(find_expected_ids(analyses, FIRST)),
    )
    insert_analyses(services.repositories, {"meanwhile": FIRST})
    services.images.delete_image("default", deleted_id)

    services.repositories.custom_concepts.put(stale_collection, MODEL, make_custom_concept(FIRST))

    assert search_all_ids(services, FIRST) == find_expected_ids(analyses, FIRST) - {deleted_id} | {
        "meanwhile"
    }
    with pytest.raises(Conflict):
        services.repositories.custom_concepts.put(stale_collection, MODEL, make_custom_concept(SECOND))
