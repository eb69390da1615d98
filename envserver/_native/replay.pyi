from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from envserver.protocol.replay_spec import Parameters
from envserver.replay.layout import Column, SampleLayout, StoreLayout

_Bytes: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]
_Receipt: TypeAlias = tuple[int, int, int, int]

PLAYED: int
FIRST: int
TERMINATED: int
TRUNCATED: int
STATE_BYTES: int

class Outdated(Exception):
    """The rows have another format by now, or the frames asked for were overwritten."""

def overhead(layout: StoreLayout, /) -> int:
    """All of a segment but its rows and frames."""

def is_quiet(descriptor: int, /) -> bool:
    """Whether a socket is open, and has nothing to read. Python's own ways take far longer."""

def poll_briefly(descriptor: int, span_ns: int, /) -> None:
    """Stay awake until a socket has something to read, or the time is up. See es_poll."""

def floats_within(array: NDArray[Any], low: float, high: float, /) -> bool:
    """For contiguous float32s or float64s. NaN is not. NumPy's own ways take microseconds."""

def integers_within(array: NDArray[np.int64], low: int, high: int, /) -> bool:
    """The same, for contiguous int64s."""

class Store:
    """The headers in native/runtime/replay say what each call does.

    Bad input is a ValueError, a lock that is not let go in time a TimeoutError, and a change after
    `seal` a BrokenPipeError. An `add` that a save holds up for long is a BlockingIOError. A store
    that is not `writable` can only `expand`.
    """

    bounded: bool
    def __init__(
        self,
        descriptor: int,
        layout: StoreLayout,
        parameters: Parameters,
        seed: int,
        timeout_ns: int,
        /,
    ) -> None: ...
    @property
    def writable(self) -> bool: ...
    @property
    def ready(self) -> bool: ...
    def add(
        self,
        count: int,
        columns: list[Column],
        arrays: list[Any],
        stride: int,
        errors: _Bytes,
        sender: int,
        token: int,
        /,
    ) -> None: ...
    def update(self, ids: _Bytes, errors: _Bytes, /) -> int: ...
    def draw(self, layout: SampleLayout, min_size: int, again: bool, out: _Bytes, /) -> bool: ...
    def expand(
        self, compact: SampleLayout, positions: _Bytes, whole: SampleLayout, out: _Bytes, /
    ) -> None: ...
    def counts(self) -> list[int]: ...
    def total(self) -> float: ...
    def reformat(self) -> None: ...
    def seal(self) -> None: ...
    def keep(self, serial: int, span_ns: int, /) -> None: ...
    def export_rows(self, first: int, stop: int, states: _Bytes, rows: _Bytes, /) -> list[int]: ...
    def export_frames(self, position: int, out: _Bytes, /) -> None: ...
    def export_receipts(self) -> list[list[int]]: ...
    def mark_saved(self, ns: int, /) -> None: ...
    def begin(self, counts: Sequence[int], receipts: Sequence[_Receipt], /) -> None: ...
    def restore_log(self, floor: int, head: int, /) -> None: ...
    def restore_frames(self, position: int, frames: _Bytes, /) -> None: ...
    def restore_rows(self, first: int, states: _Bytes, rows: _Bytes, /) -> None: ...
    def finish(self) -> None: ...

class Recorder:
    def __init__(
        self,
        store: Store,
        layout: StoreLayout,
        leaves: list[Column],
        n_step: int,
        gamma: float,
        seats: int,
        mask_size: int,
        wanted_reach: int,
        counts: Sequence[int],
        /,
    ) -> None: ...
    @property
    def capsule(self) -> object: ...
