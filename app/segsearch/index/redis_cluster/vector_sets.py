"""Sub-nodes stored as vector sets in Redis Cluster, which shards, replicates and migrates them.

A failover can lose a Redis key or its latest writes. Each key therefore stores, on a sentinel element, the
version up to which it is complete, and one Lua script checks that version and then reads or writes. A read
never returns partial data, and a write never hides a gap.

Vector sets support only cosine similarity. An entry's row therefore contains its weighted vectors, its
confidence penalty, and padding that gives all rows the same norm. Its cosine with a query's row then
decreases monotonically with the region distance.
"""

import threading
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from redis import RedisCluster, RedisError
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from segsearch.core.region_vectors import NodeEntries, QuantisedVector
from segsearch.core.vectors import Keys, Vectors, l2_normalise
from segsearch.db.repositories.cluster_layouts import ClusterSyncState, SubNodeVersions
from segsearch.errors import InvalidRequest, Unavailable
from segsearch.index.distance import CONFIDENCE_PENALTY, compute_confidence_weights

SOCKET_TIMEOUT_SECONDS = 3
PIPELINE_BATCH_SIZE = 256
IMAGE_KEY_MASK = 2**32 - 1

# Redis quantises a row to 8 bits relative to its largest value, so the two large scalars are distributed over
# many dimensions. The distribution is uneven so that rounding errors cancel.
_SCALAR_BASIS = l2_normalise(np.linspace(1, 2, 32, dtype=np.float32))
_SQUARED_NORM = (1 + CONFIDENCE_PENALTY) ** 2 + CONFIDENCE_PENALTY**2

_CHECK_VERSION_SCRIPT = """
local key, min_version = KEYS[1], tonumber(ARGV[1])
local size, sentinel = redis.call('VCARD', key), cjson.decode(redis.call('VGETATTR', key, 0) or '{}')
local version = sentinel.size == size and sentinel.version or 0
local function set_version(new_version)
    redis.call('VSETATTR', key, 0, cjson.encode({version = new_version, size = redis.call('VCARD', key)}))
end
if version < min_version then return nil end
"""
_GET_VERSION_SCRIPT = _CHECK_VERSION_SCRIPT + "return version"
# TRUTH makes the search exhaustive. Sub-nodes are small enough for that, so their HNSW graphs use the
# cheapest settings.
_SEARCH_SCRIPT = (
    _CHECK_VERSION_SCRIPT
    + """
local neighbours = redis.call('VSIM', key, 'FP32', ARGV[2], 'COUNT', ARGV[3], 'WITHSCORES', 'TRUTH')
return {size, table.concat(neighbours, ' ')}
"""
)
_ADD_SCRIPT = (
    _CHECK_VERSION_SCRIPT
    + """
for n = 3, #ARGV, 2 do redis.call('VADD', key, 'FP32', ARGV[n + 1], ARGV[n], 'M', 4, 'EF', 1) end
set_version(math.max(version, tonumber(ARGV[2])))
return 1
"""
)
_REMOVE_SCRIPT = (
    _CHECK_VERSION_SCRIPT
    + """
for n = 2, #ARGV do redis.call('VREM', key, ARGV[n]) end
set_version(version)
return 1
"""
)


def encode_entries(entries: NodeEntries) -> Vectors:
    weights = compute_confidence_weights(entries.get_confidences()).T
    vectors = entries.get_vectors().swapaxes(0, 1) * weights[..., None]
    penalty = weights.mean(axis=0) - 1
    padding = np.sqrt(np.maximum(_SQUARED_NORM - (weights**2).mean(axis=0) - penalty**2, 0))
    return _assemble_rows(vectors, penalty, padding)


def create_empty_rows(centroids: Vectors) -> Vectors:
    """Return zero rows with the row width of the node that has `centroids`."""
    return np.zeros((0, centroids.shape[1] + 2 * len(_SCALAR_BASIS)), np.float32)


def encode_query(query_vectors: Sequence[QuantisedVector]) -> Vectors:
    return _assemble_rows(
        l2_normalise(np.array(query_vectors))[:, None], np.array([-1]), np.array([0])
    ).ravel()


def _assemble_rows(vectors: Vectors, penalty: np.ndarray, padding: np.ndarray) -> Vectors:
    column_blocks = (
        *(vectors / len(vectors) ** 0.5),
        np.outer(penalty, _SCALAR_BASIS),
        np.outer(padding, _SCALAR_BASIS),
    )
    return np.hstack(column_blocks, dtype="<f4")


def build_element_names(keys: Keys) -> Keys:
    """Return each image key with its entry index in the high 32 bits. `keys` must be sorted."""
    return keys | (np.arange(len(keys)) - keys.searchsorted(keys)) << 32


@dataclass(frozen=True, eq=False)
class EntryBatch:
    """All entries added to one sub-node between `after_version` and `until_version`."""

    sub_node_id: int
    after_version: int
    until_version: int
    names: Keys
    rows: Vectors


@dataclass(frozen=True, eq=False)
class Neighbours:
    keys: Keys
    similarities: NDArray[np.float32]
    """In descending order."""
    compared_count: int


class VectorSets:
    def __init__(self, url: str) -> None:
        try:
            parse_url(url)
        except ValueError as error:
            raise InvalidRequest(f"SEGSEARCH_CLUSTER_URL is not valid: {error}") from None
        self._url = url
        self.data_loss_detected = threading.Event()
        self._client: RedisCluster | None = None

    def find_nearest(
        self, sync_state: ClusterSyncState, sub_node_ids: Sequence[int], row: Vectors, count: int
    ) -> list[Neighbours]:
        query = row.tobytes()
        replies = self._execute_commands(
            (
                "EVAL",
                _SEARCH_SCRIPT,
                1,
                _format_redis_key(sync_state, n),
                int(sync_state.sub_node_versions[n]),
                query,
                count,
            )
            for n in sub_node_ids
        )
        results = [(np.fromstring(text, sep=" "), size) for size, text in replies]
        return [
            Neighbours(
                names_and_scores[::2].astype(np.int64) & IMAGE_KEY_MASK,
                names_and_scores[1::2].astype(np.float32),
                size,
            )
            for names_and_scores, size in results
        ]

    def add_entries(self, sync_state: ClusterSyncState, batches: Iterable[EntryBatch]) -> None:
        def build_command(batch: EntryBatch) -> tuple[object, ...]:
            sentinel = () if batch.after_version else (0, np.ones(batch.rows.shape[1], "<f4").tobytes())
            elements = chain.from_iterable(zip(batch.names.tolist(), map(bytes, batch.rows), strict=True))
            return (
                "EVAL",
                _ADD_SCRIPT,
                1,
                _format_redis_key(sync_state, batch.sub_node_id),
                batch.after_version,
                batch.until_version,
                *sentinel,
                *elements,
            )

        self._execute_commands(map(build_command, batches))

    def read_versions(self, sync_state: ClusterSyncState) -> SubNodeVersions:
        """Return the version that each sub-node currently has in Redis."""
        return np.array(
            self._execute_commands(
                ("EVAL", _GET_VERSION_SCRIPT, 1, key, 0) for key in _iter_redis_keys(sync_state)
            ),
            np.int64,
        )

    def remove_entries(self, sync_state: ClusterSyncState, sub_node_id: int, keys: Container[int]) -> None:
        """Remove the entries of the images in `keys` from one sub-node."""
        [names] = self._execute_commands(
            [("VRANGE", _format_redis_key(sync_state, sub_node_id), "-", "+", -1)]
        )
        if removed_names := [name for name in names if int(name) & IMAGE_KEY_MASK in keys]:
            self._execute_commands(
                [("EVAL", _REMOVE_SCRIPT, 1, _format_redis_key(sync_state, sub_node_id), 0, *removed_names)]
            )

    def delete_sub_nodes(self, sync_state: ClusterSyncState) -> None:
        keys = *_iter_redis_keys(sync_state), _format_history_key(sync_state)
        self._execute_commands(("UNLINK", key) for key in keys)

    def read_history(self, sync_state: ClusterSyncState) -> tuple[int, str]:
        """Return the latest collection version whose changes the sub-nodes may contain, and its token."""
        [entries] = self._execute_commands(
            [("ZRANGE", _format_history_key(sync_state), -1, -1, "WITHSCORES")]
        )
        return (int(entries[1]), entries[0].decode()) if entries else (0, "")

    def record_history(self, sync_state: ClusterSyncState, version: int, token: str) -> None:
        key = _format_history_key(sync_state)
        self._execute_commands([("ZADD", key, version, token), ("ZREMRANGEBYRANK", key, 0, -2)])

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _execute_commands(self, commands: Iterable[tuple[object, ...]]) -> list[Any]:
        replies = []
        try:
            for command_batch in batched(commands, PIPELINE_BATCH_SIZE, strict=False):
                # Connect lazily, so that a service can start while the cluster is down.
                self._client = self._client or _connect_cluster(self._url)
                pipeline = self._client.pipeline()
                for command in command_batch:
                    pipeline.execute_command(*command)
                replies += pipeline.execute()
        except (RedisError, RedisClusterException) as error:
            raise Unavailable(
                f"Redis Cluster is unavailable ({type(error).__name__}). Retry shortly."
            ) from error
        if None in replies:
            self.data_loss_detected.set()
            raise Unavailable("Redis Cluster has lost vectors, which are being restored. Retry shortly.")
        return replies


def _format_redis_key(sync_state: ClusterSyncState, sub_node_id: int) -> str:
    return f"segsearch:sub-node:{sync_state.layout.id}:{sub_node_id}"


def _format_history_key(sync_state: ClusterSyncState) -> str:
    return f"segsearch:history:{sync_state.layout.id}"


def _iter_redis_keys(sync_state: ClusterSyncState) -> Iterable[str]:
    return (
        _format_redis_key(sync_state, sub_node_id) for sub_node_id in range(len(sync_state.sub_node_versions))
    )


def _connect_cluster(url: str) -> RedisCluster:
    return RedisCluster.from_url(
        url,
        protocol=2,
        socket_timeout=SOCKET_TIMEOUT_SECONDS,
        socket_connect_timeout=SOCKET_TIMEOUT_SECONDS,
        retry=Retry(NoBackoff(), 0),
        max_connections=1000,
        # Keep using the available shards when others are down.
        require_full_coverage=False,
        # Keep the URL's host as a startup node, in case every node changes its address.
        dynamic_startup_nodes=False,
    )
