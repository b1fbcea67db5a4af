"""Errors that a user can cause or must act on. Messages state the cause and the fix."""

from typing import ClassVar


class SegsearchError(Exception):
    """Base error, reported as a problem document over HTTP and as one line by the CLI."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal_error"


class InternalError(SegsearchError):
    """Unexpected server error. Search the server log for the X-Request-ID to find the cause."""


class InvalidRequest(SegsearchError):
    """A parameter is missing, malformed or out of range."""

    status = 422
    code = "invalid_request"


class UnknownConcept(InvalidRequest):
    """The concept name is not in the model's vocabulary."""

    code = "unknown_concept"


class UnreadablePhoto(SegsearchError):
    """The file is empty, corrupt or truncated."""

    status = 422
    code = "unreadable_photo"


class NotAPhoto(UnreadablePhoto):
    """The file is not in a supported image format."""

    code = "not_a_photo"


class TooLarge(SegsearchError):
    """The request exceeds the byte limit, or the image exceeds the pixel limit."""

    status = 413
    code = "too_large"


class RequestTimeout(SegsearchError):
    """Reading the request body timed out."""

    status = 408
    code = "request_timeout"


class ModelUnavailable(SegsearchError):
    """The model cannot be found, downloaded, verified or run on the selected device."""

    status = 503
    code = "model_unavailable"


class NotFound(SegsearchError):
    """The image, collection, session or path does not exist."""

    status = 404
    code = "not_found"


class Conflict(SegsearchError):
    """The id or name is already in use."""

    status = 409
    code = "conflict"


class ModelMismatch(SegsearchError):
    """The stored vectors were computed by a different model."""

    status = 409
    code = "model_mismatch"


class Unauthorized(SegsearchError):
    """The API key is missing, unknown or revoked."""

    status = 401
    code = "unauthorized"


class Forbidden(SegsearchError):
    """The API key's scope or collection, or the request's host or origin, is not permitted."""

    status = 403
    code = "forbidden"


class RateLimited(SegsearchError):
    """The API key has exceeded its limit of requests per minute."""

    status = 429
    code = "rate_limited"

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unavailable(SegsearchError):
    """A component of the service is down or overloaded. The request is safe to retry."""

    status = 503
    code = "unavailable"


def make_error_from_code(code: str, message: str) -> SegsearchError:
    """Return the error whose class has `code`, as reported by another process."""
    error_types = [SegsearchError]
    for error_type in error_types:
        if error_type.code == code:
            return error_type(message)
        error_types += error_type.__subclasses__()
    return SegsearchError(message)
