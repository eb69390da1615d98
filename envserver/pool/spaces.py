"""A Space -> its Gymnasium space, and an observation's arrays -> their dicts and tuples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from envserver.protocol.spec import Space


def to_gymnasium(space: Space) -> spaces.Space[Any]:
    space = space.stands_for or space
    parts = [to_gymnasium(part) for part in space.parts]
    if space.kind == "dict":
        return spaces.Dict(list(zip(space.names, parts, strict=True)))
    if space.kind == "tuple":
        return spaces.Tuple(parts)
    if space.kind == "multi_binary":
        return spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    low, high = bounds(space)
    dtype = np.dtype(space.dtype).type
    if space.kind == "box":
        return spaces.Box(low, high, space.shape, dtype)
    if space.kind == "multi_discrete":
        return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
    unusual: dict[str, Any] = {} if space.dtype == "int64" else {"dtype": dtype}  # Not before 1.2.
    return spaces.Discrete(int(high) - int(low) + 1, start=int(low), **unusual)


def bounds(leaf: Space) -> tuple[NDArray[Any], NDArray[Any]]:
    """Its lowest and highest values, each in its own shape and dtype."""
    low, high = (
        np.resize(np.array(each, leaf.dtype), leaf.shape) for each in (leaf.low, leaf.high)
    )
    return low, high


def assemble(space: Space, leaves: Any) -> Any:
    """`leaves` is a tuple of arrays, depth first, or the only array, or None."""
    if leaves is None:
        return None
    return _assemble(space, iter(leaves if isinstance(leaves, tuple) else (leaves,)))


def _assemble(space: Space, leaves: Iterator[Any]) -> Any:
    if space.is_leaf:
        return next(leaves)
    parts = [_assemble(part, leaves) for part in space.parts]
    return dict(zip(space.names, parts, strict=True)) if space.kind == "dict" else tuple(parts)
