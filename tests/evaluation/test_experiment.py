"""Search methods on synthetic vectors: 20 black cats, 20 white cats, and 20 dogs on the query's lawn."""

import numpy as np
import pytest

from segsearch.core.types import Analysis, Region
from segsearch.core.vectors import l2_normalise
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.schemas import SearchOptions
from segsearch.vision.registry import get_model_info
from segsearch_workers.datasets.ground_truth import QuerySplit
from segsearch_workers.evaluation.experiment import run_experiment
from segsearch_workers.evaluation.temporary_collection import open_temporary_collection
from tests.evaluation.dataset_fixtures import MODEL, make_ground_truth

BLACK, WHITE, DOG, LAWN, ROOM = range(5)


@pytest.fixture(scope="module")
def experiment():
    model, rng = get_model_info(MODEL), np.random.default_rng(0)

    def sample_vector(axis):
        return l2_normalise(np.eye(model.dimensions)[axis] + rng.normal(0, 0.01, model.dimensions))

    def make_analysis(background_axis, **axes_by_concept):
        regions = tuple(
            Region(name, 0.99, 0.5, (0, 0, 1, 1), sample_vector(axis))
            for name, axis in axes_by_concept.items()
        )
        image_vector = l2_normalise(sample_vector(background_axis) + 0.7 * regions[0].vector)
        return Analysis(
            model.id,
            1,
            1,
            regions,
            np.ones((1, 1), np.uint8),
            image_vector,
            signatures={"bosl": l2_normalise(image_vector[: 1 + len(model.concepts)])},
        )

    indexed = {
        make_ground_truth(f"cat {n}", "cat"): make_analysis(ROOM, cat=WHITE if n % 2 else BLACK)
        for n in range(40)
    }
    indexed |= {make_ground_truth(f"dog {n}", "dog"): make_analysis(LAWN, dog=DOG) for n in range(20)}
    cat, misclassified = make_ground_truth("a", "cat"), make_ground_truth("b", "cat")
    queries = {cat: make_analysis(LAWN, cat=BLACK), misclassified: make_analysis(LAWN, dog=DOG)}
    crop_vectors = {query: sample_vector(ROOM) for query in queries}
    return run_experiment(
        MODEL,
        QuerySplit([*queries], [*indexed]),
        indexed | queries,
        crop_vectors,
        paper=True,
        with_feedback=True,
    )


def get_relevance(experiment, method, query_index=0):
    return experiment.results_by_method[method][query_index].relevance


CATS_ONLY = [True] * 40
CATS_FIRST = CATS_ONLY + [False] * 20
DOGS_FIRST = [False] * 20 + [True] * 40


def test_full_method_probes_beyond_nearest_sub_node_like_exact_scan(experiment):
    assert get_relevance(experiment, "full method") == get_relevance(experiment, "no sub-nodes") == CATS_ONLY


def test_nearest_sub_node_only_returns_partial_results(experiment):
    assert get_relevance(experiment, "nearest sub-node only") == [True] * 20


def test_whole_image_search_ranks_by_background(experiment):
    assert get_relevance(experiment, "whole image") == DOGS_FIRST


def test_bounding_box_search_uses_crop_vector(experiment):
    assert get_relevance(experiment, "bounding box") == CATS_FIRST


def test_confirmation_corrects_misclassified_region(experiment):
    assert get_relevance(experiment, "no confirmation", query_index=1) == DOGS_FIRST
    assert get_relevance(experiment, "full method", query_index=1) == CATS_ONLY


def test_feedback_counts_irrelevant_images_on_next_page(experiment):
    gains = {gain.search: (gain.queries, gain.before, gain.after) for gain in experiment.feedback}
    assert gains["no confirmation"][:2] == (1, 10)
    assert gains["confirmed concepts"] == (0, 0, 0)


def test_proposals_come_from_analysis_not_ground_truth(experiment):
    assert [proposed for proposed, _ in experiment.proposals["offered"]] == [{"cat"}, {"dog"}]


def test_tags_are_labels_of_nearest_images(experiment):
    assert [tags for tags, _ in experiment.tags] == [{"dog"}, {"dog"}]


@pytest.mark.parametrize("has_tree", [True, False])
def test_search_probes_sub_nodes_only_if_tree_is_built(has_tree, tmp_path):
    model = get_model_info(MODEL)
    vector = l2_normalise(np.ones(model.dimensions))
    regions = (Region("cat", 1, 1, (0, 0, 1, 1), vector),)
    cat_analysis = Analysis(model.id, 1, 1, regions, np.ones((1, 1), np.uint8), vector)
    with open_temporary_collection(MODEL, {tmp_path: cat_analysis}, with_tree=has_tree) as collection:
        page = collection.services.search_service.search_images(
            DEFAULT_COLLECTION, cat_analysis, SearchOptions(concepts=["cat"])
        )
    assert bool(page.path[0].sub_nodes) == has_tree
    assert not collection.services.settings.data.exists()
