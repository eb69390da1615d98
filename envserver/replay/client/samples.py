"""A sample's bytes -> Sample or Sequences, and the memory that large samples are drawn into."""

import weakref
from collections import deque
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from envserver._native.replay import FIRST, PLAYED, TERMINATED, TRUNCATED
from envserver.pool import spaces
from envserver.replay.layout import SampleLayout

Bytes = NDArray[np.uint8]

_RECYCLED_BYTES = 1 << 20  # From here on, the kernel's fresh pages cost more than the copy.
_SPARES = 2


class Sample(msgspec.Struct, eq=False):
    """Rows drawn from a replay, in arrays that are the caller's. What does not apply is None."""

    obs: Any
    action: NDArray[Any]
    reward: NDArray[np.float32]
    """The discounted sum over the row's steps."""
    next_obs: Any
    discount: NDArray[np.float32]
    """gamma ** k for the k steps taken; 0 after termination."""
    next_mask: Any
    """All true where `discount` is 0."""
    player: Any
    """The seat that acted, whose views and rewards these are."""
    weights: NDArray[np.float32]
    ids: NDArray[np.int64]
    extras: Any = None
    """What was sent with the action, by name."""
    future_obs: Any = None
    """With `future=True`, an observation from later in the same episode."""


class Sequences(msgspec.Struct, eq=False, kw_only=True):
    """Runs of consecutive steps, each from one episode. What does not apply is None.

    The fields down to `extras` are shaped (k, length, ...), and the rest (k, ...).
    """

    obs: Any
    action: NDArray[Any]
    reward: NDArray[np.float32]
    """Of the one step."""
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    valid: NDArray[np.bool_]
    """False for the padding after a run's last step, which holds zeros."""
    mask: Any
    """Of `obs`; all true in the padding."""
    extras: Any
    first: NDArray[np.bool_]
    """Whether the run starts its episode."""
    next_obs: Any
    """The observation after the last valid step."""
    next_mask: Any
    player: Any
    weights: NDArray[np.float32]
    ids: NDArray[np.int64]
    """Those of the first steps' rows, whose priorities are the runs'."""


class Buffers:
    """Memory for samples. A large one's is used again once no array refers to it."""

    def __init__(self) -> None:
        self._spare: deque[Bytes] = deque(maxlen=_SPARES)

    def take(self, size: int) -> Bytes:
        if size < _RECYCLED_BYTES:
            return np.empty(size, np.uint8)
        memory = self._reuse(size + 64)
        # Arrays made from this one keep it alive, since its own base is not an array.
        lent = np.frombuffer(memory.data, np.uint8, size, -memory.ctypes.data % 64)
        weakref.finalize(lent, self._spare.append, memory).atexit = False
        return lent

    def _reuse(self, size: int) -> Bytes:
        for _ in range(_SPARES):
            try:
                memory = self._spare.pop()
            except IndexError:
                break
            if len(memory) == size:
                return memory
            self._spare.appendleft(memory)
        return np.empty(size, np.uint8)


def unpack(raw: Bytes, layout: SampleLayout) -> Any:
    """A Sample, or with a length Sequences, whose large arrays lie in `raw`."""
    schema = layout.schema
    fields: dict[str, Any] = {"next_mask": None, "player": None, "extras": None}
    leaves: dict[str, list[NDArray[Any]]] = {}
    for _, _, start, name, dtype, shape in layout.outputs:
        array: NDArray[Any] = np.ndarray(shape, dtype, raw, start)
        if name == "extras" or (name.endswith("obs") and not schema.observation.is_leaf):
            leaves.setdefault(name, []).append(array)
        elif name.endswith("mask"):
            fields[name] = np.unpackbits(array, -1, schema.mask_size, "little").view(bool)
        else:
            fields[name] = array
    for name, arrays in leaves.items():
        space = schema.extras if name == "extras" else schema.observation
        fields[name] = spaces.assemble(space, tuple(arrays))
    if "obs" not in fields:  # A structure with no arrays in it.
        empty = spaces.assemble(schema.observation, ())
        fields |= dict.fromkeys(("obs", "next_obs", *["future_obs"] * layout.future), empty)
    fields["ids"] = np.ndarray(layout.count, np.int64, raw)
    fields["weights"] = np.ndarray(layout.count, np.float32, raw, layout.weights_at)
    return _sequences(**fields) if layout.length else Sample(**fields)


def _sequences(flags: Bytes, player: Any, mask: Any = None, **fields: Any) -> Sequences:
    valid = flags & PLAYED != 0
    return Sequences(
        terminated=flags & TERMINATED != 0,
        truncated=flags & TRUNCATED != 0,
        valid=valid,
        mask=None if mask is None else mask | ~valid[..., None],
        first=flags[:, 0] & FIRST != 0,
        player=None if player is None else player[:, 0].copy(),
        **fields,
    )
