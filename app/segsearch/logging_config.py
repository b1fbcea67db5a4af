"""Logging configuration: text or JSON lines, with the id of the current request."""

import logging
from contextvars import ContextVar
from typing import Literal

from pythonjsonlogger.json import JsonFormatter

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def configure_logging(log_format: Literal["text", "json"]) -> None:
    """Configure the root logger. The text format omits successful requests."""
    handler = logging.StreamHandler()
    handler.addFilter(_add_request_id)
    if log_format == "json":
        field_names = {"levelname": "level", "name": "logger"}
        handler.setFormatter(
            JsonFormatter("%(levelname)s %(name)s %(message)s", rename_fields=field_names, timestamp=True)
        )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, format="%(message)s", force=True)
    for package in "segsearch", "segsearch_workers":
        logging.getLogger(package).setLevel(logging.INFO)
    request_level = logging.INFO if log_format == "json" else logging.WARNING
    logging.getLogger("segsearch.requests").setLevel(request_level)


def _add_request_id(record: logging.LogRecord) -> bool:
    if current_id := request_id.get():
        record.request_id = current_id
    return True
