"""Write Postgres's images to their sub-nodes. Builds, incremental adds and repairs share this code path."""

import logging
import time
from dataclasses import replace

import numpy as np

from segsearch.core.concurrency import PeriodicTask
from segsearch.core.region_vectors import NodeEntries
from segsearch.db.database import CLUSTER_SYNC_LOCK
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.cluster_layouts import ClusterSyncState, SubNodeVersions
from segsearch.db.repositories.collections import Collection, iter_version_ranges
from segsearch.errors import Unavailable
from segsearch.index.base import DELETED_VECTOR_TTL_SECONDS
from segsearch.index.redis_cluster.vector_sets import (
    EntryBatch,
    VectorSets,
    build_element_names,
    create_empty_rows,
    encode_entries,
)
from segsearch.tree.sub_nodes import find_nearest_sub_nodes

log = logging.getLogger(__name__)

SYNC_INTERVAL_SECONDS = 1.0
AUDIT_INTERVAL_SECONDS = 30.0
"""Seconds between checks of all Redis keys. A read or write that detects data loss triggers one early."""
MAX_DELETED_FRACTION = 0.01
"""The fraction of deleted images that triggers a purge. A purge scans all keys, so deletes are batched."""
VERSION_BATCH_SIZE = 4000
"""The number of collection versions whose vectors are loaded into memory per batch."""


class ClusterSynchroniser:
    """Keeps the active layouts up to date. A lock limits this to one search service at a time."""

    def __init__(self, repositories: Repositories, vector_sets: VectorSets) -> None:
        self._repositories = repositories
        self._vector_sets = vector_sets
        self._purge_states: dict[str, tuple[int, float]] = {}
        """By tree id: the version up to which deleted images are purged, and the next purge deadline."""
        self._sync_states: dict[str, ClusterSyncState | None] = {}
        self._next_audit_time = 0.0
        self._periodic_task = PeriodicTask(
            "synchronise Redis Cluster", self._try_sync_collections, SYNC_INTERVAL_SECONDS
        )

    def start(self) -> None:
        self._periodic_task.start()

    def close(self) -> None:
        self._periodic_task.close()

    def sync_collections(self) -> None:
        """Run one synchronisation cycle, unless another service holds the lock."""
        with self._repositories.database.try_advisory_lock(CLUSTER_SYNC_LOCK) as has_lock:
            if not has_lock:
                return
            should_audit = (
                self._vector_sets.data_loss_detected.is_set() or time.monotonic() >= self._next_audit_time
            )
            self._vector_sets.data_loss_detected.clear()
            if should_audit:
                self._next_audit_time = 0  # The audit stays due until one succeeds.
            collections = self._repositories.collections.list_all()
            self._sync_states = {
                c.id: self._repositories.cluster_layouts.get_active_state(c, self._sync_states.get(c.id))
                for c in collections
            }
            for collection in collections:
                sync_state = self._sync_states[collection.id]
                if sync_state and prepare_layout_write(
                    self._repositories, self._vector_sets, collection, sync_state
                ):
                    if should_audit:
                        self._audit_collection(collection, sync_state)
                    write_new_images(self._repositories, self._vector_sets, collection, sync_state)
            if should_audit:
                self._next_audit_time = time.monotonic() + AUDIT_INTERVAL_SECONDS

    def _audit_collection(self, collection: Collection, sync_state: ClusterSyncState) -> None:
        current_versions = self._vector_sets.read_versions(sync_state)
        if stale_count := (current_versions < sync_state.sub_node_versions).sum():
            log.warning("Redis Cluster has lost vectors of %d sub-nodes. Restoring them.", stale_count)
            repair_sub_nodes(self._repositories, self._vector_sets, collection, sync_state, current_versions)

        layout = sync_state.layout
        version, deadline = self._purge_states.get(layout.id, (layout.version, 0))
        deleted_keys = set(self._repositories.regions.list_removed_keys(collection, version))
        if len(deleted_keys) > (
            MAX_DELETED_FRACTION * layout.image_count if time.monotonic() < deadline else 0
        ):
            for sub_node_id in range(len(current_versions)):
                self._vector_sets.remove_entries(sync_state, sub_node_id, deleted_keys)
            self._purge_states[layout.id] = collection.version, time.monotonic() + DELETED_VECTOR_TTL_SECONDS

    def _try_sync_collections(self) -> None:
        try:
            self.sync_collections()
        except Unavailable as error:
            log.warning("Could not synchronise Redis Cluster. %s", error.__cause__ or error)


def check_history(
    repositories: Repositories, vector_sets: VectorSets, collection: Collection, sync_state: ClusterSyncState
) -> int | None:
    """Return the latest version written to the layout, or discard the layout if Postgres has lost it."""
    version, token = vector_sets.read_history(sync_state)
    # `collection` may itself predate the loss, so only a match is accepted without a query.
    if (version, token) == (collection.version, collection.version_token) or (
        token == repositories.history.get_token(collection, version)
    ):
        return version
    log.warning(
        "The database no longer has version %d of collection %r. Rebuilding.", version, collection.name
    )
    repositories.cluster_layouts.discard_layout(sync_state.layout.id)
    return None


def prepare_layout_write(
    repositories: Repositories, vector_sets: VectorSets, collection: Collection, sync_state: ClusterSyncState
) -> bool:
    """Record that `collection.version` will be written, or return False if the layout was discarded."""
    version = check_history(repositories, vector_sets, collection, sync_state)
    if version is not None and version < collection.version:
        vector_sets.record_history(sync_state, collection.version, collection.version_token)
    return version is not None


def write_new_images(
    repositories: Repositories, vector_sets: VectorSets, collection: Collection, sync_state: ClusterSyncState
) -> ClusterSyncState:
    """Write the images added since `sync_state.version`, recording each batch in Postgres after Redis."""
    for after_version, until_version in iter_version_ranges(
        sync_state.version, collection.version, VERSION_BATCH_SIZE
    ):
        new_versions = _write_version_range(
            repositories,
            vector_sets,
            replace(collection, version=until_version),
            sync_state,
            after_version,
            sync_state.sub_node_versions,
        )
        sync_state = repositories.cluster_layouts.advance_version(sync_state, until_version, new_versions)
    return sync_state


def repair_sub_nodes(
    repositories: Repositories,
    vector_sets: VectorSets,
    collection: Collection,
    sync_state: ClusterSyncState,
    current_versions: SubNodeVersions,
) -> None:
    """Replay images from the earliest lost version into the sub-nodes that are behind `sync_state`."""
    current_versions = np.where(
        current_versions < sync_state.sub_node_versions, current_versions, sync_state.version
    )
    for after_version, until_version in iter_version_ranges(
        int(current_versions.min(initial=sync_state.version)), sync_state.version, VERSION_BATCH_SIZE
    ):
        current_versions = _write_version_range(
            repositories,
            vector_sets,
            replace(collection, version=until_version),
            sync_state,
            after_version,
            current_versions,
        )

    # Sub-nodes that are still behind lost only images that have since been deleted.
    for concepts, sub_node_ids in sync_state.layout.sub_node_ranges.items():
        empty_entries = np.zeros(0, np.int64), create_empty_rows(sync_state.layout.centroids[concepts])
        stale_ids = (n for n in sub_node_ids if current_versions[n] < sync_state.sub_node_versions[n])
        vector_sets.add_entries(
            sync_state,
            (EntryBatch(n, int(current_versions[n]), sync_state.version, *empty_entries) for n in stale_ids),
        )


def _write_version_range(
    repositories: Repositories,
    vector_sets: VectorSets,
    collection: Collection,
    sync_state: ClusterSyncState,
    after_version: int,
    current_versions: SubNodeVersions,
) -> SubNodeVersions:
    """Write the images added since `after_version` to sub-nodes that lack them. Return the new versions."""
    regions_by_concept, new_versions = (
        repositories.analyses.get_changes(collection, after_version).added,
        current_versions.copy(),
    )
    for concepts, sub_node_ids in sync_state.layout.sub_node_ranges.items():
        if (
            regions_by_concept.keys() >= set(concepts)
            and current_versions[sub_node_ids].min() < collection.version
        ):
            entries = NodeEntries.from_regions(regions_by_concept, concepts)
            # A repair must assign the same sub-node as the first write, and float32 is too imprecise.
            centroids = sync_state.layout.centroids[concepts].astype(np.float64)
            assignments = sub_node_ids.start + find_nearest_sub_nodes(
                entries.concatenate_vectors(), centroids
            )
            is_missing = entries.keys > current_versions[assignments]
            names, rows, assignments = (
                build_element_names(entries.keys)[is_missing],
                encode_entries(entries[is_missing]),
                assignments[is_missing],
            )
            additions = (
                EntryBatch(
                    n,
                    int(current_versions[n]),
                    collection.version,
                    names[assignments == n],
                    rows[assignments == n],
                )
                for n in np.unique(assignments).tolist()
            )
            vector_sets.add_entries(sync_state, additions)
            new_versions[assignments] = collection.version
    return new_versions
