"""A sample's bytes -> Sample or Sequences, here or on a device; and the memory to draw into."""

import weakref
from collections import deque
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from envserver._native.replay import FIRST, PLAYED, TERMINATED, TRUNCATED
from envserver.gpu.transfer import Upload
from envserver.pool import spaces
from envserver.replay.layout import SampleLayout

Bytes = NDArray[np.uint8]

_RECYCLED_BYTES = 1 << 20  # From here on, the kernel's fresh pages cost more than the copy.
_KEPT = 3  # One in use, one that was prefetched, and one being drawn.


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
    """All true after termination."""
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
        self._recent: deque[tuple[memoryview, weakref.ref[Bytes]]] = deque(maxlen=_KEPT)

    def take(self, size: int) -> Bytes:
        if size < _RECYCLED_BYTES:
            return np.empty(size, np.uint8)
        memory = self._reuse(size)
        lent = np.frombuffer(memory, np.uint8)  # Its base is no array, so views keep it alive.
        self._recent.append((memory, weakref.ref(lent)))
        return lent

    def _reuse(self, size: int) -> memoryview:
        """The newest that is free, which may still be in the cache. Threads may call it at once."""
        for _ in range(_KEPT):
            try:
                memory, lent = entry = self._recent.pop()
            except IndexError:
                break
            if len(memory) == size and lent() is None:
                return memory
            self._recent.appendleft(entry)
        fresh = np.empty(size + 64, np.uint8)
        return fresh[-fresh.ctypes.data % 64 :][:size].data


def unpack(raw: Bytes, layout: SampleLayout) -> Any:
    """A Sample, or with a length Sequences, whose large arrays lie in `raw`."""
    fields: dict[str, Any] = {"next_mask": None, "player": None, "extras": None}
    parts: dict[str, list[NDArray[Any]]] = {name: [] for name in layout.structures}
    for _, _, start, name, dtype, shape in layout.outputs:
        fields[name] = array = np.ndarray(shape, dtype, raw, start)
        if name in parts:
            parts[name].append(array)
    for name, arrays in parts.items():
        fields[name] = spaces.assemble(layout.structures[name], tuple(arrays))
    for name in layout.masks:
        fields[name] = np.unpackbits(fields[name], -1, layout.schema.mask_size, "little").view(bool)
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


def to_device(sample: Any, upload: Upload) -> Any:
    """All but the ids, which only `update` reads. Their copy lets the pinned memory go."""
    fields = msgspec.structs.asdict(sample)
    ids = fields.pop("ids").copy()
    arrays: list[Any] = []
    spaces.map_arrays(arrays.append, fields)
    moved = iter(upload.send(arrays))
    return type(sample)(ids=ids, **spaces.map_arrays(lambda _: next(moved), fields))
