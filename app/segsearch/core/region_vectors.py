"""Stored regions in columnar arrays, grouped by concept."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segsearch.core.types import OBJECT
from segsearch.core.vectors import Combination, ConceptVectors, Keys, Vectors, intersect_keys, l2_normalise

WHOLE_IMAGE_KEY = ""
"""Pseudo-concept that every image has with confidence 1. Its region is the whole image."""
UNIVERSAL_CONCEPTS = WHOLE_IMAGE_KEY, OBJECT
"""Concepts that carry no information about an image's content, and so are not in the tree."""

QuantisedVector = NDArray[np.int8]
"""An int8 vector as stored, or a matrix of them."""
RegionIndexes = NDArray[np.intp]
RegionRow = tuple[str, int, int, float, bool, bytes]
"""(concept, key, label, confidence, taught, quantised vector) of one region."""

_pack_region = struct.Struct("<qBfi").pack
_REGION_DTYPE = np.dtype([("key", "<i8"), ("label", "u1"), ("confidence", "<f4"), ("row", "<i4")])
_MAX_TRACKED_REGIONS = 100_000
"""Bounds the memory used to find repeated regions, which the database returns close together."""


@dataclass(frozen=True, eq=False)
class RegionVectors:
    """The regions of one concept, ordered by image key. A region index is a position in that order."""

    keys: Keys
    """Image keys, ascending."""
    offsets: NDArray[np.int32]
    """Region index of each image's main region, followed by the region count."""
    labels: NDArray[np.uint8]
    confidences: NDArray[np.float32]
    norms: NDArray[np.float32]
    rows: NDArray[np.int32]
    """Row of each region's vector in `pool`."""
    pool: NDArray[np.int8]
    """Quantised vectors, shared between concepts because each region also belongs to `OBJECT`."""

    def get_vectors(self, indexes: NDArray[Any] | slice) -> NDArray[np.int8]:
        return np.asarray(self.pool.take(self.rows[indexes], axis=0))

    def get_region_indexes(self, keys: Keys) -> tuple[RegionIndexes, RegionIndexes]:
        """Return the indexes of all regions of `keys`, and each image's offset into that array."""
        image_indexes = self.keys.searchsorted(keys)
        if len(self.rows) == len(self.keys):
            return image_indexes, np.arange(len(keys))
        offsets = self.offsets[image_indexes]
        counts = self.offsets[image_indexes + 1] - offsets
        result_offsets = counts.cumsum() - counts
        return np.repeat(offsets - result_offsets, counts) + np.arange(counts.sum()), result_offsets

    def get_main_vectors(self) -> ConceptVectors:
        """Return each image's main region vector, which represents the image in the tree."""
        return ConceptVectors(self.keys, _PoolView(self.pool, self.rows[self.offsets[:-1]]))

    def get_all_vectors(self) -> ConceptVectors:
        """Return all region vectors, keyed by region index."""
        return ConceptVectors(np.arange(len(self.rows)), _PoolView(self.pool, self.rows))


@dataclass(frozen=True, eq=False)
class _PoolView:
    pool: NDArray[np.int8]
    rows: NDArray[np.int32]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.pool.shape[1]

    def __getitem__(self, selection: NDArray[Any], /) -> NDArray[np.int8]:
        return np.asarray(self.pool[self.rows[selection]])


def group_regions_by_concept(regions: Iterable[RegionRow]) -> dict[str, RegionVectors]:
    """Group `regions` by concept. `OBJECT` gets every region that the model detected, named or not."""
    columns: dict[str, bytearray] = defaultdict(bytearray)
    buffer, row_count = bytearray(), 0
    # A region recurs once for each custom concept that matches it, and its vector is stored only once.
    rows_by_region: dict[int, int] = {}
    for concept, key, label, confidence, taught, vector in regions:
        row = rows_by_region.setdefault(key << 8 | label, row_count)
        if row == row_count:
            buffer += vector
            row_count += 1
            if len(rows_by_region) > _MAX_TRACKED_REGIONS:
                rows_by_region.clear()
        if concept != OBJECT:
            columns[concept] += _pack_region(key, label, confidence, row)
        if concept != WHOLE_IMAGE_KEY and not taught:
            # As an `OBJECT` a region has confidence 1, whatever the confidence of its concept.
            columns[OBJECT] += _pack_region(key, label, 1.0, row)
    pool = np.frombuffer(buffer, np.int8).reshape(row_count, len(buffer) // max(row_count, 1))
    records = ((concept, np.frombuffer(columns.pop(concept), _REGION_DTYPE)) for concept in sorted(columns))
    return {
        c: build_region_vectors(pool, r["key"], r["label"], r["confidence"], r["row"]) for c, r in records
    }


def concatenate_regions(
    first: Mapping[str, RegionVectors], second: Mapping[str, RegionVectors]
) -> Mapping[str, RegionVectors]:
    """Return each concept's regions of `first`, then of `second`, whose keys are greater, in one pool."""
    if not first or not second:
        return first or second
    pools = {id(regions.pool): regions.pool for regions in (*first.values(), *second.values())}
    first_rows = dict(zip(pools, accumulate(map(len, pools.values()), initial=0), strict=False))
    pool = np.vstack(list(pools.values()))

    def concatenate_parts(parts: list[RegionVectors]) -> RegionVectors:
        offsets = parts[0].offsets
        for part in parts[1:]:
            offsets = np.append(offsets[:-1], part.offsets + offsets[-1])
        return RegionVectors(
            np.concatenate([part.keys for part in parts]),
            offsets,
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.confidences for part in parts]),
            np.concatenate([part.norms for part in parts]),
            np.concatenate([part.rows + first_rows[id(part.pool)] for part in parts]),
            pool,
        )

    return {c: concatenate_parts([x[c] for x in (first, second) if c in x]) for c in {**first, **second}}


def build_region_vectors(
    pool: NDArray[np.int8],
    keys: Keys,
    labels: NDArray[np.integer],
    confidences: NDArray[np.floating],
    rows: NDArray[np.integer],
) -> RegionVectors:
    """Build `RegionVectors` from columns with one value per region, in any order."""
    order = np.lexsort((labels, keys))
    image_keys, offsets = np.unique(np.array(keys, np.int64)[order], return_index=True)
    pool_rows = np.array(rows, np.int32)[order]
    chunks = (pool[chunk] for chunk in np.array_split(pool_rows, len(pool_rows) // 4096 + 1))
    squared_norms = np.concatenate([np.einsum("nd,nd->n", chunk, chunk, dtype=np.int32) for chunk in chunks])
    return RegionVectors(
        keys=image_keys,
        offsets=np.append(offsets, len(order)).astype(np.int32),
        labels=np.array(labels, np.uint8)[order],
        confidences=np.array(confidences, np.float32)[order],
        norms=np.sqrt(squared_norms.clip(1)).astype(np.float32),
        rows=pool_rows,
        pool=pool,
    )


@dataclass(frozen=True, eq=False)
class NodeEntries:
    """The contents of a node's sub-nodes. An entry is an image key and one region for each concept."""

    concept_regions: Sequence[RegionVectors]
    keys: Keys
    region_indexes: RegionIndexes
    """Shape (entries, concepts)."""

    @staticmethod
    def from_regions(regions_by_concept: Mapping[str, RegionVectors], concepts: Combination) -> NodeEntries:
        """Build an entry from each image's main regions, and one more for each secondary region.

        A secondary region replaces its concept's main region in its entry. Every region is therefore
        searchable, with far fewer entries than all combinations would need.
        """
        concept_regions, keys = (
            [regions_by_concept[concept] for concept in concepts],
            intersect_keys(regions_by_concept, concepts),
        )
        main_indexes = np.stack(
            [regions.offsets[regions.keys.searchsorted(keys)] for regions in concept_regions], axis=1
        )
        image_indexes, indexes = [np.arange(len(keys))], [main_indexes.astype(np.intp)]
        for column, regions in enumerate(concept_regions):
            all_indexes, result_offsets = regions.get_region_indexes(keys)
            secondary = np.delete(np.arange(len(all_indexes)), result_offsets)
            image_indexes.append(result_offsets.searchsorted(secondary) - 1)
            indexes.append(indexes[0][image_indexes[-1]])
            indexes[-1][:, column] = all_indexes[secondary]
        order = np.argsort(np.concatenate(image_indexes), kind="stable")
        return NodeEntries(
            concept_regions, keys[np.concatenate(image_indexes)[order]], np.concatenate(indexes)[order]
        )

    def __getitem__(self, selection: NDArray[Any]) -> NodeEntries:
        return NodeEntries(self.concept_regions, self.keys[selection], self.region_indexes[selection])

    def get_vectors(self) -> Vectors:
        """Return L2-normalised vectors of shape (entries, concepts, dimensions)."""
        pairs = zip(self.concept_regions, self.region_indexes.T, strict=True)
        return np.stack([l2_normalise(regions.get_vectors(indexes)) for regions, indexes in pairs], axis=1)

    def concatenate_vectors(self) -> Vectors:
        """Return each entry's concatenated vectors, parallel to the tree's `concatenate_vectors` rows."""
        return np.hstack(tuple(self.get_vectors().swapaxes(0, 1)))

    def get_confidences(self) -> NDArray[np.float32]:
        """Return confidences of shape (entries, concepts)."""
        pairs = zip(self.concept_regions, self.region_indexes.T, strict=True)
        return np.stack([regions.confidences[indexes] for regions, indexes in pairs], axis=1)
