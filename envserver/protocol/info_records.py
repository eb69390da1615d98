"""Python envs' infos, as they lie in shared memory: records, each after its length as a uint32.

A record is one run's infos for one step. Records may be joined in any number and order.
"""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

Form = Literal["dict", "number", "scalar", "array", "object"]  # A "number" is Python's own.

# Entries with this path are no infos: each packed value lists the objects of an observation.
OBSERVATION = b""


class Entries(Struct, array_like=True, gc=False):
    """The values of one type that some envs have under one key.

    native/binding/info_columns.h writes these fields, in this order.
    """

    path: bytes  # The key and those of the dicts around it, outermost first: a packed tuple.
    form: Form
    dtype: str
    shape: tuple[int, ...]
    final: bool  # From a step that a same-step reset followed.
    ids: bytes  # int64, pool-wide and ascending.
    data: bytes = b""  # A row for each id.
    objects: tuple[bytes, ...] = ()  # Or a packed value for each.


class Spill(Struct):
    """In place of infos that did not fit: the trainer asks their worker for them."""

    first: int
    count: int


Record = list[Entries] | Spill

_decode = msgspec.msgpack.Decoder(Record).decode


def write(record: Record) -> bytes:
    body = msgspec.msgpack.encode(record)
    return len(body).to_bytes(4, "little") + body


def read(data: bytes) -> Iterator[Record]:
    end = 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        yield _decode(data[start:end])
