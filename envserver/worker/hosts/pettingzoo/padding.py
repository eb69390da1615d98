"""Agents' unlike spaces -> one that holds them all, and each agent's values to it and back.

An array is padded at the end of each axis, with zeros.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from numpy.typing import NDArray

from envserver.protocol.spec import Space
from envserver.worker.hosts.gymnasium import spaces
from envserver.worker.hosts.gymnasium.faults import Fault


def widen_actions(own: Sequence[Any]) -> Any:
    """Only where a mask can keep each agent within its bounds, or nothing needs to."""
    first = own[0]
    is_whole = isinstance(first, gym.Box) and first.dtype is not None and first.dtype.kind != "f"
    if (is_whole or isinstance(first, gym.Dict | gym.Tuple)) and not _are_alike(own):
        raise _refusal(own)
    return widen(own)


def widen(own: Sequence[Any]) -> Any:
    first = own[0]
    if _are_alike(own):
        return first
    if len({(type(each), each.dtype, len(each.shape or ())) for each in own}) > 1:
        raise _refusal(own)
    if isinstance(first, gym.Dict) and all(each.keys() == first.keys() for each in own):
        return gym.Dict([(key, widen([each[key] for each in own])) for key in first])
    if isinstance(first, gym.Tuple) and all(len(each) == len(first) for each in own):
        return gym.Tuple([widen(parts) for parts in zip(*own, strict=True)])
    if isinstance(first, gym.Box):
        low, high = _outer_bounds([(each.low, each.high) for each in own])
        return gym.Box(low, high, dtype=low.dtype.type)
    if isinstance(first, gym.Discrete):
        start = min(each.start for each in own)
        stop = max(each.start + each.n for each in own)
        return gym.Discrete(stop - start, start=start, dtype=first.dtype)
    if isinstance(first, gym.MultiDiscrete) and len(first.shape) == 1:
        low, high = _outer_bounds([(each.start, each.start + each.nvec - 1) for each in own])
        return gym.MultiDiscrete(high - low + 1, low.dtype.type, start=low)
    if isinstance(first, gym.MultiBinary):
        return gym.MultiBinary(np.max([each.shape for each in own], axis=0).tolist())
    raise _refusal(own)


class Fit:
    """One agent's spaces within the pool's."""

    def __init__(self, own: tuple[Any, Any], wide: tuple[Any, Any]) -> None:
        observations = [spaces.observation_space(each[0]) for each in (own, wide)]
        action, wide_action = (spaces.action_space(each[1]) for each in (own, wide))
        self.pad = _padder(*observations)  # None where it needs none.
        self.trim = None if action.shape == wide_action.shape else _corner(action.shape)
        self.observes_mask = "action_mask" in observations[0].names
        self.lacks_choices = action != wide_action and "discrete" in action.kind
        self._action, self._wide_action = action, wide_action

    def pack_mask(self, given: Any) -> bytes:
        """`given` is over the agent's own choices, or None for all of them."""
        places, size, whole = self._choices
        if given is None:
            return whole
        packed = spaces.pack_mask(given, len(places))
        if not self.lacks_choices:
            return packed
        allowed = _unpack(whole, size)
        allowed[places] = _unpack(packed, len(places))
        return np.packbits(allowed, bitorder="little").tobytes()

    @functools.cached_property
    def _choices(self) -> tuple[list[int], int, bytes]:
        """Where its own lie in the pool's mask, the size of that, and its mask with all legal."""
        own = list(zip(*self._action.whole_bounds(), strict=True))
        places: list[int] = []
        padding, size = [], 0
        for part, (low, high) in enumerate(zip(*self._wide_action.whole_bounds(), strict=True)):
            if part < len(own):
                places += range(size + own[part][0] - low, size + own[part][1] - low + 1)
            else:
                padding.append(size - low)  # A part that it lacks must be 0.
            size += high - low + 1
        allowed = np.zeros(size, bool)
        allowed[places + padding] = True
        return places, size, np.packbits(allowed, bitorder="little").tobytes()


def _unpack(packed: bytes, size: int) -> NDArray[np.uint8]:
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=size, bitorder="little")


def _padder(own: Space, wide: Space) -> Callable[[Any], Any] | None:
    wide_ends = dict(spaces.ends(wide))
    smaller = {
        path: spaces.Leaf(end, path, broadcast=False)
        for path, end in spaces.ends(own)
        if end.shape != wide_ends[path].shape
    }

    def pad(obs: Any, space: Space = wide, path: spaces.Path = ()) -> Any:
        if path in smaller:
            return _padded(smaller[path].fit(obs), space.shape)
        if not space.parts:
            return spaces.part_at(obs, path)
        keys: Sequence[str | int] = space.names or range(len(space.parts))
        return {k: pad(obs, part, (*path, k)) for k, part in zip(keys, space.parts, strict=True)}

    return pad if smaller else None


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _padded(array: NDArray[Any], shape: Any) -> NDArray[Any]:
    wide = np.zeros(shape, array.dtype)
    wide[_corner(array.shape)] = array
    return wide


def _outer_bounds(bounds: list[tuple[Any, Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
    shape = np.max([low.shape for low, _ in bounds], axis=0).astype(int)
    lows, highs = ([_padded(each[end], shape) for each in bounds] for end in (0, 1))
    return np.asarray(np.min(lows, axis=0)), np.asarray(np.max(highs, axis=0))


def _are_alike(own: Sequence[Any]) -> bool:
    return len(set(map(spaces.observation_space, own))) == 1


def _refusal(own: Sequence[Any]) -> Fault:
    unlike = ", ".join(dict.fromkeys(f"{each!r:.80}" for each in own))
    return Fault(
        f"has agents whose spaces cannot be padded into one: {unlike:.400}; wrap it so that they "
        "differ at most in their sizes"
    )
