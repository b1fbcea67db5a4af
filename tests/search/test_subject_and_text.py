"""Ranking without requested concepts, and by text vectors, on both index backends."""

from dataclasses import replace

import numpy as np
import pytest

from segsearch.bootstrap.embedded import open_embedded_services
from segsearch.core.types import OBJECT, Analysis, Region
from segsearch.core.vectors import l2_normalise, quantise_vector
from segsearch.schemas import SearchOptions
from segsearch.search import ranking
from segsearch.search.base import RankRequest
from tests.support.synthetic import MODEL, insert_analyses, make_analysis

HAND, PRODUCT, STUDIO, SHOP, *OTHER_VECTORS = np.eye(MODEL.dimensions, dtype=np.float32)


@pytest.fixture(scope="module")
def services(copy_collection, index_backend):
    with open_embedded_services(copy_collection(index_backend)) as opened_services:
        yield opened_services


def make_scene(background, *regions):
    """Return an analysis with a region for each (concept, vector, first row, end row) of 10 rows."""
    labels = np.zeros((10, 10), np.uint8)
    for label, (_, _, y0, y1) in enumerate(regions, 1):
        labels[y0:y1] = label
    regions = tuple(Region(c, 0.95, (y1 - y0) / 10, (0, y0, 10, y1), v) for c, v, y0, y1 in regions)
    image_vector = l2_normalise(background + sum(region.area * region.vector for region in regions))
    return Analysis(MODEL.id, 10, 10, regions, labels, image_vector)


@pytest.fixture(scope="module")
def search_catalogue(services):
    """A function that searches one product and 20 cartons, whose printed faces are labelled `person`."""
    cartons = {
        f"carton {n}": make_scene(STUDIO, ("person", l2_normalise(vector + 0.3 * HAND), 2, 8))
        for n, vector in enumerate(OTHER_VECTORS[:20])
    }
    services.repositories.collections.create("catalogue")
    catalogue = {**cartons, "product": make_scene(STUDIO, (OBJECT, PRODUCT, 2, 8))}
    insert_analyses(services.repositories, catalogue, collection="catalogue")
    return lambda query, **options: services.search_service.search_images(
        "catalogue", query, SearchOptions(**options)
    )


@pytest.mark.parametrize("concept", [OBJECT, "car"])
def test_central_subject_outweighs_hand(search_catalogue, concept):
    query = make_scene(SHOP, ("person", HAND, 6, 10), (concept, PRODUCT, 2, 6))
    assert search_catalogue(query).results[0].record.image_id == "product"


def test_unnamed_subject_selects_object_concept(search_catalogue):
    page = search_catalogue(make_scene(SHOP, ("person", HAND, 6, 10), (OBJECT, PRODUCT, 2, 6)))
    assert (page.concepts, page.results[0].missing) == ([OBJECT], [])


def test_requested_concept_is_required(search_catalogue):
    query = make_scene(SHOP, ("person", HAND, 6, 10), (OBJECT, PRODUCT, 2, 6))
    results = search_catalogue(query, concepts=["person"], limit=50).results
    assert sorted(result.record.image_id for result in results) == sorted(f"carton {n}" for n in range(20))


def search_default(services, query, **options):
    return services.search_service.search_images("default", query, SearchOptions(**options))


def test_selected_concepts_raise_rank_without_tiers(services):
    query, options = (
        make_analysis(np.random.default_rng(2), ["cat", "dog"]),
        {"filter": {"number": {"lt": 240}}},
    )
    pages = [search_default(services, query, limit=70, **options)]
    while pages[-1].next_cursor:
        pages.append(search_default(services, query, limit=70, cursor=pages[-1].next_cursor, **options))

    results = search_default(services, query, limit=250, **options).results
    scores, missing_counts = [r.score for r in results], [len(r.missing) for r in results]
    assert [result for page in pages for result in page.results] == results
    assert (len(results), scores) == (240, sorted(scores, reverse=True))
    assert np.mean(missing_counts[:20]) < np.mean(missing_counts) - 0.5
    assert search_default(services, query, strict=True, **options).results == [
        result for result in results if not result.missing
    ]


def test_image_without_selected_concept_can_rank_first(services):
    query = make_analysis(np.random.default_rng(3), ["cat"])
    insert_analyses(
        services.repositories, {"dog": replace(query, regions=(replace(query.regions[0], concept="dog"),))}
    )
    first, second, *_ = search_default(services, query).results
    services.images.delete_image("default", "dog")

    assert (first.record.image_id, first.missing, second.missing) == ("dog", ["cat"], [])


def test_default_search_finds_images_of_exhaustive_ranking(services, monkeypatch):
    def get_top_ids():
        queries = (make_analysis(np.random.default_rng(seed)) for seed in range(10))
        return {
            (n, result.record.image_id)
            for n, query in enumerate(queries)
            for result in search_default(services, query, limit=10).results
        }

    approximate_ids = get_top_ids()
    monkeypatch.setattr(ranking.ImageRanker, "_select_shortlist", lambda self, node, _, keys, *rest: keys)
    assert len(approximate_ids & get_top_ids()) >= 95


def make_text_vector(rng):
    """Return a vector that is only weakly similar to one region, as a text's is."""
    return quantise_vector(0.2 * make_analysis(rng, ["cat"]).regions[0].vector + rng.normal(size=64) / 8)


def rank_by_text(services, **fields):
    collection = services.repositories.collections.get("default")
    request = RankRequest(**{"concepts": (), "query_vectors": {}, **fields}, limit=10, max_key=8000)
    return services.search.rank_images(collection, request).hits


@pytest.mark.parametrize(("phrase_count", "has_description"), [(0, True), (1, False), (2, False), (1, True)])
def test_text_ranking_matches_reference(services, analyses, monkeypatch, phrase_count, has_description):
    # Synthetic vectors have few dimensions, so their cosines are larger than a text's.
    monkeypatch.setattr(ranking, "TEXT_MATCH_COSINE", 0.3)
    monkeypatch.setattr(ranking, "TEXT_MATCH_SLOPE", 15)
    # Synthetic region vectors are on the scale of the whole-image vectors.
    monkeypatch.setattr(ranking, "REGION_TEXT_SCALE", 1)
    rng = np.random.default_rng(phrase_count)
    phrases = tuple(make_text_vector(rng) for _ in range(phrase_count))
    description = make_text_vector(rng) if has_description else None

    def compute_probabilities(analysis):
        cosines = [
            (analysis.vector @ v + max(r.vector @ v for r in analysis.regions or [analysis])) / 2
            for v in map(l2_normalise, phrases)
        ]
        cosines += [analysis.vector @ l2_normalise(description)] if has_description else []
        return 1 / (1 + np.exp(15 * (0.3 - np.array(cosines))))

    hits = rank_by_text(services, phrase_vectors=phrases, description_vector=description)

    probabilities = np.array([compute_probabilities(analysis) for analysis in analyses.values()])
    expected_scores = np.sort(probabilities.prod(axis=1))[::-1][:10]
    assert [hit.score for hit in hits] == pytest.approx(expected_scores, abs=0.02)
    for hit in hits:
        assert [score for _, score in hit.phrase_matches] == pytest.approx(
            probabilities[hit.key - 1, :phrase_count], abs=0.02
        )


def test_phrase_score_compensates_region_text_scale(services, analyses, monkeypatch):
    monkeypatch.setattr(ranking, "TEXT_MATCH_COSINE", 0.3)
    monkeypatch.setattr(ranking, "TEXT_MATCH_SLOPE", 15)
    phrase = make_text_vector(np.random.default_rng(1))
    hit = rank_by_text(services, phrase_vectors=(phrase,))[0]

    analysis, vector = analyses[str(hit.key - 1)], l2_normalise(phrase)
    region_cosine = max(region.vector @ vector for region in analysis.regions) / ranking.REGION_TEXT_SCALE
    cosine = (analysis.vector @ vector + region_cosine) / 2
    assert hit.score == pytest.approx(1 / (1 + np.exp(15 * (0.3 - cosine))), abs=0.02)


def test_phrase_search_respects_concepts_and_exclusions(services, analyses):
    phrase = make_text_vector(np.random.default_rng(5))
    hits = rank_by_text(
        services, phrase_vectors=(phrase,), concepts=("dog",), min_matched_concepts=1, exclude=("sky",)
    )

    assert len(hits) == 10
    for hit in hits:
        regions = analyses[str(hit.key - 1)].regions
        assert {region.concept for region in regions} & {"dog", "sky"} == {"dog"}
        assert hit.phrase_matches[0][0] == 1 + np.argmax([region.vector @ phrase for region in regions])
