"""The expected contents of each sub-node in Redis Cluster.

A row is inserted before its tree's first Redis key and deleted after the last, so no key is orphaned.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray
from sqlalchemy import bindparam, delete, exists, insert, select, update

from segsearch.core import serialisation
from segsearch.core.vectors import Combination, Vectors
from segsearch.db.database import Database
from segsearch.db.repositories.collections import Collection, match_model
from segsearch.db.tables import cluster_layouts, trees
from segsearch.tree.types import Tree

SubNodeVersions = NDArray[np.int64]
"""For each sub-node, the collection version up to which it contains all its images."""


class ClusterLayout(Struct, frozen=True, eq=False, dict=True):
    """A tree's sub-nodes, numbered consecutively across all its nodes."""

    id: str
    version: int
    image_count: int = field(name="photos")
    tree: Tree
    universal: dict[str, Vectors]
    """Centroids of the `UNIVERSAL_CONCEPTS`, which are not in the tree."""
    taught: dict[str, int]

    @cached_property
    def centroids(self) -> dict[Combination, Vectors]:
        all_centroids = {node.concepts: node.centroids for node in self.tree.nodes}
        all_centroids |= {(concept,): centroids for concept, centroids in self.universal.items()}
        return {concepts: centroids for concepts, centroids in all_centroids.items() if len(centroids)}

    @cached_property
    def sub_node_ranges(self) -> dict[Combination, range]:
        ends = accumulate(map(len, self.centroids.values()))
        return {
            x: range(end - len(self.centroids[x]), end) for x, end in zip(self.centroids, ends, strict=True)
        }


@dataclass(frozen=True, eq=False)
class ClusterSyncState:
    layout: ClusterLayout
    version: int
    """Images up to this version have been written to their sub-nodes."""
    sub_node_versions: SubNodeVersions
    """Each sub-node's version after its last write. A sub-node with a lower version has lost images."""


_SELECT_ACTIVE = select(*cluster_layouts.c["id", "version"]).where(
    cluster_layouts.c.collection == bindparam("collection"),
    cluster_layouts.c.model == bindparam("model"),
    cluster_layouts.c.serves,
)


class ClusterLayoutRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_active_state(
        self, collection: Collection, cached_state: ClusterSyncState | None
    ) -> ClusterSyncState | None:
        """Return the state that searches use, reading only what differs from `cached_state`."""
        with self._database.connect() as connection:
            row = connection.execute(
                _SELECT_ACTIVE, {"collection": collection.id, "model": collection.model.id}
            ).first()
        if row is None:
            return None
        if cached_state is None or cached_state.layout.id != row.id:
            return self.get_state(row.id)
        return (
            cached_state
            if cached_state.version == row.version
            else self.get_state(row.id, cached_state.layout)
        )

    def get_state(self, tree_id: str, layout: ClusterLayout | None = None) -> ClusterSyncState | None:
        columns = cluster_layouts.c["version", "stamps", *(() if layout else ("layout",))]
        with self._database.connect() as connection:
            row = connection.execute(select(*columns).where(cluster_layouts.c.id == tree_id)).first()
        if row is None:
            return None
        return ClusterSyncState(
            layout or serialisation.decode(row.layout, ClusterLayout),
            row.version,
            np.frombuffer(row.stamps, "<i8"),
        )

    def create_layout(self, collection: Collection, layout: ClusterLayout) -> None:
        key_columns = {"id": layout.id, "collection": collection.id, "model": collection.model.id}
        sub_node_versions = np.zeros(sum(map(len, layout.centroids.values())), "<i8").tobytes()
        with self._database.begin_write() as connection:
            connection.execute(
                insert(cluster_layouts).values(
                    **key_columns,
                    serves=False,
                    version=0,
                    stamps=sub_node_versions,
                    layout=serialisation.encode(layout),
                )
            )

    def advance_version(
        self, state: ClusterSyncState, version: int, sub_node_versions: SubNodeVersions
    ) -> ClusterSyncState:
        with self._database.begin_write() as connection:
            connection.execute(
                update(cluster_layouts)
                .where(cluster_layouts.c.id == state.layout.id, cluster_layouts.c.version < version)
                .values(version=version, stamps=sub_node_versions.tobytes())
            )
        return replace(state, version=version, sub_node_versions=sub_node_versions)

    def activate_layout(self, collection: Collection, tree_id: str) -> None:
        """Make `tree_id` the collection's active layout, and deactivate the previous one."""
        with self._database.begin_write() as connection:
            connection.execute(
                update(cluster_layouts)
                .where(match_model(cluster_layouts, collection))
                .values(serves=cluster_layouts.c.id == tree_id)
            )

    def discard_layout(self, tree_id: str) -> None:
        """Deactivate the layout and delete its tree, which makes it obsolete and triggers a rebuild."""
        with self._database.begin_write() as connection:
            connection.execute(
                update(cluster_layouts).where(cluster_layouts.c.id == tree_id).values(serves=False)
            )
            connection.execute(delete(trees).where(trees.c.id == tree_id))

    def list_obsolete_ids(self) -> set[tuple[str, str]]:
        """Return the collection id and id of each layout that is neither active nor of a latest tree."""
        is_in_use = exists().where(
            trees.c.collection == cluster_layouts.c.collection,
            trees.c.model == cluster_layouts.c.model,
            cluster_layouts.c.serves | (trees.c.id == cluster_layouts.c.id),
        )
        with self._database.connect() as connection:
            return set(connection.execute(select(*cluster_layouts.c["collection", "id"]).where(~is_in_use)))

    def delete(self, tree_id: str) -> None:
        with self._database.begin_write() as connection:
            connection.execute(delete(cluster_layouts).where(cluster_layouts.c.id == tree_id))
