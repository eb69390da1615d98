"""Plain data and NumPy arrays as msgpack, for options, infos and results.

Decoding runs no code, unless the caller says that the other side is its own (`trusted`). Only
then does any other object travel, as a pickle.
"""

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgpack
import msgspec

from envserver.protocol.errors import InvalidRequest

_ARRAY, _SCALAR, _TUPLE, _LONG, _PICKLE, _UNSENT, _GRAPH = range(1, 8)
_MAX_TUPLE_DEPTH = 16
_EXACT: dict[type, Callable[[Any], object]] = {int: int, float: float, str: str.__str__, list: list}


@dataclass(frozen=True)
class Unsent:
    """Stands where an object was that could not travel."""

    type_name: str

    def __bool__(self) -> bool:
        raise TypeError(f"this {self.type_name} stayed on the server, which sends only plain data")


def pack(
    value: object, what: str = "the value", *, trusted: bool = False, lenient: bool = False
) -> bytes:
    """Encode `value`, or say why `what` cannot travel. If `lenient`, such a part becomes Unsent."""

    def encode(part: object) -> bytes:
        return bytes(msgpack.packb(part, default=extend, strict_types=True))

    def extend(part: Any) -> object:
        np = sys.modules.get("numpy")
        if np and isinstance(part, np.ndarray | np.generic) and _is_plain_array(part):
            code = _ARRAY if isinstance(part, np.ndarray) else _SCALAR
            return msgpack.ExtType(code, encode([part.dtype.str, list(part.shape), part.tobytes()]))
        if type(part) is int:  # Past 64 bits, as a NumPy generator's seed is.
            return msgpack.ExtType(_LONG, b"%x" % part)
        if type(part) is getattr(sys.modules.get("gymnasium.spaces"), "GraphInstance", None):
            return msgpack.ExtType(_GRAPH, encode(list(part)))
        if trusted and type(part) is not tuple:
            from envserver.protocol import pickles

            with contextlib.suppress(Exception):
                return msgpack.ExtType(_PICKLE, pickles.dumps(part))
        if isinstance(part, tuple):
            return msgpack.ExtType(_TUPLE, encode(list(part)))
        if isinstance(part, Mapping) and not hasattr(part, "sample"):  # A Dict space is no dict.
            return dict(part)
        for base, exact in _EXACT.items():
            if isinstance(part, base):  # Such as an enum.
                return exact(part)
        if lenient:
            return _unsent(part)
        raise TypeError(f"it holds {part!r:.60}")

    try:
        return encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        if lenient:
            return encode(_unsent(value))
        raise InvalidRequest(
            f"{what} cannot be sent ({error}); use numbers, strings, arrays, lists and dicts"
        ) from None


def unpack(data: bytes, *, trusted: bool = False) -> Any:
    """The inverse of `pack`."""
    try:
        return _unpack(data, 0, trusted)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"a value is not well-formed msgpack: {error}") from None


def entries(data: bytes) -> dict[Any, msgspec.Raw]:
    """A packed dict, with its values not decoded."""
    try:
        return msgspec.msgpack.decode(data, type=dict[Any, msgspec.Raw])
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"the options are not a well-formed dict: {error}") from None


def without(data: bytes, key: str) -> bytes:
    """A packed dict, less one key."""
    kept = entries(data)
    kept.pop(key, None)
    return msgspec.msgpack.encode(kept)


def _is_plain_array(array: Any) -> bool:
    return array.dtype.kind in "biufcSU" and array.itemsize and not hasattr(array, "mask")


def _unsent(value: object) -> object:
    return msgpack.ExtType(_UNSENT, type(value).__qualname__.encode())


def _unpack(data: bytes, depth: int, trusted: bool) -> Any:
    def restore(code: int, body: bytes) -> object:
        if code == _PICKLE and trusted:
            from envserver.protocol import pickles

            return pickles.loads(body)
        if code == _LONG:
            return int(body, 16)
        if code == _UNSENT:
            return Unsent(body.decode())
        if code not in (_ARRAY, _SCALAR, _TUPLE, _GRAPH) or depth > _MAX_TUPLE_DEPTH:
            raise ValueError("an extension is unknown or nested too deeply")
        parts = _unpack(body, depth + 1, trusted)
        if code == _TUPLE:
            return tuple(parts)
        if code == _GRAPH:
            from gymnasium.spaces import GraphInstance

            return GraphInstance(*parts)
        import numpy as np

        dtype, shape, raw = parts
        array = np.frombuffer(raw, str(dtype)).reshape(shape).copy()
        return array if code == _ARRAY else array[()]

    return msgpack.unpackb(data, ext_hook=restore, strict_map_key=False)
