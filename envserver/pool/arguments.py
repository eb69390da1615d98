"""Checks on the plain arguments that users pass."""

import numbers
import operator
import sys
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest

_Choice = TypeVar("_Choice", bound=str)


def whole(name: str, value: Any, least: int, most: int = 2**60) -> int:
    """A Python or NumPy integer within bounds."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidRequest(f"{name} must be an integer, not {value!r:.60}")
    if value < least or int(value) > most:
        bound = f"at least {least}" if value < least else f"at most {most:,}"
        raise InvalidRequest(f"{name} must be {bound}, not {value}")
    return operator.index(value)


def seconds(name: str, value: Any) -> float:
    """A time limit; None means none."""
    if value is None:
        return float("inf")
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise InvalidRequest(f"{name} must be a number of seconds above 0, not {value!r:.60}")
    return float(value)


def choice(name: str, value: _Choice, choices: tuple[_Choice, ...]) -> _Choice:
    if not isinstance(value, str) or value not in choices:
        raise text.unknown(name, value, choices)
    return value


def numeric_array(name: str, value: object) -> NDArray[Any]:
    """Booleans, integers or floats, from anything that NumPy can read them from."""
    if hasattr(value, "mask") and np.ma.is_masked(value):  # Importing np.ma takes 0.1 s.
        raise InvalidRequest(f"{name} must have no masked entries")
    try:
        array = np.asarray(value)
        if array.dtype == object and all(isinstance(each, numbers.Real) for each in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InvalidRequest(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InvalidRequest(f"{name} must be real numbers, not {array.dtype}: {value!r:.60}")
    return array


def packed_ids(value: object, num_envs: int) -> bytes | None:
    """A sequence of env ids, as a call takes them. None means all."""
    match value:
        case None:
            return None
        case list([only]) if type(only) is int and 0 <= only < num_envs:  # Quicker than NumPy.
            return only.to_bytes(8, sys.byteorder)
    ids = numeric_array("env_ids", value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InvalidRequest(f"env_ids must be a sequence of integers, not {value!r:.60}")
    wide = ids.astype(np.int64)
    if np.count_nonzero(outside := wide.view(np.uint64) >= num_envs):
        raise InvalidRequest(f"there is no env {ids[outside][0]}; ids run from 0 to {num_envs - 1}")
    return wide.tobytes()


def flags(name: str, value: object, num_envs: int) -> NDArray[np.bool_]:
    """One bool per env. Integers are refused, since they might be meant as ids."""
    array = numeric_array(name, value)
    if array.dtype != bool or array.shape != (num_envs,):
        raise InvalidRequest(
            f"{name} must be a bool array of shape ({num_envs},), not {array.dtype} of shape "
            f"{array.shape}"
        )
    return array
