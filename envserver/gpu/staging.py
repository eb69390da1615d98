"""The pinned segment -> a slab on the device. A copier or a trainer runs this."""

import contextlib
import mmap

import numpy as np

from envserver._native.queue import CommandQueue
from envserver.gpu.cuda import Device, Stream
from envserver.shm.columns import Column
from envserver.shm.layout import Layout, round_up

_FIELD_ALIGNMENT = 256  # As cudaMalloc's, so that no library needs to copy a field to align it.
_SLAB_ALIGNMENT = 2 << 20  # CUDA IPC shares whole blocks of this size.
# A buffer's columns of up to this many bytes travel as one. Few of the ended table's rows are used.
_SMALL_BYTES = {"result": 16 << 10, "final": 128 << 10}


class SlabLayout:
    """Where each buffer's columns lie in the slab. Ended rows are packed from a column's start.

    The small columns of all buffers come first, and within a buffer results precede ended rows.
    """

    def __init__(self, layout: Layout) -> None:
        self.columns = [column for column in layout.columns.values() if column.on_device]
        self.columns.sort(key=lambda column: column.role == "final")
        self.rows = [layout.size_of([buffer]) for buffer in range(len(layout.runs))]
        most = max(self.rows)
        self.is_small = [most * each.row_bytes <= _SMALL_BYTES[each.role] for each in self.columns]
        self.offsets = [[0] * len(self.columns) for _ in self.rows]  # By buffer, then column.
        self.small_size = self._place(True, 0)
        self.size = round_up(self._place(False, self.small_size), _SLAB_ALIGNMENT)

    def _place(self, small: bool, offset: int) -> int:
        for offsets, rows in zip(self.offsets, self.rows, strict=True):
            for index, column in enumerate(self.columns):
                if self.is_small[index] == small:
                    offsets[index] = offset
                    offset += field_bytes(column, rows)
        return offset


def field_bytes(column: Column, rows: int) -> int:
    return round_up(max(rows * column.row_bytes, 1), _FIELD_ALIGNMENT)


class Uploader:
    """Gives each copy in flight a stream of its own, and keeps the segment pinned until `close`.

    Call `start`, `has_landed` and `finish` with the device active.
    """

    def __init__(
        self, device: Device, memory: mmap.mmap, layout: Layout, queue: CommandQueue, slab: int
    ) -> None:
        self._device, self._queue, self._slab = device, queue, slab
        places = SlabLayout(layout)
        self._rows = places.rows
        self._first_rows = [[run.row for run in runs] for runs in layout.runs]
        self._columns = [
            [
                (column.role == "final", small, column.offset, column.row_bytes, offset)
                for column, small, offset in zip(places.columns, places.is_small, row, strict=True)
            ]
            for row in places.offsets
        ]
        # Small columns are gathered here, as they will lie in the slab.
        mirror = mmap.mmap(-1, round_up(places.small_size or 1, mmap.PAGESIZE))
        self._pinned = [np.frombuffer(each, np.uint8) for each in (memory, mirror)]
        self._segment, self._mirror = (each.data for each in self._pinned)
        self._segment_start, self._mirror_start = (each.ctypes.data for each in self._pinned)
        self._busy: dict[int, Stream] = {}  # By buffer.
        with device.active("pinning the pool's memory"), contextlib.ExitStack() as undo:
            self._idle = [device.new_stream() for _ in layout.runs[:2]]
            for each in self._pinned:
                device.pin(each)
                undo.callback(device.unpin, each)
            undo.pop_all()

    def start(self, buffer: int) -> None:
        """Queue the copies of a buffer that the workers have finished."""
        # If it is busy, these must land after the copies that they outdate.
        if buffer not in self._busy:
            self._busy[buffer] = self._idle.pop() if self._idle else self._device.new_stream()
        stream, upload = self._busy[buffer].ptr, self._device.upload
        firsts = self._first_rows[buffer]
        every_row = [(firsts[0], self._rows[buffer])]
        ended = [
            run for run in zip(firsts, self._queue.ended_counts(buffer), strict=True) if run[1]
        ]
        start = stop = -1  # Of what is gathered.
        for is_final, is_small, column, row_bytes, target in self._columns[buffer]:
            for row, count in ended if is_final else every_row:
                source, size = column + row * row_bytes, count * row_bytes
                if is_small:
                    start, stop = target if start < 0 else start, target + size
                    self._mirror[target:stop] = self._segment[source : source + size]
                elif size:
                    upload(self._slab + target, self._segment_start + source, size, stream)
                target += size
        if stop > start:
            upload(self._slab + start, self._mirror_start + start, stop - start, stream)

    def has_landed(self, buffer: int) -> bool:
        """As `finish`, if that would take no waiting."""
        if landed := self._device.is_idle(self._busy[buffer].ptr):
            self._idle.append(self._busy.pop(buffer))
        return landed

    def finish(self, buffer: int) -> None:
        """After this the slab is whole, and the workers may write the buffer's rows again."""
        if buffer in self._busy:
            self._device.wait(self._busy[buffer].ptr)
            self._idle.append(self._busy.pop(buffer))

    def close(self) -> None:
        with self._device.active("unpinning the pool's memory"):
            for stream in list(self._busy.values()):
                self._device.wait(stream.ptr)
            for each in self._pinned:
                self._device.unpin(each)
