"""Arrays on their way between a trainer and an env."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray


def convert(given: NDArray[Any], dtype: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The array in `dtype`, and which values survived: floats may be rounded, but stay finite."""
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    kept = np.isfinite(array) == np.isfinite(given) if array.dtype.kind == "f" else array == given
    return array, kept


def read_table(packed: bytes | bytearray) -> list[NDArray[Any]]:
    """An env's table, from a msgpack list of (dtype, shape, bytes)."""
    arrays = msgspec.msgpack.decode(packed)
    return [np.frombuffer(raw, dtype).reshape(shape).copy() for dtype, shape, raw in arrays]
