"""The first bytes of a replay's segment: es_store_header in native/runtime/replay/store.h."""

import os
import struct
from typing import Annotated, BinaryIO

from msgspec import Meta, Struct

_Natural = Annotated[int, Meta(ge=0, le=2**62)]


class ReplayStats(Struct, frozen=True):
    written: _Natural = 0  # Rows ever added.
    size: _Natural = 0
    first_id: _Natural = 0  # That of the first row ever added.
    batches: _Natural = 0
    sampled: _Natural = 0
    updated: _Natural = 0
    dropped: _Natural = 0
    repairs: _Natural = 0  # Times that a process died holding the lock.
    oldest: _Natural = 0  # Rows that have come and gone.
    evicted: _Natural = 0  # Those of them that went early, for lack of memory.
    saved_ns: _Natural = 0  # When its last save began.


_ALLOWANCE = struct.Struct("q")
_STATS = struct.Struct(f"{len(ReplayStats.__struct_fields__)}q")


def peek(segment: BinaryIO) -> ReplayStats:
    """Without the lock or a mapping, so the counts may be a moment apart."""
    return ReplayStats(*_STATS.unpack(os.pread(segment.fileno(), _STATS.size, _ALLOWANCE.size)))


def allow(segment: BinaryIO, size: int) -> None:
    """Let writers grow the segment to this many bytes."""
    os.pwrite(segment.fileno(), _ALLOWANCE.pack(min(size, 2**62)), 0)
