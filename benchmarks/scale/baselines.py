"""Baselines modelled on a general vector database: one index over all regions, with an id filter.

A multi-concept query searches once per concept and ranks the union exactly. The set-up favours the
baselines: filters are precomputed, vectors are float32 in memory, no result page is built, and search
effort is tuned for each concept count on the same queries that are timed.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import faiss
import numpy as np

from benchmarks.scale.synthesis import Query
from segsearch.core.region_vectors import RegionVectors
from segsearch.core.types import OBJECT
from segsearch.core.vectors import intersect_keys, l2_normalise
from segsearch.index.distance import compute_confidence_weights

SEARCH_EFFORTS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
IVF_LIST_COUNT = 1024


@dataclass(frozen=True)
class SearchMetrics:
    recall: float
    mean_ms: float


def compute_recall(actual: Sequence[int], expected: Sequence[int]) -> float:
    return len(set(actual) & set(expected)) / len(expected)


def select_tuned_metrics(sweeps: Sequence[Sequence[SearchMetrics]], target_recall: float) -> SearchMetrics:
    """Average the sweeps, each at the lowest effort that reaches `target_recall`, or at its best recall."""
    selected = [max(sweep, key=lambda metrics: min(metrics.recall, target_recall)) for sweep in sweeps]
    return SearchMetrics(fmean(f.recall for f in selected), fmean(f.mean_ms for f in selected))


class Baselines:
    def __init__(self, regions_by_concept: dict[str, RegionVectors]) -> None:
        self._regions_by_concept, all_regions = regions_by_concept, regions_by_concept[OBJECT]
        self._vectors = l2_normalise(all_regions.pool)
        self._keys = np.repeat(all_regions.keys, np.diff(all_regions.offsets))
        self._weights = {
            concept: compute_confidence_weights(regions.confidences)
            for concept, regions in regions_by_concept.items()
        }

    def search_exact(self, queries: Sequence[Query]) -> tuple[list[list[int]], SearchMetrics]:
        """Return each query's exact ten nearest keys, and the mean latency."""
        candidate_keys = [intersect_keys(self._regions_by_concept, query.concepts) for query in queries]
        start = time.perf_counter()
        expected_keys = [
            self._select_top_keys(query, keys) for query, keys in zip(queries, candidate_keys, strict=True)
        ]
        return expected_keys, SearchMetrics(1.0, (time.perf_counter() - start) * 1000 / len(queries))

    def build_hnsw(self) -> Callable[[np.ndarray, faiss.IDSelector, int], np.ndarray]:
        """Return an HNSW search function, with pgvector's defaults: M = 16, efConstruction = 64."""
        index = faiss.IndexHNSWFlat(self._vectors.shape[1], 16, faiss.METRIC_INNER_PRODUCT)
        index.hnsw.efConstruction = 64
        index.add(self._vectors)
        return lambda vector, selector, effort: index.search(
            vector, effort, params=faiss.SearchParametersHNSW(sel=selector, efSearch=effort)
        )[1]

    def build_ivf_pq(self) -> Callable[[np.ndarray, faiss.IDSelector, int], np.ndarray]:
        dimensions = self._vectors.shape[1]
        index = faiss.index_factory(
            dimensions, f"IVF{IVF_LIST_COUNT},PQ{dimensions // 2}x4fs", faiss.METRIC_INNER_PRODUCT
        )
        index.train(self._vectors[:: max(1, len(self._vectors) // (40 * IVF_LIST_COUNT))])
        index.add(self._vectors)
        return lambda vector, selector, effort: index.search(
            vector, 2 * effort, params=faiss.SearchParametersIVF(sel=selector, nprobe=effort // 4)
        )[1]

    def sweep_efforts(
        self,
        search: Callable,
        queries: Sequence[Query],
        expected_keys: Sequence[list[int]],
        target_recall: float,
    ) -> list[SearchMetrics]:
        """Measure each of `SEARCH_EFFORTS` in order, until recall reaches `target_recall`."""
        selectors = [self._build_selectors(query) for query in queries]
        results = []
        for effort in SEARCH_EFFORTS:
            start, recalls = time.perf_counter(), []
            for query, expected, selector in zip(queries, expected_keys, selectors, strict=True):
                rows = np.hstack(
                    [search(query.get_vector(c)[None], selector[c], effort)[0] for c in query.concepts]
                )
                recalls.append(
                    compute_recall(
                        self._select_top_keys(query, np.unique(self._keys[rows[rows >= 0]])), expected
                    )
                )
            results.append(
                SearchMetrics(float(np.mean(recalls)), (time.perf_counter() - start) * 1000 / len(queries))
            )
            if results[-1].recall >= target_recall:
                break
        return results

    def _build_selectors(self, query: Query) -> dict[str, faiss.IDSelector]:
        selectors = {}
        for concept in query.concepts:
            allowed = np.zeros(len(self._keys), np.bool_)
            regions = self._regions_by_concept[concept]
            allowed[
                regions.rows[
                    regions.get_region_indexes(intersect_keys(self._regions_by_concept, query.concepts))[0]
                ]
            ] = True
            selectors[concept] = faiss.IDSelectorBitmap(np.packbits(allowed, bitorder="little"))
        return selectors

    def _select_top_keys(self, query: Query, keys: np.ndarray) -> list[int]:
        distances = np.zeros(len(keys), np.float32)
        for concept in query.concepts:
            regions, vector = self._regions_by_concept[concept], query.get_vector(concept)
            indexes, offsets = regions.get_region_indexes(keys)
            rows, cosines = regions.rows[indexes].astype(np.int64), np.empty(len(indexes), np.float32)
            pointers = map(faiss.swig_ptr, (cosines, vector, self._vectors, rows))
            faiss.fvec_inner_products_by_idx(*pointers, len(vector), 1, len(rows))
            distances += np.minimum.reduceat((1 - cosines) * self._weights[concept][indexes], offsets)
        top_indexes = np.argpartition(distances, 10)[:10] if len(keys) > 10 else slice(None)
        return keys[top_indexes].tolist()
