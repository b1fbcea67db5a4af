"""Index builds in a subprocess, which shares no GIL with queries and releases all its memory on exit."""

import logging
import os
import subprocess
import sys
from pathlib import Path

from segsearch.core import serialisation
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.collections import Collection
from segsearch.errors import Unavailable
from segsearch.index.base import IndexStore
from segsearch.index.snapshots import SnapshotStore

log = logging.getLogger(__name__)


def create_index_store(repositories: Repositories, location: str) -> IndexStore:
    """Create the store at `location`, which is a Redis Cluster URL or an absolute directory path."""
    if Path(location).is_absolute():
        return SnapshotStore(repositories, Path(location))
    # Imported lazily, so that the default deployment does not load the Redis client.
    from segsearch.index.redis_cluster.store import ClusterIndexStore

    return ClusterIndexStore(repositories, location)


class SubprocessBuilder:
    """An `IndexBuilder` that runs this module, at a lower CPU priority."""

    def __init__(self, database_url: str, store_location: str) -> None:
        self._locations = database_url, store_location
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._is_closed = False

    def build_index(self, collection: Collection, *, keep_tree: bool = False) -> None:
        # Pass the job on stdin, so that other users of the machine cannot read the database password.
        job = serialisation.encode((*self._locations, collection, keep_tree))
        command = [sys.executable, "-P", "-m", __name__]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            self._processes.add(process)
            if self._is_closed:
                process.kill()
            _, stderr = process.communicate(job)
            self._processes.discard(process)
        if process.returncode:
            if not self._is_closed:
                log.error("The index builder exited with status %d. %s", process.returncode, stderr.decode())
            raise Unavailable(
                "The rebuild failed, and the previous tree is still active. The log has the cause."
            )

    def close(self) -> None:
        self._is_closed = True
        for process in list(self._processes):
            process.kill()


def main() -> None:
    if hasattr(os, "nice"):
        os.nice(5)
    database_url, location, collection, keep_tree = serialisation.decode(
        sys.stdin.buffer.read(), tuple[str, str, Collection, bool]
    )
    create_index_store(Repositories(database_url), location).build_index(collection, keep_tree=keep_tree)


if __name__ == "__main__":
    main()
