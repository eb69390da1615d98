"""The slabs -> the arrays that a trainer gets: views of them, or copies that it owns."""

from collections.abc import Sequence
from typing import Any

from envserver.gpu.cuda import Device
from envserver.gpu.staging import SlabLayout
from envserver.protocol import text
from envserver.shm.layout import Layout

Arrays = dict[str, Any]  # By the name of their column.


class Slabs:
    """The trainer allocates them, so that its views outlive the pool and a dead copier."""

    def __init__(self, device: Device, layout: Layout) -> None:
        self.device = device
        self._columns = layout.columns
        self._layouts = [SlabLayout(layout, buffer) for buffer in range(len(layout.runs))]
        size = text.size(sum(slab.size for slab in self._layouts))
        with device.active(f"allocating {size} for the pool's buffers"):
            self._slabs = [device.allocate(slab.size) for slab in self._layouts]
            self._stream = device.new_stream()
        self.pointers: list[int] = [slab.ptr for slab in self._slabs]

    def export(self) -> list[bytes]:
        with self.device.active("sharing the pool's buffers"):
            return [self.device.export(pointer) for pointer in self.pointers]

    def views(self, buffer: int, ended: int) -> Arrays:
        """One buffer's arrays, of which those of the ended table have `ended` rows."""
        slab, layout = self._slabs[buffer], self._layouts[buffer]
        return {
            name: self._array(name, slab + offset, self._rows(name, buffer, ended))
            for name, offset in layout.offsets.items()
        }

    def copies(self, buffers: Sequence[int], ended: Sequence[int], stream: int | None) -> Arrays:
        """These buffers' arrays, joined, in new memory. They are complete when this returns."""
        device, arrays, moves = self.device, {}, []
        with device.active("copying a batch for the trainer to own"):
            for name in self._layouts[0].offsets:
                row_bytes = self._columns[name].row_bytes
                counts = [self._rows(name, *pair) for pair in zip(buffers, ended, strict=True)]
                # Never a null pointer, which not every reader of DLPack takes.
                block = device.allocate_for(stream, max(sum(counts) * row_bytes, 1))
                arrays[name], target = self._array(name, block, sum(counts)), block.ptr
                for buffer, count in zip(buffers, counts, strict=True):
                    if size := count * row_bytes:
                        source = self.pointers[buffer] + self._layouts[buffer].offsets[name]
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

    def _rows(self, name: str, buffer: int, ended: int) -> int:
        return ended if name.startswith("ended.") else self._layouts[buffer].rows

    def _array(self, name: str, pointer: Any, rows: int) -> Any:
        column = self._columns[name]
        return self.device.array(pointer, (rows, *column.shape), column.dtype)
