"""One buffer's results in a segment -> one frame -> one slot's rows of another segment.

A frame is each result column's rows, then the used rows of each column of the ended table, then
the notes: end to end, in the layout's order.
"""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.protocol.errors import EnvServerError
from envserver.shm.layout import Column, Layout, Run

_NOT_RESULTS = ("action", "reset", "seed", "notes", "last", "ended")
_LENGTH_BYTES = 4  # Before a run's notes.


def _columns(layout: Layout) -> tuple[list[Column], list[Column]]:
    """Those with a row for each env, and those of the ended table."""
    named = [(name.partition(".")[0], column) for name, column in layout.columns.items()]
    return (
        [column for family, column in named if family not in _NOT_RESULTS],
        [column for family, column in named if family == "ended"],
    )


def frame_bytes(layout: Layout, envs: int, ended: int) -> int:
    """The size of a frame for so many envs and ended episodes, without its notes."""
    per_env, per_ending = (sum(column.row_bytes for column in each) for each in _columns(layout))
    return envs * per_env + ended * per_ending


def span(column: Column, row: int, count: int) -> slice:
    """Where some rows of a column lie in the segment."""
    start = column.offset + row * column.row_bytes
    return slice(start, start + count * column.row_bytes)


class Packer:
    """Gathers one buffer from all of its workers."""

    def __init__(self, memory: mmap.mmap, layout: Layout, buffer: int) -> None:
        raw, rows = np.frombuffer(memory, np.uint8), layout.buffer_slices[buffer]
        results, endings = _columns(layout)
        runs, notes = layout.runs[buffer], layout.columns.get("notes")
        self._whole = [raw[span(each, rows.start, rows.stop - rows.start)] for each in results]
        self._room = [run.count for run in runs]
        self._endings = [
            (slot, raw[span(column, run.row, run.count)], column.row_bytes)
            for column in endings
            for slot, run in enumerate(runs)
        ]
        self._notes = [raw[span(notes, run.row, run.count)] for run in runs if notes and run.count]

    def pack(self, ended: list[int]) -> tuple[int, int, NDArray[np.uint8]]:
        """From each worker's count of ended episodes: their sum, the notes' size, the frame."""
        ended = list(map(min, ended, self._room))
        pieces, noted = self._whole, 0
        if total := sum(ended):
            pieces = pieces + [rows[: ended[slot] * size] for slot, rows, size in self._endings]
        if self._notes:
            notes = [
                area[_LENGTH_BYTES:][: int.from_bytes(area[:_LENGTH_BYTES].data, "little")]
                for area in self._notes
            ]
            pieces, noted = pieces + notes, sum(map(len, notes))
        return total, noted, np.concatenate(pieces)


class Unpacker:
    """Fills one run. The frame's first env was row `their_row` where it was packed."""

    def __init__(self, memory: mmap.mmap, layout: Layout, run: Run, their_row: int) -> None:
        raw, (results, endings) = memoryview(memory), _columns(layout)
        self._whole: list[tuple[memoryview, slice]] = []
        self.least_bytes = 0
        for column in results:
            start, self.least_bytes = (
                self.least_bytes,
                self.least_bytes + run.count * column.row_bytes,
            )
            self._whole.append(
                (raw[span(column, run.row, run.count)], slice(start, self.least_bytes))
            )
        self._endings = [(raw[span(each, run.row, run.count)], each.row_bytes) for each in endings]
        self._ending_bytes = frame_bytes(layout, 0, 1)
        notes = layout.columns.get("notes")
        self._notes = raw[span(notes, run.row, run.count) if notes else slice(0)]
        self._ended_rows = np.frombuffer(
            raw[span(layout.columns["ended.rows"], run.row, run.count)], np.int32
        )
        self._shift = run.row - their_row

    def unpack(self, ended: int, noted: int, frame: Any) -> None:
        """Doing it again changes nothing."""
        frame, at = memoryview(frame), self.least_bytes
        if (
            len(frame) != at + ended * self._ending_bytes + noted
            or ended > len(self._ended_rows)
            or noted > max(len(self._notes) - _LENGTH_BYTES, 0)
        ):
            raise EnvServerError("the server's results do not fit the pool's layout")
        for rows, source in self._whole:
            rows[:] = frame[source]
        if ended:
            for rows, row_bytes in self._endings:
                size = ended * row_bytes
                rows[:size] = frame[at : at + size]
                at += size
            if self._shift:
                self._ended_rows[:ended] += self._shift
        if self._notes:
            self._notes[:_LENGTH_BYTES] = noted.to_bytes(_LENGTH_BYTES, "little")
            self._notes[_LENGTH_BYTES : _LENGTH_BYTES + noted] = frame[at:]
