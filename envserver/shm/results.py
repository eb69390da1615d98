"""One buffer's results in a segment -> one frame -> one slot's rows of another segment.

A frame is each result column's rows, then the used rows of each column of the ended table, then
the infos: end to end, in the layout's order. Rewards and flags are often the same for every env,
and such a column travels as one row. Frame stacks travel as stacks.py says. A frame that has pixels
is compressed, where that pays.
"""

import mmap
from typing import Any

import lz4.block
import numpy as np
from numpy.typing import NDArray

from envserver.protocol import wire
from envserver.shm import stacks
from envserver.shm.columns import Column
from envserver.shm.layout import Layout, Run

_NARROW_BYTES = 8  # Wider rows are seldom all alike, and cost more to compare.
_LONG_COPY_BYTES = 1 << 22
_LEAST_PIXELS = 1024  # Bytes in one env's uint8 array, for it to be taken as a picture.
_MOST_COMPRESSED = 1 << 30  # LZ4's blocks are under 2 GiB.
_RETRY_FRAMES = 32  # After one that did not shrink by a quarter, so many travel as they are.
_LENGTH_BYTES = 4  # Before a run's infos.


def _columns(layout: Layout) -> tuple[list[Column], list[Column]]:
    return layout.of_role("result"), layout.of_role("final")


def _stacks(layout: Layout, first_column: memoryview, envs: int) -> NDArray[Any] | None:
    frames = layout.plan.spec.frame_stack
    return stacks.view(first_column, envs, frames) if frames > 1 else None


def frame_bytes(layout: Layout, envs: int, ended: int) -> int:
    """The size of a frame for so many envs and ended episodes, at its longest, without infos."""
    per_env, per_ending = (sum(column.row_bytes for column in each) for each in _columns(layout))
    return envs * per_env + ended * per_ending


class Packer:
    """Gathers one buffer from all of its workers.

    If the frames cross a `network`, each is made short, and relies on the one before it arriving.
    """

    def __init__(self, memory: mmap.mmap, layout: Layout, buffer: int, network: bool) -> None:
        raw, rows = memoryview(memory), layout.buffer_slices[buffer]
        results, endings = _columns(layout)
        runs, infos = layout.runs[buffer], layout.columns.get("packed_infos")
        self._whole = [raw[each.span(rows.start, rows.stop - rows.start)] for each in results]
        self._stacks = _stacks(layout, self._whole[0], rows.stop - rows.start)
        self._network = network
        self._stacks_sent: NDArray[Any] | None = None
        self._compresses = network and any(
            each.dtype == "uint8" and each.row_bytes >= _LEAST_PIXELS for each in results
        )
        self._plain_frames = 0
        self._narrow = [
            (place, view, view[size:], view[:size])
            for place, (column, view) in enumerate(zip(results, self._whole, strict=True))
            if place < wire.MAX_UNIFORM and (size := column.row_bytes) <= _NARROW_BYTES and view
            if place or self._stacks is None
        ]
        self._is_long = sum(map(len, self._whole)) > _LONG_COPY_BYTES
        self._endings = [
            (slot, raw[column.span(run.row, run.count)], column.row_bytes)
            for column in endings
            for slot, run in enumerate(runs)
        ]
        self._infos = [raw[infos.span(run.row, run.count)] for run in runs if infos]

    def pack(self, ended: list[int]) -> tuple[wire.Contents, Any]:
        """`ended` is each worker's count of ended episodes. The frame is a copy."""
        pieces, uniform, info_bytes = self._whole.copy(), 0, 0
        for place, rows, later_rows, first_row in self._narrow:
            if rows.tobytes().startswith(later_rows):
                pieces[place] = first_row
                uniform |= 1 << place
        if self._stacks is not None:
            pieces[:1] = stacks.encode(self._stacks, self._stacks_sent)
            self._stacks_sent = self._stacks.copy() if self._network else None
        if total := sum(ended):
            pieces += [rows[: ended[slot] * size] for slot, rows, size in self._endings]
        for area in self._infos:
            pieces.append(area[_LENGTH_BYTES:][: int.from_bytes(area[:_LENGTH_BYTES], "little")])
            info_bytes += len(pieces[-1])
        # NumPy lets other threads run meanwhile.
        frame: Any = (
            np.concatenate([*map(np.asarray, pieces)]) if self._is_long else b"".join(pieces)
        )
        if self._compresses and (shorter := self._compress(frame)):
            return (total, info_bytes, uniform, len(frame)), shorter
        return (total, info_bytes, uniform, 0), frame

    def start_over(self) -> None:
        """The frames so far may not have been read."""
        self._stacks_sent = None

    def _compress(self, frame: Any) -> bytes | None:
        if self._plain_frames or len(frame) > _MOST_COMPRESSED:
            self._plain_frames = max(self._plain_frames - 1, 0)
            return None
        shorter: bytes = lz4.block.compress(frame, store_size=False)
        if 4 * len(shorter) > 3 * len(frame):
            self._plain_frames = _RETRY_FRAMES
            return None
        return shorter


class Unpacker:
    """Fills one run. The frame's first env was row `their_row` where it was packed."""

    def __init__(self, memory: mmap.mmap, layout: Layout, run: Run, their_row: int) -> None:
        raw, (results, endings) = memoryview(memory), _columns(layout)
        self._count = run.count
        self._whole = [(raw[each.span(run.row, run.count)], each.row_bytes) for each in results]
        self._endings = [(raw[each.span(run.row, run.count)], each.row_bytes) for each in endings]
        self._stacks = _stacks(layout, self._whole[0][0], run.count)
        self._decoded: tuple[object, tuple[NDArray[Any], int]] | None = None  # With its frame.
        if self._stacks is not None:
            del self._whole[0]
        self._ending_bytes = frame_bytes(layout, 0, 1)
        infos = layout.columns.get("packed_infos")
        self._infos = raw[infos.span(run.row, run.count) if infos else slice(0)]
        self._ended_rows = np.frombuffer(
            raw[layout.columns["ended.rows"].span(run.row, run.count)], np.int32
        )
        self._shift = run.row - their_row

    def unpack(self, contents: wire.Contents, frame: Any) -> None:
        """Doing it again changes nothing. A frame that does not fit raises ValueError."""
        (ended, info_bytes, uniform, whole), given, at = contents, frame, 0
        frame = memoryview(_decompress(frame, whole) if whole else frame)
        if self._stacks is not None:
            if not self._decoded or self._decoded[0] is not given:  # It reads the rows' old values.
                self._decoded = given, stacks.decode(frame, self._stacks)
            (self._stacks[...], at), uniform = self._decoded[1], uniform >> 1
        for rows, size in self._whole:
            if uniform & 1:
                rows[:] = frame[at : at + size].tobytes() * self._count
                at += size
            else:
                rows[:] = frame[at : (at := at + len(rows))]
            uniform >>= 1
        if len(frame) != at + ended * self._ending_bytes + info_bytes or ended > self._count:
            raise ValueError("the frame is not as long as its header says")
        if ended:
            for rows, row_bytes in self._endings:
                size = ended * row_bytes
                rows[:size] = frame[at : at + size]
                at += size
            if self._shift:
                self._ended_rows[:ended] += self._shift
        if self._infos:
            self._infos[_LENGTH_BYTES : _LENGTH_BYTES + info_bytes] = frame[at:]
            self._infos[:_LENGTH_BYTES] = info_bytes.to_bytes(_LENGTH_BYTES, "little")


def _decompress(frame: Any, size: int) -> bytes:
    try:
        return lz4.block.decompress(frame, min(size, _MOST_COMPRESSED))  # type: ignore[no-any-return]
    except lz4.block.LZ4BlockError as error:
        raise ValueError(error) from None
