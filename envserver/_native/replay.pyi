import mmap
from collections.abc import Sequence
from typing import TypeAlias

from envserver.protocol.replay_spec import Parameters

_Bytes: TypeAlias = bytes | bytearray | memoryview

def overhead(capacity: int, /) -> int: ...

class Store:
    """Bad input is a ValueError, and a lock that is not let go in time a TimeoutError."""

    def __init__(
        self,
        memory: mmap.mmap,
        parameters: Parameters,
        widths: Sequence[int],
        seed: int,
        patience_ns: int,
        /,
    ) -> None: ...
    @property
    def ready(self) -> bool: ...
    def begin(self, counts: Sequence[int], /) -> None: ...
    def restore(self, serial: int, records: _Bytes, /) -> None: ...
    def finish(self) -> None: ...
    def export(self, serial: int, records: _Bytes, /) -> None: ...
    def add(self, rows: _Bytes, errors: _Bytes, /) -> None: ...
    def update(self, ids: _Bytes, errors: _Bytes, /) -> int: ...
    def sample(self, count: int, min_size: int, out: _Bytes, starts: Sequence[int], /) -> bool: ...
    def counts(self) -> list[int]: ...
    def total(self) -> float: ...

class Recorder:
    def __init__(
        self,
        store: Store,
        n_step: int,
        gamma: float,
        seats: int,
        leaf_at: Sequence[int],
        obs_bytes: int,
        action_bytes: int,
        mask_size: int,
        counts: Sequence[int],
        /,
    ) -> None: ...
    @property
    def capsule(self) -> object: ...
