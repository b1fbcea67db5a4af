"""Shortlists for text queries, which are far from every stored vector."""

import numpy as np
from pyroaring import BitMap

from segsearch.core.region_vectors import group_regions_by_concept
from segsearch.core.types import OBJECT
from segsearch.core.vectors import l2_normalise, quantise_vector
from segsearch.index.faiss_partitions import build_sub_nodes, find_constant_axes
from segsearch.index.probing import IMAGE_EFFORT, TEXT_EFFORT
from segsearch.tree.sub_nodes import compute_universal_centroids
from segsearch.tree.types import TreeParameters


def test_text_recall_is_at_least_95_percent_without_probing_every_sub_node():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(64, 64)))[0].T
    padding_axis, image_axes = axes[0], axes[1:]
    centres = rng.normal(size=(400, 63))[rng.integers(400, size=40_000)]
    vectors = l2_normalise((centres + 0.5 * rng.normal(size=centres.shape)) @ image_axes)
    regions_by_concept = group_regions_by_concept(
        (OBJECT, key, 1, 1.0, False, quantise_vector(vector).tobytes()) for key, vector in enumerate(vectors)
    )
    regions = regions_by_concept[OBJECT]
    centroids = compute_universal_centroids(regions.get_all_vectors(), TreeParameters(leaf_size=1000))
    node = build_sub_nodes(regions_by_concept, (OBJECT,), centroids)
    texts = 0.25 * l2_normalise(rng.normal(size=(30, 63)) @ image_axes) + padding_axis
    texts = np.array([quantise_vector(text) for text in texts])
    expected_keys = np.argsort(-texts.astype(np.float32) @ l2_normalise(regions.pool).T)[:, :10]

    def measure_shortlists(effort):
        results = [node.select_shortlist([text], BitMap(), len(vectors), 10, effort) for text in texts]
        recalls = [np.isin(top, keys).mean() for top, (keys, _) in zip(expected_keys, results, strict=True)]
        return np.mean(recalls), np.mean([len(sub_nodes) for _, sub_nodes in results])

    recall, probe_count = measure_shortlists(TEXT_EFFORT)
    print(recall, probe_count, len(centroids), measure_shortlists(IMAGE_EFFORT))
    assert recall >= 0.95 > measure_shortlists(IMAGE_EFFORT)[0]
    assert probe_count < len(centroids)


def test_sample_of_duplicates_has_no_constant_axes():
    vectors = np.tile(np.eye(4, 64, dtype=np.float32), (300, 1))
    assert find_constant_axes(vectors).shape == (64, 0)
