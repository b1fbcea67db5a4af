"""A node's sub-nodes, each with a FAISS index.

The indexes only shortlist images, which the caller ranks exactly. For a query q, a region v with weight w,
and the mean m of its sub-node's regions, the negated distance is one inner product:

    w (q·v - 1)  =  q · w (v - m)  +  (q·m - 1) w

An entry's row therefore contains, per concept, the residual w (v - m), which is small and quantises well,
followed by w.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import faiss
import numpy as np
from pyroaring import BitMap

from segsearch.core.region_vectors import UNIVERSAL_CONCEPTS, NodeEntries, QuantisedVector, RegionVectors
from segsearch.core.vectors import Combination, Keys, Vectors, l2_normalise, sample_keys
from segsearch.index.distance import compute_confidence_weights
from segsearch.index.probing import ProbeEffort, ProbeResult, probe_sub_nodes, sort_sub_nodes
from segsearch.tree.sub_nodes import find_nearest_sub_nodes

MAX_QUANTISERS = 512
"""FAISS sums one byte per sub-quantiser in 16 bits. Typical values are small, but many more would
overflow."""
TRAINING_SAMPLE_SIZE = 1024
"""Rows sampled to train the product quantiser. Smaller nodes cannot train one, and do not need one."""
CONSTANT_VARIANCE_RATIO = 1e-3
"""An axis with less than this fraction of the mean variance is constant. Rounding to int8 adds 1e-4."""
MAX_CONSTANT_AXES = 8
"""More constant axes indicate a sample of duplicates, which says nothing about the other vectors."""


@dataclass(frozen=True, eq=False)
class SubNodes:
    concepts: Combination
    centroids: Vectors
    means: Vectors
    """Shape: (sub-nodes, concepts, dimensions)."""
    constant_axes: Vectors
    """Columns along which all residuals are zero, so a query's component adds only quantisation noise. Most
    of a text vector's length is along such an axis."""
    indexes: Sequence[faiss.Index]

    def select_shortlist(
        self,
        query_vectors: Sequence[QuantisedVector],
        excluded_keys: BitMap,
        max_key: int,
        page_size: int,
        effort: ProbeEffort,
    ) -> tuple[Keys, tuple[int, ...]]:
        """Return the keys of the nearest images, and the sub-nodes in probe order."""
        query = l2_normalise(np.array(query_vectors))
        residual_query = query - query @ self.constant_axes @ self.constant_axes.T
        rows = _pack_rows(
            np.broadcast_to(residual_query, self.means.shape), (self.means * query).sum(axis=2) - 1
        )
        shortlist_size = effort.get_shortlist_size(page_size)
        search_parameters = _build_exclusion_filter(excluded_keys, max_key)

        def probe_sub_node(sub_node: int) -> ProbeResult:
            index, fetch_count = self.indexes[sub_node], shortlist_size
            while True:
                [similarities], [keys] = index.search(
                    rows[sub_node, None], fetch_count, params=search_parameters
                )
                # Images with many entries can fill the result, so fetch more if too few keys are distinct.
                if keys[-1] < 0 or len(set(keys.tolist())) >= shortlist_size // 2:
                    return sub_node, similarities, keys, index.ntotal
                fetch_count *= 4

        # This setting is per thread, and the thread may belong to a host application that also uses FAISS.
        thread_count = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)
        try:
            order = sort_sub_nodes(self.centroids, query)
            return probe_sub_nodes(map(probe_sub_node, order), page_size, effort)
        finally:
            faiss.omp_set_num_threads(thread_count)


def _build_exclusion_filter(excluded_keys: BitMap, max_key: int) -> faiss.SearchParameters | None:
    if not excluded_keys:
        return None
    is_allowed = np.ones(max_key + 1, np.bool_)
    is_allowed[np.asarray(excluded_keys.to_array())] = False
    bits = np.packbits(is_allowed, bitorder="little")
    # FAISS's type stubs lack these overloads, which keep a reference to the array.
    return faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))  # type: ignore[call-arg, arg-type]


def build_sub_nodes(
    regions_by_concept: Mapping[str, RegionVectors],
    concepts: Combination,
    centroids: Vectors,
    *,
    use_scalar_quantiser: bool = False,
) -> SubNodes:
    """Add each entry of the images that contain `concepts` to the index of its nearest centroid.

    `use_scalar_quantiser` takes four times the memory. It suits vectors that are too close together for a
    product quantiser.
    """
    entries = NodeEntries.from_regions(regions_by_concept, concepts)
    entry_indexes = np.arange(len(entries.keys))
    batches = np.array_split(entry_indexes, len(entry_indexes) // TRAINING_SAMPLE_SIZE + 1)
    assignments = np.concatenate(
        [find_nearest_sub_nodes(entries[batch].concatenate_vectors(), centroids) for batch in batches]
    )
    partitions = [entry_indexes[assignments == sub_node] for sub_node in range(len(centroids))]
    means = np.stack(
        [entries[subset].get_vectors().sum(axis=0) / max(len(subset), 1) for subset in partitions]
    )

    def encode_entries(subset: Keys) -> Vectors:
        entry_weights = compute_confidence_weights(entries[subset].get_confidences())
        return _pack_rows(
            (entries[subset].get_vectors() - means[assignments[subset]]) * entry_weights[..., None],
            entry_weights,
        )

    trained_index = _train_index(
        encode_entries(sample_keys(entry_indexes, TRAINING_SAMPLE_SIZE)),
        _compute_subvector_width(centroids.shape[1]),
        use_scalar_quantiser,
    )
    indexes = [faiss.clone_index(trained_index) for _ in partitions]
    for index, subset in zip(indexes, partitions, strict=True):
        index.add_with_ids(encode_entries(subset), entries.keys[subset])
    constant_axes = np.zeros((means.shape[2], 0), np.float32)
    if (
        concepts[0] in UNIVERSAL_CONCEPTS
        and len(entry_indexes) >= TRAINING_SAMPLE_SIZE
        and not use_scalar_quantiser
    ):
        sample = entries[sample_keys(entry_indexes, 4 * TRAINING_SAMPLE_SIZE)]
        constant_axes = find_constant_axes(sample.get_vectors()[:, 0])
    return SubNodes(concepts, centroids, means, constant_axes, indexes)


def find_constant_axes(vectors: Vectors) -> Vectors:
    """Return, as columns, the directions in which the model's `vectors` do not vary."""
    variances, axes = np.linalg.eigh(np.cov(vectors.T, dtype=np.float32))
    is_constant = variances < CONSTANT_VARIANCE_RATIO * variances.mean()
    return np.asarray(axes[:, is_constant & (is_constant.sum() <= MAX_CONSTANT_AXES)], np.float32)


def _compute_subvector_width(dimensions: int) -> int:
    """Return the number of dimensions per 4-bit sub-quantiser."""
    return max(2, -(-dimensions // MAX_QUANTISERS))


def _pack_rows(vectors: Vectors, scalars: Vectors) -> Vectors:
    """Concatenate `vectors`, then give each scalar its own subvector, as scalars have far higher variance."""
    row_count, concept_count, dimensions = vectors.shape
    width = _compute_subvector_width(concept_count * dimensions)
    rows = np.zeros(
        (row_count, (-(-concept_count * dimensions // width) + concept_count) * width), np.float32
    )
    rows[:, : concept_count * dimensions] = vectors.reshape(row_count, concept_count * dimensions)
    rows[:, -concept_count * width :: width] = scalars
    return rows


def _train_index(rows: Vectors, width: int, use_scalar_quantiser: bool) -> faiss.Index:
    dimensions, metric = rows.shape[1], faiss.METRIC_INNER_PRODUCT
    index: faiss.Index
    if use_scalar_quantiser or len(rows) < TRAINING_SAMPLE_SIZE:
        index = faiss.IndexScalarQuantizer(dimensions, faiss.ScalarQuantizer.QT_8bit, metric)
    else:
        index = pq_index = faiss.IndexPQFastScan(dimensions, dimensions // width, 4, metric)
        pq_index.pq.cp.niter = 8
    index.train(rows)
    return faiss.IndexIDMap(index)
