"""A deployment of Postgres, Redis Cluster and a search service. This process acts as the gateway."""

import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from sqlalchemy import insert

from benchmarks.scale.synthesis import insert_regions
from segsearch.bootstrap.database import open_repositories
from segsearch.bootstrap.embedded import create_local_inference, open_index_store
from segsearch.core import metadata, serialisation
from segsearch.core.region_vectors import WHOLE_IMAGE_KEY, RegionVectors
from segsearch.db import tables
from segsearch.db.repositories import Repositories
from segsearch.db.repositories.cluster_layouts import ClusterSyncState
from segsearch.db.repositories.collections import DEFAULT_COLLECTION
from segsearch.index.redis_cluster.vector_sets import IMAGE_KEY_MASK
from segsearch.search.remote import RemoteSearch
from segsearch.services.container import Services
from segsearch.services.sessions import MemorySessionStore
from segsearch.settings import Settings
from tests.support.cluster import Cluster
from tests.support.postgres import Postgres
from tests.support.processes import SEGSEARCH, find_free_port
from tests.support.services import ServiceProcess


@dataclass(frozen=True)
class RunningSearchService:
    process: ServiceProcess
    services: Services
    start_seconds: float

    def get_resident_mb(self) -> int:
        return round(psutil.Process(self.process.popen.pid).memory_info().rss / 1e6)

    def get_children_resident_mb(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return round(
                sum(c.memory_info().rss for c in psutil.Process(self.process.popen.pid).children()) / 1e6
            )
        return 0


@dataclass(frozen=True)
class ClusterDeployment:
    settings: Settings
    repositories: Repositories
    cluster: Cluster

    @contextmanager
    def open_search_service(self, *, clustered: bool) -> Iterator[RunningSearchService]:
        port, token, start_time = find_free_port(), secrets.token_hex(16), time.monotonic()
        variables = {
            "SEGSEARCH_DATA": self.settings.data,
            "SEGSEARCH_DATABASE_URL": self.settings.database_url,
            "SEGSEARCH_CLUSTER_URL": self.cluster.url if clustered else "",
            "SEGSEARCH_SERVICE_TOKEN": token,
        }
        log = self.settings.data / f"search-{port}.log"
        process = ServiceProcess([SEGSEARCH, "search-service", "--port", port], variables, log, port).start()
        try:
            process.wait_until(process.is_ready)
            with closing(RemoteSearch(process.url, token)) as search:
                sessions = MemorySessionStore(self.settings.max_sessions, self.settings.session_seconds)
                services = Services(
                    self.settings, self.repositories, create_local_inference(self.settings), sessions, search
                )
                yield RunningSearchService(process, services, time.monotonic() - start_time)
        finally:
            process.kill()

    def get_sync_state(self) -> ClusterSyncState | None:
        return self.repositories.cluster_layouts.get_active_state(
            self.repositories.collections.get(DEFAULT_COLLECTION), None
        )

    def build_cluster_index(self) -> dict[str, float]:
        """Start a search service, which builds the missing index, and return the build's metrics."""
        with self.open_search_service(clustered=True) as service:
            start_time, service_mb, builder_mb = time.monotonic(), [], []

            def poll_sync_state() -> ClusterSyncState | None:
                service_mb.append(service.get_resident_mb())
                builder_mb.append(service.get_children_resident_mb())
                return self.get_sync_state()

            sync_state = service.process.wait_until(poll_sync_state)
        return {
            "build_seconds": round(time.monotonic() - start_time),
            "resident_mb_while_building": max(service_mb),
            "builder_peak_mb": max(builder_mb),
            "nodes": len(sync_state.layout.sub_node_ranges),
            "sub_nodes": len(sync_state.sub_node_versions),
            "tree_mb": round(len(serialisation.encode(sync_state.layout)) / 1e6, 1),
            "rows": sum(len(keys) for keys in self.iter_sub_node_keys(sync_state)),
        }

    def build_faiss_index(self) -> None:
        with open_index_store(self.settings, self.repositories) as index_store:
            index_store.build_index(self.repositories.collections.get(DEFAULT_COLLECTION), keep_tree=True)

    def iter_sub_node_keys(self, sync_state: ClusterSyncState) -> Iterator[list[int]]:
        """Yield the image keys of each sub-node's entries, read directly from the primaries."""
        node_by_key = {
            key: node for node in self.cluster.primaries for key in node.client.scan_iter(count=1000)
        }
        for sub_node_index in range(len(sync_state.sub_node_versions)):
            key = f"segsearch:sub-node:{sync_state.layout.id}:{sub_node_index}".encode()
            elements = node_by_key[key].client.vset().vrange(key, "(0", "+", -1) if key in node_by_key else []
            yield [int(name) & IMAGE_KEY_MASK for name in elements]

    def get_database_bytes(self) -> int:
        with self.repositories.database.connect() as connection:
            return connection.exec_driver_sql("SELECT pg_database_size(current_database())").scalar_one()

    def get_shard_bytes(self) -> list[int]:
        return [node.get_info("used_memory_dataset") for node in self.cluster.primaries]

    def get_largest_shard_fraction(self) -> float:
        sizes = self.get_shard_bytes()
        return round(max(sizes) / sum(sizes), 3)

    def get_scan_stats(self) -> tuple[int, int]:
        """Return the cumulative VSIM call count, and the microseconds spent in the calling scripts."""
        stats = [node.client.info("commandstats") for node in self.cluster.primaries]
        return (
            sum(node_stats.get("cmdstat_VSIM", {}).get("calls", 0) for node_stats in stats),
            sum(node_stats["cmdstat_eval"]["usec"] for node_stats in stats),
        )


@contextmanager
def open_deployment(
    directory: Path, regions_by_concept: dict[str, RegionVectors]
) -> Iterator[ClusterDeployment]:
    """Start Postgres and a cluster, and store the regions. Metadata `number` is each image's key."""
    with Postgres(directory) as postgres, Cluster(directory / "cluster") as cluster:
        settings = Settings.model_construct(data=directory, database_url=postgres.create_database())
        with open_repositories(settings) as repositories:
            insert_regions(repositories, regions_by_concept)
            collection = repositories.collections.get(DEFAULT_COLLECTION)
            rows = [
                {"collection": collection.id, "key": key, "name": name, "value": value}
                for key in regions_by_concept[WHOLE_IMAGE_KEY].keys.tolist()
                for name, value in metadata.extract_attributes({"number": key})
            ]
            with repositories.database.begin_write() as connection:
                connection.execute(insert(tables.attributes), rows)
            with repositories.database.connect() as connection:
                connection.exec_driver_sql("VACUUM ANALYZE")
            yield ClusterDeployment(settings, repositories, cluster)
