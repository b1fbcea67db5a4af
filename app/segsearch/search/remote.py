"""RPC client of the search service. Each `Search` method is a POST of its arguments as MessagePack."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypedDict, get_protocol_members, get_type_hints

import urllib3
from msgspec import DecodeError

from segsearch import logging_config
from segsearch.core import serialisation
from segsearch.errors import InvalidRequest, Unavailable, make_error_from_code
from segsearch.search.base import Search

CONNECT_TIMEOUT_SECONDS = 2
DEFAULT_TIMEOUT_SECONDS = 20
TIMEOUT_SECONDS_BY_METHOD = {"check_ready": 2, "rebuild_tree": 3600}
MAX_IDLE_CONNECTIONS = 256


@dataclass(frozen=True)
class RpcMethod:
    arguments_type: Any
    """A `TypedDict` of the method's parameters."""
    result_type: Any
    timeout_seconds: float

    @classmethod
    def from_name(cls, name: str) -> Self:
        hints = get_type_hints(getattr(Search, name))
        result_type = hints.pop("return")
        arguments_type = TypedDict(name, hints, total=False)  # type: ignore[misc]
        return cls(arguments_type, result_type, TIMEOUT_SECONDS_BY_METHOD.get(name, DEFAULT_TIMEOUT_SECONDS))


RPC_METHODS = {name: RpcMethod.from_name(name) for name in get_protocol_members(Search)}
"""The methods of both the client and the server, by name."""


def decode_message(data: bytes, message_type: Any) -> Any:
    try:
        return serialisation.decode(data, message_type)
    except DecodeError as error:
        raise Unavailable(f"The gateway and the search service run different releases: {error}.") from error


class RemoteSearch:
    """Implements `Search` by forwarding each of `RPC_METHODS` to the search service at `url`."""

    def __init__(self, url: str, token: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidRequest("SEGSEARCH_SEARCH_URL must start with http:// or https://.")
        self._pool = urllib3.connection_from_url(url, maxsize=MAX_IDLE_CONNECTIONS, retries=False)
        self._path_prefix = (urllib3.util.parse_url(url).path or "").rstrip("/")
        self._authorization = f"Bearer {token}"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in RPC_METHODS:
            raise AttributeError(name)
        return partial(self._call_method, name)

    def close(self) -> None:
        self._pool.close()

    def _call_method(self, name: str, /, *args: object, **kwargs: object) -> Any:
        method = RPC_METHODS[name]
        arguments = dict(zip(method.arguments_type.__annotations__, args, strict=False)) | kwargs
        try:
            response = self._pool.urlopen(
                "POST",
                f"{self._path_prefix}/{name}",
                serialisation.encode(arguments),
                {"Authorization": self._authorization, "X-Request-ID": logging_config.request_id.get() or ""},
                timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT_SECONDS, read=method.timeout_seconds),
            )
        except urllib3.exceptions.ReadTimeoutError as error:
            raise Unavailable(f"The search service did not respond in {method.timeout_seconds} s.") from error
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(f"Connection to the search service failed ({type(error).__name__}).") from error
        if response.status == 200:
            return decode_message(response.data, method.result_type)
        if response.status == 401:
            raise Unavailable("SEGSEARCH_SERVICE_TOKEN differs between the gateway and the search service.")
        if response.headers.get("content-type") != "application/problem+json":
            raise Unavailable(f"SEGSEARCH_SEARCH_URL returned HTTP {response.status}.")
        problem = response.json()
        raise make_error_from_code(problem["code"], problem["detail"])
