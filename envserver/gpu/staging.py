"""The pinned segment -> a slab on the device. A copier or a trainer runs this."""

import mmap

import numpy as np

from envserver._native.queue import CommandQueue
from envserver.gpu.cuda import Device
from envserver.protocol.spec import MAX_BUFFERS
from envserver.shm.layout import Layout, round_up

_FIELD_ALIGNMENT = 256  # As cudaMalloc's, so that no library needs to copy a field to align it.
_SLAB_ALIGNMENT = 2 << 20  # CUDA IPC shares whole blocks of this size.


class SlabLayout:
    """Where each buffer's fields lie in the slab. Ended rows are packed from a field's start."""

    def __init__(self, layout: Layout) -> None:
        self.columns = [column for column in layout.columns.values() if column.on_device]
        self.rows = [layout.size_of([buffer]) for buffer in range(len(layout.runs))]
        self.offsets: list[dict[str, int]] = []
        offset = 0
        for rows in self.rows:
            self.offsets.append({})
            for column in self.columns:
                self.offsets[-1][column.name] = offset
                offset += round_up(max(rows * column.row_bytes, 1), _FIELD_ALIGNMENT)
        self.size = round_up(offset, _SLAB_ALIGNMENT)


class Uploader:
    """Copies each buffer on a stream of its own, and keeps the segment pinned until `close`."""

    def __init__(
        self, device: Device, memory: mmap.mmap, layout: Layout, queue: CommandQueue, slab: int
    ) -> None:
        self._device, self._layout, self._queue = device, layout, queue
        self._host = np.frombuffer(memory, np.uint8)
        self._address: int = self._host.ctypes.data
        self._slab, self._slab_layout = slab, SlabLayout(layout)
        with device.active("pinning the pool's memory"):
            streams = [device.new_stream() for _ in layout.runs[:MAX_BUFFERS]]
            self._streams = [streams[b % len(streams)] for b in range(len(layout.runs))]
            device.pin(self._host)

    def start(self, buffer: int) -> None:
        """Queue the copies of a buffer that the workers have finished."""
        slab, stream, runs = self._slab_layout, self._streams[buffer].ptr, self._layout.runs[buffer]
        every_row = [(runs[0].row, slab.rows[buffer])]
        counts = self._queue.ended_counts(buffer)
        ended = [(run.row, count) for run, count in zip(runs, counts, strict=True) if count]
        with self._device.active("copying a batch"):
            for column in slab.columns:
                target = self._slab + slab.offsets[buffer][column.name]
                for row, count in ended if column.role == "final" else every_row:
                    if size := count * column.row_bytes:
                        source = self._address + column.offset + row * column.row_bytes
                        self._device.upload(target, source, size, stream)
                        target += size

    def finish(self, buffer: int) -> None:
        """After this the slab is whole, and the workers may write the buffer's rows again."""
        with self._device.active("copying a batch"):
            self._device.wait(self._streams[buffer].ptr)

    def close(self) -> None:
        with self._device.active("unpinning the pool's memory"):
            for stream in self._streams[:MAX_BUFFERS]:
                self._device.wait(stream.ptr)
            self._device.unpin(self._host)
