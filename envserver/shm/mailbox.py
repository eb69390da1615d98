"""Calls and their answers, in a file that a pool's owner shares with its workers.

The file is sparse, so it takes memory only for what it holds. Its regions are the current call
with its rows, two copies of the journal, and an answer for each slot. The command rings say when
each may be read, so an interrupted or killed writer never leaves half a message for a reader.
"""

import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from typing import BinaryIO

from envserver.protocol import calls, text
from envserver.protocol import messages as m
from envserver.protocol.errors import OutOfCapacity
from envserver.shm import segment
from envserver.shm.layout import round_up

_LARGEST_REGION = 1 << 38
_CALL, _JOURNALS, _ANSWERS = 0, 1, 3  # The number of each kind's first region.
_KEPT_BYTES = 1 << 26  # A longer call or answer gives its memory back.
_LINE = 64
_HEAD = struct.Struct("qq")  # A message's size, then its rows' size or its call's number.
_JOURNAL_WORD = 2  # In the call's region: (the journal's size << 1 | which copy is current).
_DROPPED_WORD = 3  # There too: the number of a rollout that nobody waits for.
_CALL_START = 32
_BEGUN = -1  # In place of an answer's size.

Entry = tuple[calls.Call, bytearray]  # A call and its rows.


def create(slots: int) -> BinaryIO:
    pages = min(_LARGEST_REGION, segment.largest_file() // (_ANSWERS + slots)) // mmap.PAGESIZE
    return segment.create_sparse("calls", (_ANSWERS + slots) * pages * mmap.PAGESIZE, "the pool")


class Mailbox:
    """It closes `descriptor` when it is dropped."""

    def __init__(self, descriptor: int, slots: int) -> None:
        self._descriptor = descriptor
        os.set_inheritable(descriptor, False)
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._region_bytes = os.fstat(descriptor).st_size // (_ANSWERS + slots)
        self._views: dict[int, memoryview] = {}
        self._words = self._mapped(_CALL, _CALL_START).cast("q")
        self._journal_limit = mmap.PAGESIZE
        self._long_answers: dict[int, int] = {}  # The size of each, by its region.

    # ---- The owner's side. ----

    def post(self, call: calls.Call, rows_bytes: int) -> memoryview:
        """Returns the call's rows, to be filled before it is rung or read once it is answered."""
        body = m.encode(call)
        message, rows = self._call(len(body), rows_bytes)
        self._words[0], self._words[1], message[:] = len(body), rows_bytes, body
        return rows

    def take_answer(self, slot: int, number: int) -> m.Answer | m.Failure:
        size, answered = self._head(slot)
        if answered != number or size <= 0:  # It was never rung, or a replacement skipped it.
            return m.Failure("WorkerCrashed", "a worker died within the call; call reset()")
        answer: m.Answer | m.Failure = calls.decode_answer(self._read(slot, _HEAD.size, size))
        if size > _KEPT_BYTES:
            self._long_answers[_ANSWERS + slot] = size
        return answer

    def finish(self) -> None:
        """The call's rows and answers are no longer needed."""
        while self._long_answers:
            self._free(*self._long_answers.popitem())
        if (size := self._words[0] + self._words[1]) > _KEPT_BYTES:
            self._free(_CALL, size)

    def drop_rollout(self, number: int) -> None:
        """Any thread may call it, even before that rollout is posted."""
        self._words[_DROPPED_WORD] = number

    def remember(self, entry: Entry) -> None:
        """Add to the journal: the lasting calls, which a dead worker's replacement repeats."""
        (size, copy), record = divmod(self._words[_JOURNAL_WORD], 2), _pack(entry)
        if size + len(record) > self._journal_limit:
            record = b"".join(map(_pack, _still_in_force([*self.journal(), entry])))
            size, copy = 0, 1 - copy  # A replacement may be reading the old one.
            self._journal_limit = max(2 * len(record), mmap.PAGESIZE)
        self._mapped(_JOURNALS + copy, size + len(record))[size:] = record
        self._words[_JOURNAL_WORD] = 2 * (size + len(record)) + copy

    # ---- A worker's side. Its calls are numbered. ----

    def has_answer(self, slot: int, number: int) -> bool:
        size, answered = self._head(slot)
        return answered == number and size > 0

    def is_dropped(self, rollout: calls.Rollout) -> bool:
        return self._words[_DROPPED_WORD] == rollout.number

    def begin(self, slot: int, number: int) -> tuple[calls.Call, memoryview] | None:
        """The call, with its rows; None if it was lost with a dead worker that had begun it."""
        again = self._head(slot) == (_BEGUN, number)
        self._write(slot, 0, _HEAD.pack(_BEGUN, number))
        message, rows = self._call(self._words[0], self._words[1])
        call = calls.decode_call(message)
        return None if again and not call.restarts else (call, rows)

    def answer(self, slot: int, number: int, answer: m.Answer | m.Failure) -> None:
        if _HEAD.size + len(body := m.encode(answer)) > self._region_bytes:
            body = m.encode(m.Failure.of(self._too_long(len(body))))
        self._write(slot, _HEAD.size, body)
        self._write(slot, 0, _HEAD.pack(len(body), number))

    def journal(self) -> Iterator[Entry]:
        """Oldest first."""
        size, copy = divmod(self._words[_JOURNAL_WORD], 2)
        data, at = bytearray(self._mapped(_JOURNALS + copy, size)), 0
        while at < len(data):
            size, rows_bytes = _HEAD.unpack_from(data, at)
            body = data[at + _HEAD.size : (at := at + _HEAD.size + size)]
            yield calls.decode_call(body), data[at : (at := at + rows_bytes)]

    # ---- The file. Answers are not mapped, since each mapping would hold a descriptor. ----

    def _call(self, message_bytes: int, rows_bytes: int) -> tuple[memoryview, memoryview]:
        start = round_up(_CALL_START + message_bytes, _LINE)
        view = self._mapped(_CALL, start + rows_bytes)
        return view[_CALL_START : _CALL_START + message_bytes], view[start:]

    def _mapped(self, region: int, size: int) -> memoryview:
        if region not in self._views or len(self._views[region]) < size:
            if size > self._region_bytes:
                raise self._too_long(size)
            length = min(max(2 * size, mmap.PAGESIZE), self._region_bytes)
            memory = mmap.mmap(self._descriptor, length, offset=region * self._region_bytes)
            self._views[region] = memoryview(memory)
        return self._views[region][:size]

    def _head(self, slot: int) -> tuple[int, int]:
        start = (_ANSWERS + slot) * self._region_bytes
        return _HEAD.unpack(os.pread(self._descriptor, _HEAD.size, start))

    def _read(self, slot: int, at: int, size: int) -> bytearray:
        data, done, start = bytearray(size), 0, (_ANSWERS + slot) * self._region_bytes + at
        while done < size:  # One call moves 2 GiB at most.
            done += os.preadv(self._descriptor, [memoryview(data)[done:]], start + done)
        return data

    def _write(self, slot: int, at: int, data: bytes) -> None:
        done, start = 0, (_ANSWERS + slot) * self._region_bytes + at
        while done < len(data):
            done += os.pwrite(self._descriptor, memoryview(data)[done:], start + done)

    def _free(self, region: int, size: int) -> None:
        """All but its first page, which has its head."""
        with mmap.mmap(self._descriptor, size, offset=region * self._region_bytes) as memory:
            memory.madvise(mmap.MADV_REMOVE, mmap.PAGESIZE)

    def _too_long(self, size: int) -> OutOfCapacity:
        return OutOfCapacity(
            f"a call takes {text.size(size)}, and the limit on the size of a file leaves "
            f"{text.size(self._region_bytes)}; name fewer envs, or raise `ulimit -f`"
        )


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
