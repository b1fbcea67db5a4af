"""The tree's data types: plain values that are serialised without pickling."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, comb

import numpy as np
from numpy.typing import NDArray

from segsearch.core.vectors import Combination, Vectors

MAX_GROUPS = 50_000
"""Limit on the groups of V concepts in a set, all of which are scored. It allows K = 20 with V = 6."""


@dataclass(frozen=True)
class TreeParameters:
    """Parameters for building a tree."""

    set_size: int = 12
    """K, the number of concepts in a set."""
    subsets: int = 3
    """U, the maximum number of subsets in a set."""
    subset_size: int = 4
    """V, the number of concepts in a subset."""
    levels: int = 4
    """Maximum length of a counted combination."""
    split_factor: float | None = None
    """The factor of Eq. 14. If None, it is calibrated on the collection."""
    leaf_size: int = 4096
    """A sub-node with more images than this is split regardless of Eq. 14."""

    def __post_init__(self) -> None:
        for name in ("set_size", "subsets", "subset_size", "levels", "leaf_size"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.split_factor is not None and not 0 <= self.split_factor <= 1:
            raise ValueError(f"split_factor must be between 0 and 1, not {self.split_factor}")
        k, u, v = self.set_size, self.subsets, self.subset_size
        if v > k:
            raise ValueError(f"subset_size {v} is larger than set_size {k}")
        if u * v < k:
            raise ValueError(
                f"subsets must be at least {ceil(k / v)} for set_size {k} and subset_size {v}, not {u}"
            )
        if comb(k, v) > MAX_GROUPS:
            raise ValueError(
                f"set_size {k} and subset_size {v} give {comb(k, v):,} groups; the limit is {MAX_GROUPS:,}"
            )


@dataclass(frozen=True)
class ConceptSet:
    """Concepts that co-occur, partitioned into subsets of visually dissimilar concepts."""

    concepts: Combination
    subsets: tuple[Combination, ...]


@dataclass(frozen=True, eq=False)
class Node:
    """Statistics of the images that contain all of `concepts`."""

    concepts: Combination
    images: int
    ecf: float
    centroids: Vectors
    """One unit row per sub-node, in the `concatenate_vectors` space. An image belongs to the nearest.
    Empty if the node is not indexed."""
    mean: Vectors
    """The unit mean of the images' `average_vectors`."""
    icv: float
    """Average distance of those vectors from `mean` (Eq. 13)."""
    farthest: float
    """Maximum distance of those vectors from `mean` (DNmax in Eq. 15)."""


@dataclass(frozen=True, eq=False)
class Classifier:
    """A linear one-vs-one SVM over the nodes of one level of one subset.

    It has one row per pair i < j of nodes, in `itertools.combinations` order, and none for a single node.
    A row x of `average_vectors` votes for i where `weights @ x + biases` is positive, and otherwise for j.
    """

    nodes: tuple[Combination, ...]
    weights: Vectors
    biases: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Tree:
    """Sets, subsets, nodes and sub-nodes. The properties are lookup tables derived from the fields."""

    shape: TreeParameters
    sets: tuple[ConceptSet, ...]
    nodes: tuple[Node, ...]
    """Ordered by level, then by name."""
    classifiers: tuple[Classifier, ...]

    @cached_property
    def nodes_by_concepts(self) -> dict[Combination, Node]:
        return {node.concepts: node for node in self.nodes}

    @cached_property
    def classifiers_by_node(self) -> dict[Combination, list[Classifier]]:
        """The classifiers that can predict each node. A node outside every subset has no entry."""
        classifiers: dict[Combination, list[Classifier]] = {}
        for classifier in self.classifiers:
            for concepts in classifier.nodes:
                classifiers.setdefault(concepts, []).append(classifier)
        return classifiers

    @cached_property
    def concept_means(self) -> Vectors:
        """The means of the level-1 nodes. Row i belongs to `nodes[i]`."""
        return np.array([node.mean for node in self.nodes if len(node.concepts) == 1], np.float32)
