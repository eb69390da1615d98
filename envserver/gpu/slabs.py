"""The slabs -> the arrays that a trainer gets: views of them, or copies that it owns."""

from collections.abc import Sequence
from typing import Any

from envserver.gpu.cuda import Device
from envserver.gpu.staging import SlabLayout
from envserver.protocol import text
from envserver.shm.columns import Column
from envserver.shm.layout import Layout

Arrays = dict[str, Any]  # By the name of their column.


class Slabs:
    """The trainer allocates the slab, so that its views outlive the pool and a dead copier."""

    def __init__(self, device: Device, layout: Layout) -> None:
        self.device = device
        self._layout = SlabLayout(layout)
        with device.active(f"allocating {text.size(self._layout.size)} for the pool's buffers"):
            self._slab = device.allocate(self._layout.size)
            self._stream = device.new_stream()
        self.pointer: int = self._slab.ptr

    def export(self) -> bytes:
        with self.device.active("sharing the pool's buffers"):
            return self.device.export(self.pointer)

    def views(self, buffer: int, ended: int) -> Arrays:
        """One buffer's arrays, of which those of the ended table have `ended` rows."""
        offsets = self._layout.offsets[buffer]
        return {
            each.name: self._array(
                each, self._slab + offsets[each.name], self._rows(each, buffer, ended)
            )
            for each in self._layout.columns
        }

    def copies(self, buffers: Sequence[int], ended: Sequence[int], stream: int | None) -> Arrays:
        """These buffers' arrays, joined, in new memory. They are complete when this returns."""
        device, arrays, moves = self.device, {}, []
        with device.active("copying a batch for the trainer to own"):
            for column in self._layout.columns:
                counts = [self._rows(column, *pair) for pair in zip(buffers, ended, strict=True)]
                # Never a null pointer, which not every reader of DLPack takes.
                block = device.allocate_for(stream, max(sum(counts) * column.row_bytes, 1))
                arrays[column.name], target = self._array(column, block, sum(counts)), block.ptr
                for buffer, count in zip(buffers, counts, strict=True):
                    if size := count * column.row_bytes:
                        source = self.pointer + self._layout.offsets[buffer][column.name]
                        moves.append((target, source, size))
                        target += size
            queue = self._behind_readers(stream)
            for move in moves:
                device.copy(*move, queue)
            device.wait(queue)
        return arrays

    def _behind_readers(self, stream: int | None) -> int:
        """A stream whose next work follows every kernel that reads the blocks just reused."""
        if stream is not None:
            return stream
        self.device.wait(None)
        return int(self._stream.ptr)

    def _rows(self, column: Column, buffer: int, ended: int) -> int:
        return ended if column.role == "final" else self._layout.rows[buffer]

    def _array(self, column: Column, pointer: Any, rows: int) -> Any:
        return self.device.array(pointer, (rows, *column.shape), column.dtype)
