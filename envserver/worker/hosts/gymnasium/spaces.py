"""A Gymnasium space -> a Space, and single values -> what the segment holds, or back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import lz4.frame
import numpy as np
from gymnasium import spaces
from msgspec.structs import replace
from numpy.typing import NDArray

from envserver.protocol import packed_actions, values
from envserver.protocol.spec import ITEM_BYTES, MAX_LEAVES, Space
from envserver.worker.hosts.gymnasium.faults import Fault

_INT32 = np.iinfo(np.int32)
_MOST_LISTED_BOUNDS = 1 << 16
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_CONTAINERS = (spaces.Dict, spaces.Tuple)

# Room in shared memory for one packed value. A longer one travels by message.
_USUAL_ROOM = 4096  # Where its space does not bound its size.
_MOST_ROOM = 16384
_PACKING_BYTES = 48  # For a part's header, dtype and shape.

Path = tuple[str | int, ...]  # The keys that lead to a part of an observation.


def observation_space(space: object) -> Space:
    described = _describe(space, "observation")
    if len(list(described.leaves())) > MAX_LEAVES:
        raise Fault(
            f"has more than {MAX_LEAVES} arrays in an observation; join some, as "
            "gymnasium.wrappers.FlattenObservation does"
        )
    return described


def action_space(space: object) -> Space:
    """A single array that the pool can check, which may stand for a space that is not one."""
    real = _describe(space, "action")
    if real.is_leaf and real.dtype.startswith("float"):
        return real
    if real.has_objects:
        row = (packed_actions.LENGTH_BYTES + room(real, with_arrays=True),)
        return Space("box", "uint8", row, (0,), (255,), stands_for=real)
    leaves = list(real.leaves())
    size = sum(leaf.size for leaf in leaves)
    if any(leaf.dtype.startswith("float") for leaf in leaves):
        return Space("box", "float64", (size,), (-np.inf,), (np.inf,), stands_for=real)
    low, high = (
        tuple(
            min(max(x, _INT32.min), _INT32.max) for leaf in leaves for x in leaf.whole_bounds()[i]
        )
        for i in (0, 1)
    )
    if not real.is_leaf:
        return Space("multi_discrete", "int64", (size,), low, high, stands_for=real)
    if (list(low), list(high)) == real.whole_bounds():
        return real
    return replace(real, low=low, high=high, stands_for=real)


def _describe(space: Any, role: str) -> Space:
    if isinstance(space, spaces.Dict) and space and all(isinstance(key, str) for key in space):
        parts = tuple(_describe(part, role) for part in space.values())
        return Space("dict", parts=parts, names=tuple(map(str.__str__, space)))
    if isinstance(space, spaces.Tuple) and space:
        return Space("tuple", parts=tuple(_describe(part, role) for part in space))
    if isinstance(space, spaces.Space) and not isinstance(space, _ARRAYS + _CONTAINERS):
        return _describe_object(space, role)
    array: Any = space
    if isinstance(space, _ARRAYS) and array.dtype.name in ITEM_BYTES and all(array.shape):
        form = array.dtype.name, tuple(map(int, array.shape))
        if isinstance(space, spaces.Box):
            return _describe_box(space, Space("box", *form), role)
        if isinstance(space, spaces.Discrete):
            first = int(space.start)
            return Space("discrete", *form, (first,), (first + int(space.n) - 1,))
        if isinstance(space, spaces.MultiDiscrete):
            low, high = _core(space.start), _core(space.start + (space.nvec - 1))
            return Space("multi_discrete", *form, _listed(low), _listed(high))
        return Space("multi_binary", *form, (0,), (1,))
    raise Fault(
        f"has {space!r:.100} in its {role} space, which has no fixed array to share; each part "
        "must be a Gymnasium space that is not empty, and a Dict's keys must be strings"
    )


def _describe_box(box: spaces.Box, form: Space, role: str) -> Space:
    ends = _core(box.low), _core(box.high)
    if role == "action" or max(end.size for end in ends) <= _MOST_LISTED_BOUNDS:
        return replace(form, low=_listed(ends[0]), high=_listed(ends[1]))
    packed = tuple(lz4.frame.compress(np.ascontiguousarray(end, form.dtype)) for end in ends)
    low, high = _listed(ends[0].min()), _listed(ends[1].max())
    return replace(form, low=low, high=high, packed_bounds=packed)


def _describe_object(space: spaces.Space[Any], role: str) -> Space:
    holds = tuple(_describe(part, role) for part in _within(space))
    if isinstance(space, spaces.Text):
        characters = "".join(space.character_list)
        return Space("text", low=(space.min_length,), high=(space.max_length,), text=characters)
    if isinstance(space, spaces.Sequence):
        return Space("stacked_sequence" if space.stack else "sequence", holds=holds)
    if holds:
        return Space("graph" if isinstance(space, spaces.Graph) else "one_of", holds=holds)
    return Space("custom", text=type(space).__qualname__)


def _within(space: object) -> list[spaces.Space[Any]]:
    if isinstance(space, spaces.Dict):
        return list(space.values())
    if isinstance(space, spaces.Sequence):
        return [space.feature_space]
    if isinstance(space, spaces.Graph):
        return [each for each in (space.node_space, space.edge_space) if each is not None]
    return list(space.spaces) if isinstance(space, spaces.Tuple | spaces.OneOf) else []


def room(space: Space, with_arrays: bool) -> int:
    """The bytes to keep for a packed value of its objects, and perhaps of its arrays."""
    if space.is_leaf:
        size = (space.nbytes + _PACKING_BYTES) * with_arrays
    elif space.kind == "text":
        size = int(space.high[0]) * len(max(space.text, default=" ").encode()) + _PACKING_BYTES
    elif space.is_object:
        size = _USUAL_ROOM
    else:
        size = sum(room(part, with_arrays) for part in space.parts)
        size += (_PACKING_BYTES + len("".join(space.names).encode())) * with_arrays
    return min(size, _MOST_ROOM)


def outline(space: Space) -> Space:
    """Without its bounds: all that two envs must share for their observations to be batched."""
    return Space(
        space.kind, space.dtype, space.shape, (), (), tuple(map(outline, space.parts)), space.names
    )


def _core(bound: NDArray[Any]) -> NDArray[Any]:
    """Without the leading axes along which it only repeats, so that a picture's is short."""
    while bound.ndim and (bound == bound[0]).all():
        bound = bound[0, ...]
    return bound


def _listed(bound: NDArray[Any]) -> tuple[int | float, ...]:
    return tuple((bound.astype(np.uint8) if bound.dtype == bool else bound).ravel().tolist())


def state(space: Any, trusted: bool) -> bytes:
    """What a Space leaves out: seeded generators, and whether a batched Dict sorts its keys.

    If `trusted`, it has each custom space too, as a pickle.
    """
    return values.pack(_state(space), trusted=trusted, lenient=True)


def _state(space: Any) -> dict[str, Any]:
    parts = _within(space)
    bits = getattr(getattr(space, "_np_random", None), "bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    # One that drew its own 128-bit seed would differ between the servers of one pool.
    unseeded = bits is None or (isinstance(entropy, int) and entropy >= 2**96)
    return {
        "generator": None if unseeded else space._np_random.bit_generator.state,
        "sort_keys": getattr(space, "sort_keys", True),
        "custom": None if parts or isinstance(space, (*_ARRAYS, spaces.Text)) else space,
        "parts": [_state(part) for part in parts],
    }


class Leaf:
    """One array of an observation, and the keys that lead to it."""

    def __init__(self, space: Space, path: Path, broadcast: bool) -> None:
        self._broadcast = broadcast
        self.path = path
        self.dtype = np.dtype(space.dtype)
        self.shape = space.shape
        self._name = _name(path)

    def fit(self, obs: Any) -> NDArray[Any]:
        """Its part of `obs`, in the space's dtype. Only a float may be rounded on the way."""
        obs = part_at(obs, self.path)
        try:
            given = np.asarray(obs)
        except ValueError:
            given = np.array(None)
        if given.dtype.kind not in "biuf":
            raise Fault(f"returned {obs!r:.80} as {self._name}, which is no array of numbers")
        if given.shape != self.shape and self._broadcast:
            with contextlib.suppress(ValueError):  # As SB3 assigns it to a row of its buffer.
                whole = np.empty(self.shape, given.dtype)
                whole[...] = given
                given = whole
        if given.shape != self.shape:
            raise Fault(
                f"returned {self._name} with shape {given.shape}, but its space has {self.shape}"
            )
        if given.dtype == self.dtype or self.dtype.kind == "f":
            return np.asarray(given, self.dtype)
        with np.errstate(invalid="ignore"):
            array = given.astype(self.dtype)
        if (changed := given[array != given]).size:
            raise Fault(
                f"returned {changed[0]} in {self._name}, which its space's {self.dtype} cannot hold"
            )
        return array


def ends(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    """Its leaves and its objects, depth first."""
    if not space.parts:
        yield path, space
    for number, part in enumerate(space.parts):
        yield from ends(part, (*path, space.names[number] if space.names else number))


def leaves(space: Space, broadcast: bool = False) -> list[Leaf]:
    return [Leaf(end, path, broadcast) for path, end in ends(space) if end.is_leaf]


def part_at(obs: Any, path: Path) -> Any:
    try:
        for key in path:
            obs = obs[key]
    except (LookupError, TypeError):
        raise Fault(f"returned no {_name(path)}, which its space has") from None
    return obs


def _name(path: Path) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def unflatten(space: Space, row: NDArray[Any]) -> Any:
    """A Dict's or Tuple's action, from its numbers end to end."""
    if space.is_leaf:
        part = row.reshape(space.shape).astype(space.dtype)
        if part.dtype.kind != "f" and (part.ravel() != row).any():
            raise Fault(f"was sent {row} as whole numbers; give step() a dict or tuple of arrays")
        return part[()]
    parts, start = [], 0
    for each in space.parts:
        end = start + sum(leaf.size for leaf in each.leaves())
        parts.append(unflatten(each, row[start:end]))
        start = end
    return dict(zip(space.names, parts, strict=True)) if space.names else tuple(parts)


def pack_mask(mask: Any, size: int) -> bytes:
    """info["action_mask"] as bits. A MultiDiscrete's may come as one array for each part."""
    try:
        if isinstance(mask, tuple | list) and mask and np.ndim(mask[0]):
            mask = np.concatenate([np.ravel(part) for part in mask])
        given = np.asarray(mask)
        allowed = given == 1
        if given.size == size and np.count_nonzero(allowed) == np.count_nonzero(given):
            return np.packbits(allowed, bitorder="little").tobytes()
    except (TypeError, ValueError):
        pass
    raise Fault(
        f'returned {mask!r:.80} as info["action_mask"], which must be {size} zeros and ones; with '
        'masks="off" it is an info like any other'
    )
