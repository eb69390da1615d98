"""Arrays that belong to no pool: pinned memory -> a device."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.gpu.cuda import Device, Stream, stream_handle

_Bytes = NDArray[np.uint8]
_copy_streams = threading.local()  # By the device's name.


class Upload:
    """Arrays that are made within `take`'s memory go to the device with no copy on the host."""

    def __init__(self, device: Device, stream: Stream) -> None:
        """`stream` is the only one that will read the arrays; with None, any may."""
        self._device, self._reader = device, stream_handle(stream)
        self._pinned: list[_Bytes] = []

    def take(self, size: int) -> _Bytes:
        with self._device.active("pinning a sample's memory"):
            self._pinned.append(self._device.allocate_pinned(size))
        return self._pinned[-1]

    def send(self, arrays: Sequence[NDArray[Any]]) -> list[Any]:
        """Contiguous arrays, in new memory on the device. They are complete when this returns."""
        device, sources = self._device, [self._pin(array) for array in arrays]
        with device.active("copying a sample"):
            # Never a null pointer, which not every reader of DLPack takes.
            blocks = [device.allocate_for(self._reader, max(each.nbytes, 1)) for each in arrays]
            device.wait(self._reader)  # For the kernels that read the blocks just reused.
            stream = _copy_stream(device).ptr
            try:
                for block, source in zip(blocks, sources, strict=True):
                    if source.nbytes:
                        device.upload(block.ptr, source.ctypes.data, source.nbytes, stream)
            finally:
                device.wait(stream)
            pairs = zip(blocks, arrays, strict=True)
            return [device.array(at, each.shape, each.dtype, self._reader) for at, each in pairs]

    def _pin(self, array: NDArray[Any]) -> NDArray[Any]:
        if not array.size or any(np.may_share_memory(array, each) for each in self._pinned):
            return array
        pinned = self.take(array.nbytes).view(array.dtype).reshape(array.shape)
        pinned[...] = array
        return pinned


def _copy_stream(device: Device) -> Stream:
    """This thread's own, so that its copies wait for no other's."""
    streams = vars(_copy_streams)
    if device.name not in streams:
        streams[device.name] = device.new_stream()
    return streams[device.name]
