"""Snapshot files of built indexes, which avoid a rebuild after a restart.

The files are a cache. Each is a zip archive, whose checksums detect corruption, and is named after its
collection and tree, so that a snapshot of another database or an older tree is never loaded.
"""

import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from zipfile import ZipFile

import faiss
import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from segsearch.core import serialisation
from segsearch.core.region_vectors import UNIVERSAL_CONCEPTS, WHOLE_IMAGE_KEY, RegionVectors
from segsearch.core.vectors import Combination, Vectors, intersect_keys
from segsearch.db.database import set_statement_timeout
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.db.repositories.trees import assign_new_tree_id
from segsearch.index.base import to_bitmap
from segsearch.index.builder import build_collection_tree
from segsearch.index.faiss_index import FaissIndex
from segsearch.index.faiss_partitions import SubNodes, build_sub_nodes
from segsearch.tree.sub_nodes import compute_universal_centroids
from segsearch.tree.types import Tree

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Increment when the file layout or the distance changes, so that older files are ignored."""
SNAPSHOT_PATTERN = "*.segsearch-index*"
"""Matches complete and partly written snapshots."""


@dataclass(frozen=True)
class _SnapshotHeader:
    version: int
    version_token: str
    tree: Tree
    taught: dict[str, int]
    pool_indexes: dict[str, int]
    """The index of each concept's vector pool."""


@dataclass(frozen=True)
class _SerialisedNode:
    concepts: Combination
    centroids: Vectors
    means: Vectors
    constant_axes: Vectors
    indexes: list[NDArray[np.uint8]]


class SnapshotStore:
    """The `IndexStore` of FAISS indexes."""

    def __init__(self, repositories: Repositories, directory: Path) -> None:
        self._repositories = repositories
        self._directory = directory

    @set_statement_timeout()
    def build_index(self, collection: Collection, *, keep_tree: bool = False) -> Collection:
        trees = self._repositories.trees
        with self._create_build_lock(collection.id):
            tree = trees.get(collection) if keep_tree else None
            if keep_tree and (tree is None or self.load_index(collection)):
                return collection
            regions_by_concept = self._repositories.analyses.get_changes(collection, after_version=0).added
            if tree is None:
                main_vectors = {c: regions.get_main_vectors() for c, regions in regions_by_concept.items()}
                tree = build_collection_tree(self._repositories, collection, main_vectors)
                collection = assign_new_tree_id(collection)
            # Write the snapshot first, so that a crash never leaves a stored tree without one.
            self._save_index(collection, tree, regions_by_concept)
            if not keep_tree:
                trees.put(collection, tree)
            self._delete_stale_files(collection.id)
        return collection

    def load_index(self, collection: Collection) -> FaissIndex | None:
        """Return the index for `collection.tree`, or None if its file is missing, corrupt or invalid."""
        path = self._get_snapshot_path(collection)
        if not path.exists():
            return None
        try:
            built_time = path.stat().st_mtime
            with ZipFile(path) as archive:
                header = serialisation.decode(archive.read("header"), _SnapshotHeader)
                pools = {n: np.load(archive.open(f"pools/{n}")) for n in set(header.pool_indexes.values())}
                regions_by_concept = {
                    concept: replace(
                        serialisation.decode(archive.read(f"regions/{n}"), RegionVectors), pool=pools[pool]
                    )
                    for n, (concept, pool) in enumerate(header.pool_indexes.items())
                }
                nodes = [
                    _decode_sub_nodes(archive.read(name))
                    for name in archive.namelist()
                    if name.startswith("nodes/")
                ]
        except MemoryError:
            raise
        except Exception as error:  # Corruption raises many different exception types.
            log.warning("Index file %s is corrupt (%s) and will be rebuilt.", path.name, error)
            return None
        if not self._repositories.history.is_ancestor(collection, header.version, header.version_token):
            log.warning("Index file %s has changes that the database lost, and will be rebuilt.", path.name)
            return None
        indexed_keys = {concept: to_bitmap(regions.keys) for concept, regions in regions_by_concept.items()}
        return FaissIndex(
            version=header.version,
            version_token=header.version_token,
            built_version=header.version,
            built_image_count=len(indexed_keys.get(WHOLE_IMAGE_KEY, ())),
            tree_id=collection.tree,
            tree=header.tree,
            indexed_regions=regions_by_concept,
            nodes={node.concepts: node for node in nodes},
            indexed_keys=indexed_keys,
            keys_by_concept=indexed_keys,
            taught=header.taught,
            built_revisions=header.taught,
            built_time=built_time,
        )

    def create_empty_index(self, collection: Collection) -> FaissIndex:
        return FaissIndex(tree=self._repositories.trees.get(collection) if collection.tree else None)

    def delete_stale_indexes(self) -> None:
        file_names = {path.name for x in (SNAPSHOT_PATTERN, "*-lock") for path in self._directory.glob(x)}
        active_names = self._list_active_file_names() | {
            f"{collection.id}-lock" for collection in self._repositories.collections.list_all()
        }
        for collection_id in {name.partition("-")[0] for name in file_names - active_names}:
            with suppress(Timeout), (lock := self._create_build_lock(collection_id)).acquire(blocking=False):
                self._delete_stale_files(collection_id)
                if f"{collection_id}-lock" not in active_names:
                    with suppress(OSError):  # Windows cannot delete an open file.
                        Path(lock.lock_file).unlink()

    def start(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _save_index(
        self, collection: Collection, tree: Tree, regions_by_concept: Mapping[str, RegionVectors]
    ) -> None:
        path = self._get_snapshot_path(collection)
        temporary_path = path.with_name(f"{path.name}.part")
        with ZipFile(temporary_path, "w") as archive:
            pools = {id(regions.pool): regions.pool for regions in regions_by_concept.values()}
            pool_indexes = {
                concept: list(pools).index(id(regions.pool))
                for concept, regions in regions_by_concept.items()
            }
            archive.writestr(
                "header",
                serialisation.encode(
                    _SnapshotHeader(
                        collection.version, collection.version_token, tree, collection.taught, pool_indexes
                    )
                ),
            )
            for i, pool in enumerate(pools.values()):
                with archive.open(f"pools/{i}", "w", force_zip64=True) as member:
                    np.save(member, pool)
            for i, regions in enumerate(regions_by_concept.values()):
                archive.writestr(
                    f"regions/{i}", serialisation.encode(replace(regions, pool=regions.pool[:0]))
                )
            for i, node in enumerate(_iter_sub_nodes(tree, regions_by_concept)):
                indexes = [faiss.serialize_index(index) for index in node.indexes]
                serialised_node = _SerialisedNode(
                    node.concepts, node.centroids, node.means, node.constant_axes, indexes
                )
                archive.writestr(f"nodes/{i}", serialisation.encode(serialised_node))
        temporary_path.replace(path)

    def _create_build_lock(self, collection_id: str) -> FileLock:
        """Return the lock held during a build, so that processes that share the directory build only once."""
        return FileLock(self._directory / f"{collection_id}-lock")

    def _list_active_file_names(self) -> set[str]:
        return {_format_file_name(*ids) for ids in self._repositories.trees.list_ids()}

    def _delete_stale_files(self, collection_id: str) -> None:
        active_names = self._list_active_file_names()
        for path in self._directory.glob(f"{collection_id}-{SNAPSHOT_PATTERN}"):
            if path.name not in active_names:
                path.unlink(missing_ok=True)

    def _get_snapshot_path(self, collection: Collection) -> Path:
        return self._directory / _format_file_name(collection.id, collection.tree)


def _format_file_name(collection_id: str, tree_id: str | None) -> str:
    return f"{collection_id}-{tree_id}-{FORMAT_VERSION}.segsearch-index"


def adopt_snapshots(repositories: Repositories, directory: Path, other_directories: Iterable[Path]) -> None:
    """Move this database's snapshots from `other_directories` into `directory`.

    They would otherwise keep the vectors of deleted images forever. Files of format 1 do not name their
    collection and cannot be loaded, so they are deleted.
    """
    for other_directory in other_directories:
        collection_ids = {collection.id for collection in repositories.collections.list_all()}
        with suppress(FileNotFoundError):  # Another process is starting, and does the same.
            paths = list(other_directory.glob(SNAPSHOT_PATTERN))
            for path in paths:
                if path.name.count("-") == 2:
                    path.unlink()
                elif path.name.partition("-")[0] in collection_ids:
                    directory.mkdir(exist_ok=True)
                    path.replace(directory / path.name)
            if paths and not any(other_directory.glob(SNAPSHOT_PATTERN)):
                shutil.rmtree(other_directory)


def _iter_sub_nodes(tree: Tree, regions_by_concept: Mapping[str, RegionVectors]) -> Iterator[SubNodes]:
    for node in tree.nodes:
        has_concepts = regions_by_concept.keys() >= set(node.concepts)
        if len(node.centroids) and has_concepts and len(intersect_keys(regions_by_concept, node.concepts)):
            yield build_sub_nodes(regions_by_concept, node.concepts, node.centroids)
    for concept in regions_by_concept.keys() & UNIVERSAL_CONCEPTS:
        centroids = compute_universal_centroids(regions_by_concept[concept].get_all_vectors(), tree.shape)
        yield build_sub_nodes(regions_by_concept, (concept,), centroids)


def _decode_sub_nodes(data: bytes) -> SubNodes:
    node = serialisation.decode(data, _SerialisedNode)
    return SubNodes(
        node.concepts,
        node.centroids,
        node.means,
        node.constant_axes,
        list(map(faiss.deserialize_index, node.indexes)),
    )
