"""The first bytes of a replay's segment: es_store_header in native/runtime/replay/store.h."""

import os
import struct
from typing import BinaryIO

from msgspec import Struct

from envserver.protocol.spec import Natural


class ReplayStats(Struct, frozen=True):
    written: Natural = 0  # Rows ever added.
    size: Natural = 0
    first_id: Natural = 0  # That of the first row ever added.
    batches: Natural = 0
    sampled: Natural = 0
    updated: Natural = 0
    dropped: Natural = 0
    repairs: Natural = 0  # Times that a process died holding the lock.
    oldest: Natural = 0  # Rows that have come and gone.
    evicted: Natural = 0  # Those of them that went early, for lack of memory.
    saved_ns: Natural = 0  # When its last save began.


_ALLOWANCE = struct.Struct("q")
_STATS = struct.Struct(f"{len(ReplayStats.__struct_fields__)}q")


def peek(segment: BinaryIO) -> ReplayStats:
    """Without the lock or a mapping, so the counts may be a moment apart."""
    return ReplayStats(*_STATS.unpack(os.pread(segment.fileno(), _STATS.size, _ALLOWANCE.size)))


def allow(segment: BinaryIO, size: int) -> None:
    """Let writers grow the segment to this many bytes."""
    os.pwrite(segment.fileno(), _ALLOWANCE.pack(min(size, 2**62)), 0)
