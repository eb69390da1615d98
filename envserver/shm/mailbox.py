"""Calls and their answers, in a file that a pool's owner shares with its workers.

The file is sparse, so it takes memory only for what it holds. Its regions are the current call
with its rows, two copies of the journal, and an answer for each slot. The command rings say when
each may be read, so an interrupted or killed writer never leaves half a message for a reader.
"""

import ctypes
import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from typing import BinaryIO

from envserver.protocol import calls
from envserver.protocol import messages as m
from envserver.protocol.errors import OutOfCapacity
from envserver.shm.layout import round_up

_REGION = 1 << 38
_CALL, _JOURNALS, _ANSWERS = 0, (_REGION, 2 * _REGION), 3 * _REGION
_KEPT_BYTES = 1 << 26  # A longer call or answer gives its memory back.
_LINE = 64
_HEAD = struct.Struct("qq")  # The size of a message, and that of its rows.
_JOURNAL_HEAD = _REGION - _HEAD.size  # Where the journal starts, and its size.
_BEGUN = -1  # In place of an answer's size, before the call's number.

Entry = tuple[calls.Call, bytearray]  # A call and its rows.


def create(slots: int) -> BinaryIO:
    """It is outside /dev/shm, which is often small."""
    libc = ctypes.CDLL(None, use_errno=True)  # Some builds of Python lack os.memfd_create.
    if (descriptor := libc.memfd_create(b"envserver-calls", 1)) < 0:  # MFD_CLOEXEC
        raise OutOfCapacity(f"cannot make the pool's mailbox: {os.strerror(ctypes.get_errno())}")
    file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
    file.truncate(_ANSWERS + slots * _REGION)
    return file


class Mailbox:
    """It closes `descriptor` when it is dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.set_inheritable(descriptor, False)
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._map = mmap.mmap(descriptor, mmap.PAGESIZE)
        self._journal_limit = mmap.PAGESIZE

    # ---- The owner's side. ----

    def post(self, call: calls.Call, rows_bytes: int) -> memoryview:
        """Returns the call's rows, to be filled before it is rung or read once it is answered."""
        body = m.encode(call)
        rows = self._rows(len(body), rows_bytes)
        _HEAD.pack_into(self._map, _CALL, len(body), rows_bytes)
        self._map[_HEAD.size : _HEAD.size + len(body)] = body
        return rows

    def take_answer(self, slot: int) -> m.Answer | m.Failure:
        start = _ANSWERS + slot * _REGION
        size, _ = _HEAD.unpack(self._read(start, _HEAD.size))
        answer = calls.decode_answer(self._read(start + _HEAD.size, size))
        if size > _KEPT_BYTES:
            self._free(start, size)
        return answer

    def finish(self) -> None:
        """The call's rows are no longer needed."""
        if (size := sum(_HEAD.unpack_from(self._map, _CALL))) > _KEPT_BYTES:
            self._free(_CALL, size)

    def remember(self, entry: Entry) -> None:
        """Add to the journal: the lasting calls, which a dead worker's replacement repeats."""
        start, size = _HEAD.unpack(self._read(_JOURNAL_HEAD, _HEAD.size))
        start, record = start or _JOURNALS[0], _pack(entry)
        if size + len(record) > self._journal_limit:
            record = b"".join(map(_pack, _still_in_force([*self.journal(), entry])))
            start, size = sum(_JOURNALS) - start, 0  # A replacement may be reading the old one.
            self._journal_limit = max(2 * len(record), mmap.PAGESIZE)
        self._write(start + size, record)
        self._write(_JOURNAL_HEAD, _HEAD.pack(start, size + len(record)))

    # ---- A worker's side. ----

    def begin(self, slot: int, number: int) -> tuple[calls.Call, memoryview] | None:
        """The slot's call of that number, with its rows; None if a dead worker had begun it."""
        start, begun = _ANSWERS + slot * _REGION, _HEAD.pack(_BEGUN, number)
        if self._read(start, _HEAD.size) == begun:
            return None
        self._write(start, begun)
        size, rows_bytes = _HEAD.unpack_from(self._map, _CALL)
        rows = self._rows(size, rows_bytes)
        return calls.decode_call(self._map[_HEAD.size : _HEAD.size + size]), rows

    def answer(self, slot: int, answer: m.Answer | m.Failure) -> None:
        start, body = _ANSWERS + slot * _REGION, m.encode(answer)
        self._write(start + _HEAD.size, body)
        self._write(start, _HEAD.pack(len(body), 0))

    def journal(self) -> Iterator[Entry]:
        """Oldest first."""
        data, at = self._read(*_HEAD.unpack(self._read(_JOURNAL_HEAD, _HEAD.size))), 0
        while at < len(data):
            size, rows_bytes = _HEAD.unpack_from(data, at)
            body = data[at + _HEAD.size : (at := at + _HEAD.size + size)]
            yield calls.decode_call(body), data[at : (at := at + rows_bytes)]

    # ---- The file. ----

    def _rows(self, message_bytes: int, rows_bytes: int) -> memoryview:
        start = round_up(_HEAD.size + message_bytes, _LINE)
        if start + rows_bytes > len(self._map):
            self._map = mmap.mmap(self._descriptor, 1 << (start + rows_bytes).bit_length())
        return memoryview(self._map)[start : start + rows_bytes]

    def _read(self, start: int, size: int) -> bytearray:
        data, done = bytearray(size), 0
        while done < size:  # One call moves 2 GiB at most.
            done += os.preadv(self._descriptor, [memoryview(data)[done:]], start + done)
        return data

    def _write(self, start: int, data: bytes) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, memoryview(data)[done:], start + done)

    def _free(self, start: int, size: int) -> None:
        with mmap.mmap(self._descriptor, size, offset=start) as region:
            region.madvise(mmap.MADV_REMOVE)


def _pack(entry: Entry) -> bytes:
    body = m.encode(entry[0])
    return _HEAD.pack(len(body), len(entry[1])) + body + entry[1]


def _still_in_force(entries: list[Entry]) -> list[Entry]:
    """Without those whose every env a later call of the same kind has set again."""
    kept, covered = [], dict[object, set[int] | None]()  # None stands for every env.
    for call, rows in reversed(entries):
        later = covered.setdefault(key := (type(call), getattr(call, "name", "")), set())
        ids = None if call.ids is None else set(memoryview(call.ids).cast("q"))
        if later is None or (ids is not None and ids <= later):
            continue
        kept.append((call, rows))
        if ids is None:
            covered[key] = None
        else:
            later |= ids
    return kept[::-1]
