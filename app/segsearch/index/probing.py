"""Probe a node's sub-nodes, nearest first, until the page is full and stops changing."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segsearch.core.vectors import Keys, Vectors

MIN_COMPARED_ENTRIES = 4096


@dataclass(frozen=True)
class ProbeEffort:
    max_probes_without_improvement: int
    """Probing stops after this many consecutive sub-nodes have not changed the page."""
    shortlist_margin: int
    """The number of images that are ranked exactly, in addition to twice the page size."""

    def get_shortlist_size(self, page_size: int) -> int:
        return 2 * page_size + self.shortlist_margin


IMAGE_EFFORT = ProbeEffort(6, 96)
TEXT_EFFORT = ProbeEffort(24, 444)
"""A text is far from every centroid, so its matches are spread over more sub-nodes, and their cosines are
close together. Among a million regions this raises recall@10 from 0.85 to 0.97 or more."""

ProbeResult = tuple[int, NDArray[np.floating], Keys, int]
"""A sub-node's index, the similarities and keys of its best entries, and its total entry count.

Entries are in descending order of similarity. The key -1 is padding.
"""


def sort_sub_nodes(centroids: Vectors, query: Vectors) -> list[int]:
    """Return the sub-node indexes in descending order of their centroids' similarity to `query`."""
    order: list[int] = np.argsort(-(centroids @ query.ravel()), kind="stable").tolist()
    return order


def find_first_occurrences(keys: Keys) -> NDArray[np.intp]:
    """Return the sorted index of each key's first occurrence. An image can have several entries."""
    return np.sort(np.unique(keys, return_index=True)[1])


def probe_sub_nodes(
    probe_results: Iterable[ProbeResult], page_size: int, effort: ProbeEffort
) -> tuple[Keys, tuple[int, ...]]:
    """Return the keys of the nearest images, and the sub-nodes probed.

    Stop consuming `probe_results` once the first `page_size` keys are stable.
    """
    similarities, keys = np.zeros(0, np.float32), np.zeros(0, np.int64)
    probed_sub_nodes: list[int] = []
    compared_count = probes_without_improvement = 0
    for sub_node, new_similarities, new_keys, entry_count in probe_results:
        is_page_full = len(keys) >= page_size and keys[page_size - 1] >= 0
        probes_without_improvement = (
            probes_without_improvement + 1
            if is_page_full and new_similarities[0] < similarities[page_size - 1]
            else 0
        )
        similarities, keys = np.append(similarities, new_similarities), np.append(keys, new_keys)
        order = np.argsort(-similarities, kind="stable")
        top_indexes = order[find_first_occurrences(keys[order])[: effort.get_shortlist_size(page_size)]]
        similarities, keys = similarities[top_indexes], keys[top_indexes]
        probed_sub_nodes.append(sub_node)
        compared_count += entry_count
        if (
            probes_without_improvement >= effort.max_probes_without_improvement
            and compared_count >= MIN_COMPARED_ENTRIES
        ):
            break
    return np.sort(keys[keys >= 0]), tuple(probed_sub_nodes)
