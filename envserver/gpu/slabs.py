"""The slabs -> the arrays that a trainer gets: views of them, or copies that it owns."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.gpu.cuda import Device
from envserver.gpu.staging import SlabLayout, field_bytes
from envserver.protocol import text
from envserver.shm.layout import Layout

_PINNED_BYTES = 8 << 20  # A rollout passes through so much pinned memory at a time.

Arrays = list[Any]  # One for each of `Slabs.columns`.


class Slabs:
    """The trainer allocates the slab, so that its views outlive the pool and a dead copier."""

    def __init__(self, device: Device, layout: Layout) -> None:
        self.device = device
        self._layout = places = SlabLayout(layout)
        with device.active(f"allocating {text.size(places.size)} for the pool's buffers"):
            slab = device.allocate(places.size)
            self._stream = device.new_stream()
        self.pointer: int = slab.ptr
        self.columns, self.rows = places.columns, places.rows
        self._starts = [[slab + offset for offset in offsets] for offsets in places.offsets]
        self._forms = [
            (each.role == "final", each.shape, np.dtype(each.dtype), each.row_bytes)
            for each in self.columns
        ]
        # An owned batch keeps these in one block. Any other array frees its memory by itself.
        self._together = [
            index
            for index, each in enumerate(self.columns)
            if places.is_small[index] and each.role != "final"
        ]
        self._packings: dict[int, tuple[dict[int, int], int]] = {}

    def export(self) -> bytes:
        with self.device.active("sharing the pool's buffers"):
            return self.device.export(self.pointer)

    def views(self, buffer: int, ended: int, stream: int | None) -> Arrays:
        """One buffer's arrays, of which those of the ended table have `ended` rows."""
        array, rows = self.device.array, self.rows[buffer]
        return [
            array(start, (ended if is_final else rows, *shape), dtype, stream)
            for start, (is_final, shape, dtype, _) in zip(
                self._starts[buffer], self._forms, strict=True
            )
        ]

    def copies(self, buffers: Sequence[int], ended: Sequence[int], stream: int | None) -> Arrays:
        """These buffers' arrays, joined, in new memory. They are complete when this returns."""
        device, arrays, moves = self.device, [], []
        rows, starts = [self.rows[each] for each in buffers], [self._starts[b] for b in buffers]
        places, size = self._packing(sum(rows))
        with device.active("copying a batch for the trainer to own"):
            # Never a null pointer, which not every reader of DLPack takes.
            shared = device.allocate_for(stream, size or 1)
            if as_one := len(buffers) == 1 and size:
                moves.append((shared.ptr, starts[0][self._together[0]].ptr, size))
            for index, (is_final, shape, dtype, row_bytes) in enumerate(self._forms):
                total = sum(counts := ended if is_final else rows)
                if index in places or not total * row_bytes:
                    block = shared + places.get(index, 0)
                else:
                    block = device.allocate_for(stream, total * row_bytes)
                arrays.append(device.array(block, (total, *shape), dtype, stream))
                if not (as_one and index in places):
                    target = block.ptr
                    for own, count in zip(starts, counts, strict=True):
                        if part := count * row_bytes:
                            moves.append((target, own[index].ptr, part))
                            target += part
            queue = self._behind_readers(stream)
            for move in moves:
                device.copy(*move, queue)
            device.wait(queue)
        return arrays

    def _packing(self, rows: int) -> tuple[dict[int, int], int]:
        """Where the columns that share a block lie in it, as in the slab; and its size."""
        if rows not in self._packings:
            sizes = (field_bytes(self.columns[index], rows) for index in self._together)
            *offsets, size = itertools.accumulate(sizes, initial=0)
            self._packings[rows] = dict(zip(self._together, offsets, strict=True)), size
        return self._packings[rows]

    def upload(self, array: NDArray[Any]) -> Any:
        """A host array in new memory, for any stream to read. It is complete when this returns."""
        device, source = self.device, array.reshape(-1).view(np.uint8)
        with device.active("copying a rollout for the trainer to own"):
            block, queue = device.allocate_for_anyone(array.nbytes), self._stream.ptr
            for at in range(0, len(source), _PINNED_BYTES):
                device.upload_unpinned(block.ptr + at, source[at : at + _PINNED_BYTES], queue)
            return device.array(block, array.shape, array.dtype)

    def _behind_readers(self, stream: int | None) -> int:
        """A stream whose next work follows every kernel that reads the blocks just reused."""
        if stream is not None:
            return stream
        self.device.wait(None)
        return int(self._stream.ptr)
