"""A replay's counts, which are the first bytes of its segment: es_tally in store.h."""

import os
import struct
from typing import Annotated, BinaryIO

from msgspec import Meta, Struct

_Natural = Annotated[int, Meta(ge=0, le=2**62)]


class Tally(Struct, frozen=True):
    written: _Natural = 0  # Rows ever added.
    size: _Natural = 0
    first_id: _Natural = 0  # That of the first row ever added.
    batches: _Natural = 0
    sampled: _Natural = 0
    updated: _Natural = 0
    dropped: _Natural = 0
    repairs: _Natural = 0  # Times that a process died holding the lock.


_FORMAT = struct.Struct(f"{len(Tally.__struct_fields__)}q")


def peek(segment: BinaryIO) -> Tally:
    """Without the lock or a mapping, so the counts may be a moment apart."""
    return Tally(*_FORMAT.unpack(os.pread(segment.fileno(), _FORMAT.size, 0)))
