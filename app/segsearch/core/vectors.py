"""A collection's region vectors by concept: the input of every tree-building step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]
Vectors = NDArray[np.float32]
Combination = tuple[str, ...]
"""Sorted concept names. The length of a combination is its level."""


class HasKeys(Protocol):
    @property
    def keys(self) -> Keys: ...


class VectorSource(Protocol):
    """Quantised vectors, as an array or a lazy row loader. Tree building reads only samples."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: NDArray[Any], /) -> NDArray[np.int8]: ...


@dataclass(frozen=True, eq=False)
class ConceptVectors:
    """The vectors of one concept: the main region of each image that contains it."""

    keys: Keys
    """Image keys, in ascending order."""
    vectors: VectorSource
    """One quantised row per image. L2-normalising a row gives the region's vector."""


VectorsByConcept = Mapping[str, ConceptVectors]


def intersect_keys(keys_by_concept: Mapping[str, HasKeys], concepts: Combination) -> Keys:
    """Return the keys of the images that contain all of `concepts`."""
    common_keys, *other_keys = sorted((keys_by_concept[c].keys for c in concepts), key=len)
    for keys in other_keys:
        common_keys = common_keys[keys.take(keys.searchsorted(common_keys), mode="clip") == common_keys]
    return common_keys


def sample_keys(keys: Keys, limit: int) -> Keys:
    """Return a sorted, deterministic sample of at most `limit` keys."""
    if len(keys) <= limit:
        return keys
    return np.sort(np.random.default_rng(0).choice(keys, limit, replace=False))


def l2_normalise(vectors: NDArray[np.int8] | Vectors) -> Vectors:
    """Scale each row to unit length, so that Euclidean distance equals the RED of Eq. 12."""
    rows = vectors.astype(np.float32)
    rows /= np.maximum(np.sqrt(np.einsum("...d,...d->...", rows, rows)), 1e-12)[..., None]
    return rows


def concatenate_vectors(vectors_by_concept: VectorsByConcept, concepts: Combination, keys: Keys) -> Vectors:
    """Return each image's vectors for `concepts`, concatenated into one unit row.

    The distance between two rows is the root mean square of their per-concept distances.
    """
    return np.hstack(_get_region_vectors(vectors_by_concept, concepts, keys)) / np.float32(
        np.sqrt(len(concepts))
    )


def average_vectors(vectors_by_concept: VectorsByConcept, concepts: Combination, keys: Keys) -> Vectors:
    """Return the unit mean of each image's vectors, which approximates that of the regions' union.

    Classifiers use this instead of `concatenate_vectors`, whose column order would leak the labels.
    """
    return l2_normalise(np.sum(_get_region_vectors(vectors_by_concept, concepts, keys), axis=0))


def _get_region_vectors(
    vectors_by_concept: VectorsByConcept, concepts: Combination, keys: Keys
) -> list[Vectors]:
    return [
        l2_normalise(vectors_by_concept[c].vectors[vectors_by_concept[c].keys.searchsorted(keys)])
        for c in concepts
    ]


def quantise_vector(vector: Vectors) -> NDArray[np.int8]:
    """Quantise the direction of `vector` to int8, which changes a cosine by about 0.0005."""
    return np.asarray(np.rint(vector * (127 / np.abs(vector).max(initial=1e-12))), np.int8)
