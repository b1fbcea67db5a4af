"""Detection of requests that came through a reverse proxy.

A default nginx adds no header and sets `Host` to the upstream address. Before 1.29.7 it uses HTTP/1.0.
Later versions send the same bytes as a direct client, so only the process at the other end differs.
"""

import io
import ipaddress
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from starlette.requests import Request

FORWARDING_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "cf-connecting-ip", "x-envoy-")
"""Prefixes of header names."""
PROXY_PROCESS_NAMES = (b"nginx", b"openresty", b"haproxy")
"""Proxies that add no forwarding header by default."""
PROC_DIRECTORY = Path("/proc")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_proxied(request: Request) -> bool:
    """Return whether `request` shows evidence of a proxy. It reads /proc, so call it in a thread."""
    names = request.headers.keys()
    if request.scope["http_version"] == "1.0" or any(name.startswith(FORWARDING_HEADERS) for name in names):
        return True
    if (PROC_DIRECTORY / "net/tcp").exists():
        client, server = request.scope["client"], request.scope["server"]
        return bool(server[1]) and is_loopback(client[0]) and _is_proxy_connection(client, server, id(client))
    # nginx sends these two headers first. So does Node's `fetch`, but only with HEAD, and `http.request`,
    # but without `User-Agent`.
    return (
        names[:2] == ["host", "connection"]
        and request.headers["connection"] == "close"
        and "user-agent" in names
        and request.method != "HEAD"
    )


@lru_cache(maxsize=1024)
def _is_proxy_connection(client: tuple[str, int], server: tuple[str, int], connection_id: int) -> bool:
    """Return whether a local proxy process owns the socket from `client` to `server`.

    `connection_id` is part of the cache key because ports are reused. The cache keeps `client` alive, and
    uvicorn creates that tuple once per connection, so its `id` is unique.
    """
    owners: set[str] = set()
    for pid in filter(str.isdigit, os.listdir(PROC_DIRECTORY)):  # noqa: PTH208
        # This runs for every process, and `pathlib` would double its cost. A process may have exited.
        with suppress(OSError), io.FileIO(f"{PROC_DIRECTORY}/{pid}/comm") as name_file:
            if name_file.read(16).startswith(PROXY_PROCESS_NAMES):
                owners.update(_iter_socket_owners(PROC_DIRECTORY / pid))
    if not owners:
        return False
    # Each table is read twice, because a read can skip rows while other sockets close.
    for table in 2 * sorted(PROC_DIRECTORY.glob("net/tcp*")):
        for row in table.read_text().splitlines():
            _, local, remote, *_, uid, _, inode = row.split()[:10]
            if (local[-4:], remote[-4:]) == (f"{client[1]:04X}", f"{server[1]:04X}") and inode != "0":
                return not owners.isdisjoint({f"socket:[{inode}]", f"uid:{uid}"})
    return True  # The peer has closed its socket, as nginx does when its client disconnects.


def _iter_socket_owners(process: Path) -> Iterator[str]:
    """Yield the targets of `process`'s file descriptors or, if they are hidden, its user."""
    try:
        for descriptor in (process / "fd").iterdir():
            with suppress(FileNotFoundError):
                yield descriptor.readlink().name
    except PermissionError:
        if uid := process.stat().st_uid:  # A root process is the master, which makes no connections.
            yield f"uid:{uid}"
