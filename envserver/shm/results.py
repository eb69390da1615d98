"""One buffer's results in a segment -> one frame -> one slot's rows of another segment.

A frame is each result column's rows, then the used rows of each column of the ended table, then
the notes: end to end, in the layout's order. Rewards and flags are often the same for every env,
and such a column travels as one row.
"""

import mmap
from typing import Any

import numpy as np

from envserver.protocol import wire
from envserver.shm.columns import Column
from envserver.shm.layout import Layout, Run

_NARROW_BYTES = 8  # Wider rows are seldom all alike, and cost more to compare.
_LONG_COPY_BYTES = 1 << 22
_LENGTH_BYTES = 4  # Before a run's notes.


def _columns(layout: Layout) -> tuple[list[Column], list[Column]]:
    return layout.of_role("result"), layout.of_role("final")


def frame_bytes(layout: Layout, envs: int, ended: int) -> int:
    """The size of a frame for so many envs and ended episodes, at its longest, without notes."""
    per_env, per_ending = (sum(column.row_bytes for column in each) for each in _columns(layout))
    return envs * per_env + ended * per_ending


class Packer:
    """Gathers one buffer from all of its workers."""

    def __init__(self, memory: mmap.mmap, layout: Layout, buffer: int) -> None:
        raw, rows = memoryview(memory), layout.buffer_slices[buffer]
        results, endings = _columns(layout)
        runs, notes = layout.runs[buffer], layout.columns.get("notes")
        self._whole = [raw[each.span(rows.start, rows.stop - rows.start)] for each in results]
        self._narrow = [
            (place, view, view[size:], view[:size])
            for place, (column, view) in enumerate(zip(results, self._whole, strict=True))
            if place < wire.MAX_UNIFORM and (size := column.row_bytes) <= _NARROW_BYTES and view
        ]
        self._is_long = sum(map(len, self._whole)) > _LONG_COPY_BYTES
        self._endings = [
            (slot, raw[column.span(run.row, run.count)], column.row_bytes)
            for column in endings
            for slot, run in enumerate(runs)
        ]
        self._notes = [raw[notes.span(run.row, run.count)] for run in runs if notes]

    def pack(self, ended: list[int]) -> tuple[wire.Contents, Any]:
        """`ended` is each worker's count of ended episodes. The frame is a copy."""
        pieces, uniform, noted = self._whole.copy(), 0, 0
        for place, rows, later_rows, first_row in self._narrow:
            if rows.tobytes().startswith(later_rows):
                pieces[place] = first_row
                uniform |= 1 << place
        if total := sum(ended):
            pieces += [rows[: ended[slot] * size] for slot, rows, size in self._endings]
        for area in self._notes:
            pieces.append(area[_LENGTH_BYTES:][: int.from_bytes(area[:_LENGTH_BYTES], "little")])
            noted += len(pieces[-1])
        if self._is_long:  # NumPy lets other threads run meanwhile.
            return (total, noted, uniform), np.concatenate([np.asarray(each) for each in pieces])
        return (total, noted, uniform), b"".join(pieces)


class Unpacker:
    """Fills one run. The frame's first env was row `their_row` where it was packed."""

    def __init__(self, memory: mmap.mmap, layout: Layout, run: Run, their_row: int) -> None:
        raw, (results, endings) = memoryview(memory), _columns(layout)
        self._count = run.count
        self._whole = [(raw[each.span(run.row, run.count)], each.row_bytes) for each in results]
        self._endings = [(raw[each.span(run.row, run.count)], each.row_bytes) for each in endings]
        self._ending_bytes = frame_bytes(layout, 0, 1)
        notes = layout.columns.get("notes")
        self._notes = raw[notes.span(run.row, run.count) if notes else slice(0)]
        self._ended_rows = np.frombuffer(
            raw[layout.columns["ended.rows"].span(run.row, run.count)], np.int32
        )
        self._shift = run.row - their_row

    def unpack(self, contents: wire.Contents, frame: Any) -> None:
        """Doing it again changes nothing. A frame that does not fit raises ValueError."""
        (ended, noted, uniform), frame, at = contents, memoryview(frame), 0
        for rows, size in self._whole:
            if uniform & 1:
                rows[:] = frame[at : at + size].tobytes() * self._count
                at += size
            else:
                rows[:] = frame[at : (at := at + len(rows))]
            uniform >>= 1
        if len(frame) != at + ended * self._ending_bytes + noted or ended > self._count:
            raise ValueError("the frame is not as long as its header says")
        if ended:
            for rows, row_bytes in self._endings:
                size = ended * row_bytes
                rows[:size] = frame[at : at + size]
                at += size
            if self._shift:
                self._ended_rows[:ended] += self._shift
        if self._notes:
            self._notes[_LENGTH_BYTES : _LENGTH_BYTES + noted] = frame[at:]
            self._notes[:_LENGTH_BYTES] = noted.to_bytes(_LENGTH_BYTES, "little")
