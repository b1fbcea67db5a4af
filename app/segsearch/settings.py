"""Settings, read from environment variables: `session_seconds` is `SEGSEARCH_SESSION_SECONDS`.

The docstrings of the fields are the reference in docs/settings.md.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlsplit

from platformdirs import user_data_path
from pydantic import BeforeValidator, Field, PositiveInt, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from segsearch.core.ids import MAX_ID_LENGTH
from segsearch.errors import InvalidRequest

Device = Literal["cpu", "cuda"]
Secret = Annotated[str | None, Field(repr=False)]
"""A password, a token, or a URL that can contain one."""


def _split_origins(value: object) -> object:
    return (
        [origin.rstrip("/") for origin in value.replace(",", " ").split()]
        if isinstance(value, str)
        else value
    )


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SEGSEARCH_",
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
    )

    data: Path = Field(default_factory=lambda: user_data_path("segsearch"))
    """The data directory: the SQLite database and the index cache. Defaults to the user data directory."""
    database_password: Secret = None
    """The password for `SEGSEARCH_DATABASE_URL`, so that the URL need not be a secret."""
    database_url: Secret = None
    """A `postgresql://` URL to use instead of SQLite. The data directory then holds only the index cache."""

    model: str | None = None
    """A built-in model or a model directory. Defaults to the model of the stored images."""
    weights: Path | None = None
    """A directory with the pretrained weights, for a machine that cannot reach huggingface.co."""
    device: Device = "cpu"
    """Where the model runs: `cpu` or `cuda`."""
    cores: PositiveInt = Field(default_factory=lambda: os.process_cpu_count() or 1)
    """The number of cores that decode and analyse images. Defaults to all."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback address needs an API key."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on. 0 selects a free port."""
    cors_origins: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_origins)] = ()
    """The origins whose pages may call the API, separated by commas."""
    log_format: Literal["text", "json"] | None = None
    """`text` or `json`. Defaults to `text` for `serve` and `init`, and to `json` for the other services."""

    url: Secret = None
    """The URL of a running service, which commands then use instead of the data directory."""
    api_key: Secret = None
    """The API key for `SEGSEARCH_URL`."""
    collection: str = "default"
    """The collection that commands use."""
    retry_seconds: float = Field(default=90, ge=0)
    """How long the client retries a request while the service is unreachable or overloaded."""

    redis_password: Secret = None
    """The password for `SEGSEARCH_REDIS_URL`, and for `SEGSEARCH_CLUSTER_URL` unless that has its own."""
    redis_url: Secret = None
    """The Redis server for the job queues, sessions and rate limits of gateways and workers."""
    cluster_url: Secret = None
    """A node of the Redis Cluster that stores the sub-nodes. By default they are in memory, in FAISS."""
    search_url: Secret = None
    """The URL at which a gateway reaches the search service."""
    service_token: Secret = None
    """The shared secret with which gateways authenticate to the search service."""
    max_queue: PositiveInt = 512
    """The maximum number of images in each of the two job queues (queries and adds). Past it: 503."""
    job_seconds: PositiveInt = 25
    """The timeout for a worker's reply. Past it: 503."""
    worker_batch: PositiveInt | None = None
    """Images per worker batch. Defaults to 32 on a GPU, and to 1 on the CPU, where more gain nothing."""

    max_file_bytes: PositiveInt = 50_000_000
    """The maximum size of an image file. Past it: 413, before the body is read."""
    max_batch_bytes: PositiveInt = 1_000_000_000
    """The maximum body size of `POST /images/batch`. Past it: 413."""
    max_jpeg_pixels: PositiveInt = 250_000_000
    """The maximum pixel count of a JPEG or a tiled HEIC, which need little memory. Past it: 413."""
    max_pixels: PositiveInt = 100_000_000
    """The maximum pixel count of the other formats. Past it: 413, from the file's header."""
    max_batch: PositiveInt = 128
    """The maximum number of files in a batch, and of examples in one request. Past it: 422."""
    max_page: PositiveInt = 250
    """The maximum `limit` of a page. Past it: 422."""
    max_depth: PositiveInt = 1000
    """The maximum number of results of one search, over all its pages."""
    max_id_length: int = Field(default=512, ge=1, le=MAX_ID_LENGTH)
    """The maximum length of a new image id, in characters, up to 640. Past it: 422."""
    max_metadata_bytes: PositiveInt = 16_000
    """The maximum size of an image's metadata as JSON. Past it: 422."""
    max_sessions: PositiveInt = 10_000
    """The maximum number of query sessions. Past it, the oldest expire."""
    session_seconds: PositiveInt = 1800
    """The lifetime of a query session."""
    link_seconds: PositiveInt = 3600
    """The minimum lifetime of a signed thumbnail URL. The maximum is twice this value."""
    max_in_flight: PositiveInt = 64
    """The concurrency limit of each request class: adds, queries, thumbnails and all others. Past it: 503."""

    @field_validator("database_url", "redis_url", "cluster_url")
    @classmethod
    def _insert_password(cls, url: str | None, info: ValidationInfo) -> str | None:
        server = "database" if info.field_name == "database_url" else "redis"
        password = info.data.get(f"{server}_password")
        if not (url and password):
            return url
        parts = urlsplit(url)
        if info.field_name == "cluster_url" and parts.password:
            return url
        credentials = f"{parts.username or ''}:{quote(password, safe='')}"
        return parts._replace(netloc=f"{credentials}@{parts.netloc.rpartition('@')[2]}").geturl()

    def resolve_page_limit(self, limit: int | None, default: int) -> int:
        """Return `limit`, which must not exceed `max_page`, or else `default` reduced to `max_page`."""
        if limit is not None and not 1 <= limit <= self.max_page:
            raise InvalidRequest(
                f"limit must be 1 to {self.max_page}, not {limit}. Use next_cursor for more."
            )
        return limit or min(default, self.max_page)

    def get_required(self, name: Literal["database_url", "redis_url", "search_url", "service_token"]) -> str:
        value: str | None = getattr(self, name)
        if value is None:
            raise InvalidRequest(f"This command requires SEGSEARCH_{name.upper()}.")
        return value


def load_settings(overrides: Mapping[str, Any], option_prefix: str = "") -> Settings:
    """Load the settings from `overrides`, the environment, and the files in SEGSEARCH_SECRETS."""
    try:
        return Settings(**overrides, _secrets_dir=os.environ.get("SEGSEARCH_SECRETS") or None)
    except ValidationError as error:
        name, message = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        setting_name = option_prefix + name if name in overrides else f"SEGSEARCH_{name.upper()}"
        raise InvalidRequest(f"{setting_name}: {message}.") from None
