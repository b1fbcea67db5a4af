"""Find images by the things in them. `connect` returns a client for a data directory or a URL."""

from segsearch import schemas
from segsearch.client import connect
from segsearch.client.base import Client
from segsearch.client.results import QuerySession, ResultPage
from segsearch.errors import (
    Conflict,
    Forbidden,
    InternalError,
    InvalidRequest,
    ModelMismatch,
    ModelUnavailable,
    NotAPhoto,
    NotFound,
    RateLimited,
    RequestTimeout,
    SegsearchError,
    TooLarge,
    Unauthorized,
    Unavailable,
    UnknownConcept,
    UnreadablePhoto,
)

__all__ = [
    "Client",
    "Conflict",
    "Forbidden",
    "InternalError",
    "InvalidRequest",
    "ModelMismatch",
    "ModelUnavailable",
    "NotAPhoto",
    "NotFound",
    "QuerySession",
    "RateLimited",
    "RequestTimeout",
    "ResultPage",
    "SegsearchError",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "UnknownConcept",
    "UnreadablePhoto",
    "connect",
    "schemas",
]
