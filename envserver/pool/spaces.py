"""A Space -> its Gymnasium space, and an observation's arrays -> their dicts and tuples."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from envserver.protocol import values
from envserver.protocol.spec import EnvSpec, Space

# A Box has four arrays of its own shape. Past this many elements they are read-only views.
_LARGE = 1 << 24
_BOX_ARRAYS = ("low", "high", "bounded_below", "bounded_above")
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


def of_env(spec: EnvSpec) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """The observation and action spaces, a Python env's with their seeded generators."""
    both = to_gymnasium(spec.observation), to_gymnasium(spec.action)
    if spec.traits:
        states = values.unpack(spec.traits.description)["space_states"]
        for space, state in zip(both, states, strict=True):
            _set_state(space, state)
    return both


def to_gymnasium(space: Space) -> spaces.Space[Any]:
    space = space.stands_for or space
    parts = [to_gymnasium(part) for part in space.parts]
    if space.kind == "dict":
        whole = spaces.Dict(list(zip(space.names, parts, strict=True)))
        whole.sort_keys = False  # The keyword is new in Gymnasium 1.4.
        return whole
    if space.kind == "tuple":
        return spaces.Tuple(parts)
    if space.kind == "multi_binary":
        return spaces.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    low, high = bounds(space)
    dtype = np.dtype(space.dtype).type
    if space.kind == "box":
        return _box(low, high)
    if space.kind == "multi_discrete":
        return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
    return spaces.Discrete(int(high) - int(low) + 1, start=int(low), dtype=dtype)


def batched(space: Any, count: int) -> Any:
    """As Gymnasium's batch_space, which would copy a large Box's bounds for each env."""
    if count * spaces.flatdim(space) <= _LARGE:
        return batch_space(space, count)
    if isinstance(space, spaces.Box):
        low, high = (np.broadcast_to(end, (count, *space.shape)) for end in (space.low, space.high))
        return _box(low, high, copy.deepcopy(space.np_random))
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([batched(part, count) for part in space])
    if isinstance(space, spaces.Dict):
        outline = copy.copy(space)  # For Gymnasium to put the keys in its order.
        outline.spaces = {name: spaces.Discrete(1) for name in space}
        whole: Any = batch_space(outline, count)
        whole.spaces = {name: batched(space[name], count) for name in whole}
        return whole
    return batch_space(space, count)


def bounds(leaf: Space) -> tuple[NDArray[Any], NDArray[Any]]:
    """Its lowest and highest values, as read-only views in its own shape and dtype."""
    low, high = (
        np.broadcast_to(np.array(end, leaf.dtype).reshape(_last_axes(leaf, len(end))), leaf.shape)
        for end in (leaf.low, leaf.high)
    )
    return low, high


def _last_axes(leaf: Space, size: int) -> tuple[int, ...]:
    shape = leaf.shape
    while math.prod(shape) > size:
        shape = shape[1:]
    return shape


def _box(low: NDArray[Any], high: NDArray[Any], generator: Any = None) -> spaces.Box:
    shape, dtype = low.shape, low.dtype.type
    if low.size <= _LARGE:
        return spaces.Box(low.copy(), high.copy(), shape, dtype, generator)
    repeats = (a == b == 0 for a, b in zip(low.strides, high.strides, strict=True))
    core = tuple(slice(1) if axis_repeats else slice(None) for axis_repeats in repeats)
    box = spaces.Box(low[core].copy(), high[core].copy(), dtype=dtype, seed=generator)
    box._shape = shape
    for name in _BOX_ARRAYS:
        setattr(box, name, np.broadcast_to(getattr(box, name), shape))
    return box


def _set_state(space: Any, state: dict[str, Any]) -> None:
    """`state` is what the worker's `spaces.state` gave."""
    if (saved := state["generator"]) and (kind := _BIT_GENERATORS.get(saved["bit_generator"])):
        space._np_random = np.random.Generator(kind())
        space._np_random.bit_generator.state = saved
    parts: Any = getattr(space, "spaces", ())
    if isinstance(space, spaces.Dict):
        space.sort_keys, parts = state["sort_keys"], space.spaces.values()
    for part, each in zip(parts, state["parts"], strict=False):
        _set_state(part, each)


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
