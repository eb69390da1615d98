"""The pinned segment -> a slab on the device for each buffer. A copier or a trainer runs this."""

import mmap
from collections.abc import Sequence

import numpy as np

from envserver._native.board import CommandQueue
from envserver.gpu.cuda import Device
from envserver.shm.layout import Layout, round_up

_RESULTS = ("reward", "exact_reward", "terminated", "truncated", "player", "mask", "mask_bits")
_ENDED = ("ended.mask", "ended.mask_bits", "ended.player")
_FIELD_ALIGNMENT = 256  # As cudaMalloc's, so that no library needs to copy a field to align it.
_SLAB_ALIGNMENT = 2 << 20  # CUDA IPC shares whole blocks of this size.


class SlabLayout:
    """Where one buffer's fields lie in its slab. Ended rows are packed from their field's start."""

    def __init__(self, layout: Layout, buffer: int) -> None:
        self.rows = layout.buffer_slices[buffer].stop - layout.buffer_slices[buffer].start
        self.offsets: dict[str, int] = {}
        offset = 0
        for name, column in layout.columns.items():
            hidden = name == "mask_bits" and not layout.plan.shows_mask_bits
            if not hidden and (name in _RESULTS + _ENDED or "obs." in name):
                self.offsets[name] = offset
                offset += round_up(max(self.rows * column.row_bytes, 1), _FIELD_ALIGNMENT)
        self.size = round_up(offset, _SLAB_ALIGNMENT)


def ended_runs(board: CommandQueue, layout: Layout, buffer: int) -> list[tuple[int, int]]:
    """The first row and the count of each slot's entries in a finished buffer's ended table."""
    return [
        (run.row, count)
        for slot, run in enumerate(layout.runs[buffer])
        if (count := min(board.ended_count(slot, buffer), run.count))
    ]


class Uploader:
    """Has a stream for each buffer, and keeps the segment pinned until `close`."""

    def __init__(
        self,
        device: Device,
        memory: mmap.mmap,
        layout: Layout,
        board: CommandQueue,
        slabs: Sequence[int],
    ) -> None:
        self._device = device
        self._layout = layout
        self._board = board
        self._host = np.frombuffer(memory, np.uint8)
        self._address: int = self._host.ctypes.data
        self._slabs = slabs
        self._slab_layouts = [SlabLayout(layout, buffer) for buffer in range(len(slabs))]
        with device.active("pinning the pool's memory"):
            self._streams = [device.new_stream() for _ in slabs]
            device.pin(self._host)

    def start(self, buffer: int) -> None:
        """Queue the copies of a buffer that the workers have finished."""
        slab, stream = self._slab_layouts[buffer], self._streams[buffer].ptr
        every_row = [(self._layout.buffer_slices[buffer].start, slab.rows)]
        ended = ended_runs(self._board, self._layout, buffer)
        with self._device.active("copying a batch"):
            for name, offset in slab.offsets.items():
                column, target = self._layout.columns[name], self._slabs[buffer] + offset
                for row, count in ended if name.startswith("ended.") else every_row:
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
            for stream in self._streams:
                self._device.wait(stream.ptr)
            self._device.unpin(self._host)
