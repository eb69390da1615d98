"""A Space -> its Gymnasium space, and an observation's arrays -> their dicts and tuples."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import lz4.frame
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from envserver.protocol import values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import EnvSpec, Space

# A Box has four arrays of its own shape. Past this many elements they are read-only views.
_LARGE = 1 << 24
_BOX_ARRAYS = ("low", "high", "bounded_below", "bounded_above")
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


class Objects(tuple[Any, ...]):
    """A batch of text, graphs or the like, with an item for each env.

    Its type tells it from a Tuple space's batch, which has an item for each part.
    """

    __slots__ = ()


class UnsentSpace(spaces.Space[Any]):
    """Stands for a custom space whose code stayed on the server."""

    def __init__(self, class_name: str) -> None:
        super().__init__()
        self.class_name = class_name

    def sample(self, mask: Any = None, probability: Any = None) -> NoReturn:
        self.contains(None)

    def contains(self, x: Any) -> NoReturn:
        raise InvalidRequest(
            f"this {self.class_name} stayed on the server, which sends no code or could not pickle "
            "it; take the space from an env that you make here"
        )

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnsentSpace) and other.class_name == self.class_name

    def __repr__(self) -> str:
        return f"UnsentSpace({self.class_name!r})"


def of_env(spec: EnvSpec, trusted: bool) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """The observation and action spaces, a Python env's with their seeded generators."""
    states = [None, None]
    if spec.traits:
        packed = values.unpack(spec.traits.description)["space_states"]
        states = [values.unpack(each, trusted=trusted) for each in packed]
    return to_gymnasium(spec.observation, states[0]), to_gymnasium(spec.action, states[1])


def to_gymnasium(space: Space, state: dict[str, Any] | None = None) -> spaces.Space[Any]:
    """`state` is what the worker's `spaces.state` gave."""
    space = space.stands_for or space
    if state and isinstance(state["custom"], spaces.Space):
        return state["custom"]
    within = space.parts or space.holds
    states = state["parts"] if state else [None] * len(within)
    made = _build(space, list(map(to_gymnasium, within, states)))
    if isinstance(made, spaces.Dict):  # The keyword is new in Gymnasium 1.4.
        made.sort_keys = bool(state and state["sort_keys"])
    saved = state and state["generator"]
    if saved and (kind := _BIT_GENERATORS.get(saved["bit_generator"])):
        made._np_random = np.random.Generator(kind())
        made._np_random.bit_generator.state = saved
    return made


def _build(space: Space, parts: list[Any]) -> spaces.Space[Any]:
    match space.kind:
        case "dict":
            return spaces.Dict(list(zip(space.names, parts, strict=True)))
        case "tuple":
            return spaces.Tuple(parts)
        case "text":
            return spaces.Text(int(space.high[0]), min_length=int(space.low[0]), charset=space.text)
        case "sequence" | "stacked_sequence":
            return spaces.Sequence(parts[0], stack=space.kind == "stacked_sequence")
        case "graph":
            return spaces.Graph(parts[0], parts[1] if len(parts) > 1 else None)
        case "one_of":
            return spaces.OneOf(parts)
        case "custom":
            return UnsentSpace(space.text)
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
    if count * _box_elements(space) <= _LARGE:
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


def _box_elements(space: Any) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_box_elements, space.values() if isinstance(space, spaces.Dict) else space))
    return math.prod(space.shape) if isinstance(space, spaces.Box) else 0


def bounds(leaf: Space) -> tuple[NDArray[Any], NDArray[Any]]:
    """Its lowest and highest values, as read-only views in its own shape and dtype."""
    ends = [np.frombuffer(lz4.frame.decompress(end), leaf.dtype) for end in leaf.packed_bounds]
    low, high = (
        np.broadcast_to(end.reshape(_last_axes(leaf, len(end))), leaf.shape)
        for end in ends or [np.array(end, leaf.dtype) for end in (leaf.low, leaf.high)]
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


def assemble(space: Space, leaves: Any, objects: Iterable[Objects] = ()) -> Any:
    """`leaves` is a tuple of arrays, depth first, or the only array, or None."""
    if leaves is None and not space.has_objects:
        return None
    return _assemble(space, iter(leaves if isinstance(leaves, tuple) else (leaves,)), iter(objects))


def _assemble(space: Space, leaves: Iterator[Any], objects: Iterator[Objects]) -> Any:
    if not space.parts:
        return next(leaves) if space.is_leaf else next(objects, Objects())
    parts = [_assemble(part, leaves, objects) for part in space.parts]
    return dict(zip(space.names, parts, strict=True)) if space.kind == "dict" else tuple(parts)


def map_arrays(function: Callable[..., Any], *values: Any) -> Any:
    """`function` of the arrays that lie at the same place in each value, for every such place."""
    if isinstance(values[0], dict):
        return {key: map_arrays(function, *(each[key] for each in values)) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(map_arrays(function, *each) for each in zip(*values, strict=True))
    return None if values[0] is None else function(*values)


def with_plain_tuples(batch: Any) -> Any:
    """A batch of observations, with the very types that Gymnasium gives it."""
    if isinstance(batch, dict):
        return {name: with_plain_tuples(part) for name, part in batch.items()}
    if isinstance(batch, Objects):
        return tuple(batch)
    return tuple(map(with_plain_tuples, batch)) if isinstance(batch, tuple) else batch
