"""MessagePack serialisation of dataclasses with arrays, for jobs, sessions, trees and index files."""

from typing import Any

import msgspec
import numpy as np


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_pack_array)


def decode[T](data: bytes, value_type: type[T]) -> T:
    """Decode `data` as `value_type`. Raise `msgspec.DecodeError` if it does not match that type."""
    return msgspec.msgpack.decode(data, type=value_type, dec_hook=_unpack_array)


def _pack_array(array: np.ndarray) -> object:
    return array.dtype.str, array.shape, array.ravel().data


def _unpack_array(_: type, packed: Any) -> np.ndarray:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)
