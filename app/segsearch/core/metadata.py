"""Validation of image metadata, and the encoding that filters match against.

Each value is encoded as a one-byte type prefix and order-preserving bytes. One index therefore supports
equality and range filters on any type, with the same results on SQLite and Postgres.
"""

import hashlib
import json
import math
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from segsearch.errors import InvalidRequest

Metadata = dict[str, Any]
Scalar = str | int | float | bool | None

MAX_NESTING_DEPTH = 16
MAX_FILTER_FIELDS = 32
MAX_FILTER_VALUES = 10_000
MAX_INDEXED_BYTES = 512
CONSTANT_PREFIX, NUMBER_PREFIX, STRING_PREFIX = b"c", b"n", b"s"


@dataclass(frozen=True)
class Condition:
    """Matches a field whose value is in `choices` or, if `choices` is None, in [`low`, `high`)."""

    name: bytes
    choices: tuple[bytes, ...] | None = None
    low: bytes = b""
    high: bytes = b""


def check_metadata(metadata: Metadata, max_bytes: float = math.inf) -> None:
    """Raise `InvalidRequest` if `metadata` exceeds `max_bytes` or is invalid in JSON or Postgres."""
    if not isinstance(metadata, dict):
        raise InvalidRequest(f"metadata must be a JSON object, not {type(metadata).__name__}.")
    extract_attributes(metadata)
    size = len(json.dumps(metadata, ensure_ascii=False, separators=(",", ":")).encode())
    if size > max_bytes:
        raise InvalidRequest(f"metadata is {size:,} bytes as JSON, above the limit of {max_bytes:,}.")


def is_same_metadata(first: Metadata, second: Metadata) -> bool:
    """Compare as JSON, because 1 == True in Python but not in a filter."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def apply_merge_patch(metadata: Any, patch: Any) -> Any:
    """Apply a JSON Merge Patch (RFC 7396): objects merge, null removes a field, other values replace."""
    if not isinstance(patch, dict):
        return patch
    result = dict(metadata) if isinstance(metadata, dict) else {}
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = apply_merge_patch(result.get(name), value)
    return result


def extract_attributes(metadata: Metadata) -> set[tuple[bytes, bytes]]:
    """Return the encoded (name, value) pairs. `{"a": {"b": [1, 2]}}` has 1 and 2 under `a.b`."""
    return {(_encode_text(name), _encode_scalar(value)) for name, value in _iter_scalars(metadata, ())}


def get_field_strings(metadata: Metadata, name: str) -> list[str]:
    """Return the distinct strings in the field `name`, a dotted path as in a filter."""
    values = (value for path, value in _iter_scalars(metadata, ()) if path == name and isinstance(value, str))
    return list(dict.fromkeys(values))


def parse_filter(metadata_filter: Mapping[str, Any]) -> tuple[Condition, ...]:
    """Parse a filter, which maps each field to a value, a list of values, or bounds such as `{"gte": 3}`."""
    if len(metadata_filter) > MAX_FILTER_FIELDS:
        raise InvalidRequest(
            f"filter has {len(metadata_filter)} fields, above the limit of {MAX_FILTER_FIELDS}."
        )
    return tuple(_parse_condition(name, criterion) for name, criterion in metadata_filter.items())


def check_range_type(condition: Condition, has_matches: Callable[[Condition], bool]) -> None:
    """Raise `InvalidRequest` if `condition` is a range and its field holds only values of other types."""
    if condition.choices is not None:
        return
    conditions_by_type = {
        "numbers": _parse_condition("", {"gte": -sys.float_info.max}),
        "strings": _parse_condition("", {"gte": ""}),
        "booleans": _parse_condition("", [False, True]),
    }

    def has_type(type_name: str) -> bool:
        return has_matches(replace(conditions_by_type[type_name], name=condition.name))

    bound_type = "numbers" if condition.low.startswith(NUMBER_PREFIX) else "strings"
    if not has_type(bound_type) and (stored_types := " and ".join(filter(has_type, conditions_by_type))):
        raise InvalidRequest(
            f"The range on field {condition.name.decode(errors='replace')!r} compares {bound_type}, but the "
            f"field holds only {stored_types}."
        )


def _iter_scalars(value: Any, path: tuple[str, ...], depth: int = 0) -> Iterator[tuple[str, Scalar]]:
    if depth > MAX_NESTING_DEPTH:
        raise InvalidRequest(f"metadata is nested deeper than the limit of {MAX_NESTING_DEPTH} levels.")
    if isinstance(value, dict):
        for name, child in value.items():
            if not isinstance(name, str):
                raise InvalidRequest(f"metadata field name {name!r} must be a string.")
            _encode_text(name)
            yield from _iter_scalars(child, (*path, name), depth + 1)
    elif isinstance(value, list):
        for child in value:
            yield from _iter_scalars(child, path, depth + 1)
    elif value is None or isinstance(value, str | int | float):
        yield ".".join(path), value
    else:
        raise InvalidRequest(
            f"metadata field {'.'.join(path)!r} has the non-JSON type {type(value).__name__}."
        )


def _parse_condition(name: str, criterion: Any) -> Condition:
    if not isinstance(criterion, dict):
        choices = criterion if isinstance(criterion, list) else [criterion]
        if len(choices) > MAX_FILTER_VALUES or any(isinstance(choice, list | dict) for choice in choices):
            raise InvalidRequest(
                f"filter field {name!r} accepts at most {MAX_FILTER_VALUES:,} values, all scalar."
            )
        return Condition(_encode_text(name), tuple(map(_encode_scalar, choices)))

    types = {type(bound) for bound in criterion.values()}
    has_one_type = types <= {int, float} or types == {str}
    if not criterion or criterion.keys() - {"gt", "gte", "lt", "lte"} or not has_one_type:
        raise InvalidRequest(
            f"filter field {name!r} accepts gt, gte, lt and lte, with either numbers or strings. "
            "Address a nested field with dots, as in size.width."
        )
    # Appending a zero byte gives the next value in sort order, which turns gt into gte and lte into lt.
    bounds = {
        operator: _encode_scalar(bound) + b"\0" * (operator in ("gt", "lte"))
        for operator, bound in criterion.items()
    }
    type_start = STRING_PREFIX if types == {str} else NUMBER_PREFIX
    type_end = bytes([type_start[0] + 1])
    return Condition(
        _encode_text(name),
        low=max(bounds.get("gt", type_start), bounds.get("gte", type_start)),
        high=min(bounds.get("lt", type_end), bounds.get("lte", type_end)),
    )


def _encode_scalar(value: Scalar) -> bytes:
    if isinstance(value, str):
        return STRING_PREFIX + _encode_text(value)
    if value is None or isinstance(value, bool):
        return CONSTANT_PREFIX + json.dumps(value).encode()
    if not (abs(value) < 2**100 if isinstance(value, int) else math.isfinite(value)):
        raise InvalidRequest("A metadata or filter number is NaN, infinite or over 30 digits long.")
    # The rounding remainder distinguishes large integers, such as ids, that round to the same double.
    return NUMBER_PREFIX + _encode_double(float(value)) + _encode_double(int(value) - int(float(value)))


def _encode_double(number: float) -> bytes:
    bits = int.from_bytes(struct.pack(">d", number + 0.0))  # Adding zero turns -0.0 into 0.0.
    return (bits ^ (2**64 - 1 if number < 0 else 2**63)).to_bytes(8)


def _encode_text(text: str) -> bytes:
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in text):
        raise InvalidRequest("A metadata or filter string contains NUL or an unpaired surrogate.")
    data = text.encode()
    is_short = len(data) <= MAX_INDEXED_BYTES
    return data if is_short else data[:MAX_INDEXED_BYTES] + hashlib.sha256(data).digest()
