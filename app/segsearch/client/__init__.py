"""The public Python client, for a data directory or a running service."""

import re
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segsearch.client.base import Client

if TYPE_CHECKING:
    from segsearch.settings import Settings

__all__ = ["Client", "connect", "create_client"]


def connect(
    location: str | PathLike[str], *, api_key: str | None = None, collection: str = "default", **settings: Any
) -> Client:
    """Return a client for `collection` at `location`: an http(s) URL, or a data directory.

    A data directory is created if it does not exist. `settings` override the `SEGSEARCH_*` environment
    variables, as in `model="dinov2-small"` or `retry_seconds=10`. Variables that name another location or
    an API key are ignored.
    """
    from segsearch.settings import load_settings

    overrides: dict[str, Any] = {"url": None, "database_url": None, "cluster_url": None}
    # HOST:PORT is rejected as a URL without a scheme, and does not become a new directory.
    if isinstance(location, str) and re.search(r"://|^[\w.-]+:\d+/?$", location):
        overrides["url"] = location
    else:
        overrides["data"] = Path(location).expanduser()
    return create_client(load_settings(overrides | {"api_key": api_key, "collection": collection} | settings))


def create_client(settings: Settings) -> Client:
    # Imported lazily: a client for a URL must not load the database, the index or the model.
    if settings.url:
        from segsearch.client.http import HttpClient

        return HttpClient(settings)
    from segsearch.client.local import LocalClient

    return LocalClient(settings)
