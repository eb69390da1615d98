"""Plain data and NumPy arrays as msgpack, for options and results. Decoding runs no code."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import msgpack

from envserver.protocol.errors import InvalidRequest

_ARRAY, _SCALAR, _TUPLE = 1, 2, 3
_MAX_TUPLE_DEPTH = 16
_EXACT: dict[type, Callable[[Any], object]] = {int: int, float: float, str: str.__str__, list: list}


def pack(value: object, what: str = "the value") -> bytes:
    """Encode `value`, or say why `what` cannot travel."""
    try:
        return _pack(value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(
            f"{what} cannot be sent ({error}); use numbers, strings, arrays, lists and dicts"
        ) from None


def unpack(data: bytes) -> Any:
    """The inverse of `pack`."""
    try:
        return _unpack(data, 0)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"a value is not well-formed msgpack: {error}") from None


def _pack(value: object) -> bytes:
    return bytes(msgpack.packb(value, default=_extend, strict_types=True))


def _extend(value: Any) -> object:
    np = sys.modules.get("numpy")
    if np and isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        code = _ARRAY if isinstance(value, np.ndarray) else _SCALAR
        return msgpack.ExtType(code, _pack([value.dtype.str, list(value.shape), value.tobytes()]))
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, _pack(list(value)))
    if isinstance(value, Mapping):
        return dict(value)
    for base, exact in _EXACT.items():
        if isinstance(value, base) and type(value) is not base:  # Such as an enum.
            return exact(value)
    raise TypeError(f"it holds {value!r:.60}")


def _unpack(data: bytes, depth: int) -> Any:
    def restore(code: int, body: bytes) -> object:
        if code not in (_ARRAY, _SCALAR, _TUPLE) or depth > _MAX_TUPLE_DEPTH:
            raise ValueError("an extension is unknown or nested too deeply")
        parts = _unpack(body, depth + 1)
        if code == _TUPLE:
            return tuple(parts)
        import numpy as np

        dtype, shape, raw = parts
        array = np.frombuffer(raw, str(dtype)).reshape(shape).copy()
        return array if code == _ARRAY else array[()]

    return msgpack.unpackb(data, ext_hook=restore, strict_map_key=False)
