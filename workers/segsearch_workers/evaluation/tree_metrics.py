"""Metrics of the tree: the paper's Figures 4 and 6, and sub-node counts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from segsearch.core.types import OBJECT, Analysis
from segsearch.core.vectors import ConceptVectors, VectorsByConcept, quantise_vector
from segsearch.tree.partitioning import compute_concept_statistics, form_sets
from segsearch.tree.tuning import LevelAccuracy, compute_cics, measure_node_accuracy
from segsearch.tree.types import ConceptSet, Tree

SET_SIZES = range(4, 21, 2)


@dataclass(frozen=True)
class CicsPoint:
    """One point of Fig. 4: CICS at `set_size`."""

    set_size: int
    all_concepts: float
    dataset_concepts: float
    """CICS with sets formed from the dataset's concepts only, as in the paper."""


class TreeMetrics(Struct, frozen=True):
    cics_curve: list[CicsPoint] = field(name="inclusion")
    accuracy: list[LevelAccuracy]
    """The segmenter's concepts define the correct node, as in the classifiers' training data."""
    split_factor: float | None
    sub_nodes: dict[str, int]
    """Sub-node count for each of the dataset's concepts."""


def compute_tree_metrics(
    tree: Tree, indexed: Sequence[Analysis], queries: Sequence[Analysis], concepts: Set[str]
) -> TreeMetrics:
    vectors_by_concept, image_count = group_vectors_by_concept(indexed), len(indexed)
    dataset_vectors = {
        concept: vectors for concept, vectors in vectors_by_concept.items() if concept in concepts
    }
    curves = (
        _compute_cics_curve(vectors, image_count, tree.shape.levels)
        for vectors in (vectors_by_concept, dataset_vectors)
    )
    return TreeMetrics(
        cics_curve=[CicsPoint(*point) for point in zip(SET_SIZES, *curves, strict=True)],
        accuracy=measure_node_accuracy(
            vectors_by_concept, group_vectors_by_concept(queries), image_count, tree.shape
        ),
        split_factor=tree.shape.split_factor,
        sub_nodes={
            concept: len(tree.nodes_by_concepts[concept,].centroids) for concept in sorted(dataset_vectors)
        },
    )


def group_vectors_by_concept(analyses: Iterable[Analysis]) -> VectorsByConcept:
    """Group quantised region vectors by concept. An image's key is its index in `analyses`."""
    vectors: dict[str, dict[int, NDArray[np.int8]]] = defaultdict(dict)
    for key, analysis in enumerate(analyses):
        for region in analysis.regions:
            if region.concept != OBJECT:
                vectors[region.concept].setdefault(key, quantise_vector(region.vector))
    return {
        c: ConceptVectors(np.array([*rows], np.int64), np.array([*rows.values()]))
        for c, rows in vectors.items()
    }


def _compute_cics_curve(
    vectors_by_concept: VectorsByConcept, image_count: int, level_count: int
) -> list[float]:
    ecf = compute_concept_statistics(vectors_by_concept, image_count, level_count).ecf
    return [
        compute_cics(vectors_by_concept, [ConceptSet(x, ()) for x in form_sets(ecf, size)])
        for size in SET_SIZES
    ]
