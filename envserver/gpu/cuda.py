"""One CUDA device. Every call that envserver makes to CuPy is here, and none runs a kernel."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.protocol.errors import EnvServerError, InvalidRequest, OutOfCapacity

Stream = Any  # A torch, CuPy or cuda.core stream. None stands for every stream of this process.

_DLPACK_ON_DEVICE = (2, 13)  # kDLCUDA and kDLCUDAManaged
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation

# By stream, and apart from CuPy's default pool, which would hand a block that torch still reads to
# the user's next CuPy array. They last for ever, since a dropped MemoryPool leaks its free blocks.
_heaps: dict[int | None, Any] = {}


class Device:
    """Call its methods within `active()`. Pointers and stream handles are ints."""

    def __init__(self, name: str) -> None:
        if not (match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name)):
            raise InvalidRequest(f'device must be "cpu", "cuda" or "cuda:N", not {name!r:.60}')
        try:
            import cupy
        except ImportError as error:
            raise InvalidRequest(
                f"device={name!r} needs CuPy ({error}); install envserver[cuda12] or "
                "envserver[cuda13], to match the CUDA version of torch, or of nvidia-smi"
            ) from None
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        try:
            count = self._runtime.getDeviceCount()
            self.ordinal: int = int(match[1]) if match[1] else self._runtime.getDevice()
        except self._runtime.CUDARuntimeError as error:
            raise InvalidRequest(
                f"device={name!r} needs an NVIDIA GPU and a driver as new as CuPy's CUDA "
                f"({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container the "
                "GPU with --gpus"
            ) from None
        if self.ordinal >= count:
            raise InvalidRequest(
                f"there is no {name}: the last device that this process sees is cuda:{count - 1}; "
                "check CUDA_VISIBLE_DEVICES"
            )
        self.name = f"cuda:{self.ordinal}"

    def use(self) -> None:
        """Make this the thread's device for good.

        Otherwise `active` ends by going back to cuda:0, where CUDA then makes a context.
        """
        with self._explaining("starting"):
            self._runtime.setDevice(self.ordinal)

    @contextlib.contextmanager
    def active(self, doing: str) -> Iterator[None]:
        """Make this the thread's device for a while, and turn CUDA's errors into envserver's."""
        with self._explaining(doing):
            before = self._runtime.getDevice()
            self._runtime.setDevice(self.ordinal)
            try:
                yield
            finally:
                self._runtime.setDevice(before)

    @contextlib.contextmanager
    def _explaining(self, doing: str) -> Iterator[None]:
        try:
            yield
        except (self._runtime.CUDARuntimeError, self._cupy.cuda.memory.OutOfMemoryError) as error:
            if getattr(error, "status", _OUT_OF_MEMORY) != _OUT_OF_MEMORY:
                raise EnvServerError(f"{self.name} failed while {doing}: {error}") from None
            raise OutOfCapacity(
                f"{self.name} ran out of memory while {doing} ({error}); open fewer envs, or free "
                "some of what this or another process holds there"
            ) from None

    # ---- Memory. ----

    def allocate(self, size: int) -> Any:
        """A pointer object to memory straight from cudaMalloc, as `export` needs."""
        return self._cupy.cuda.MemoryPointer(self._cupy.cuda.Memory(size), 0)

    def allocate_for(self, stream: int | None, size: int) -> Any:
        """A pointer object, maybe to a dropped block that only `stream` can still be reading."""
        if stream not in _heaps:
            _heaps[stream] = self._cupy.cuda.MemoryPool()
        return _heaps[stream].malloc(size)

    def free_dropped_blocks(self) -> None:
        for heap in list(_heaps.values()):
            heap.free_all_blocks()

    def array(self, pointer: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """An array at a pointer object, which it keeps alive."""
        return self._cupy.ndarray(shape, dtype, pointer)

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory from CuPy's pool, to which it returns once no array refers to it."""
        return np.frombuffer(memoryview(self._cupy.cuda.alloc_pinned_memory(size)), np.uint8, size)

    def pin(self, host: NDArray[np.uint8]) -> None:
        self._runtime.hostRegister(host.ctypes.data, host.nbytes, 0)

    def unpin(self, host: NDArray[np.uint8]) -> None:
        self._runtime.hostUnregister(host.ctypes.data)

    def export(self, pointer: int) -> bytes:
        return bytes(self._runtime.ipcGetMemHandle(pointer))

    def attach(self, handle: bytes) -> int:
        """Map memory that another process exported. It must be detached before that frees it."""
        return int(self._runtime.ipcOpenMemHandle(handle))

    def detach(self, pointer: int) -> None:
        self._runtime.ipcCloseMemHandle(pointer)

    # ---- Streams and copies. ----

    def new_stream(self) -> Stream:
        return self._cupy.cuda.Stream(non_blocking=True)

    def wait(self, stream: int | None) -> None:
        """Return once the work queued so far on one stream, or on all of them, is done."""
        if stream is None:
            self._runtime.deviceSynchronize()
        else:
            self._runtime.streamSynchronize(stream)

    def upload(self, target: int, source: int, size: int, stream: int) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyHostToDevice, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDeviceToDevice, stream)

    def borrow(self, name: str, value: Any, stream: Stream) -> Any:
        """Any library's device array as CuPy's. Its library makes `stream` wait for it."""
        if (ordinal := value.__dlpack_device__()[1]) != self.ordinal:
            raise InvalidRequest(f"{name} must be on {self.name} or the host, not cuda:{ordinal}")
        if isinstance(value, self._cupy.ndarray):
            return value
        before = self._cupy.cuda.get_current_stream()  # `with` would forget one set by use().
        try:
            stream.use()
            return self._cupy.from_dlpack(value)
        except (BufferError, NotImplementedError, TypeError, ValueError) as error:
            raise InvalidRequest(f"{name} cannot be read from {self.name}: {error}") from None
        finally:
            before.use()

    def download(self, array: Any, stream: int) -> NDArray[Any]:
        """A CuPy array in pinned memory. Strides are applied on the host, which takes no kernel."""
        if not array.size:
            return np.empty(array.shape, array.dtype)
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + array.dtype.itemsize
        raw, kind = self.allocate_pinned(size), self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(raw.ctypes.data, array.data.ptr - before, size, kind, stream)
        self.wait(stream)
        return np.ndarray(array.shape, array.dtype, raw, before, array.strides)


def is_on_device(value: object) -> bool:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return False
    return value.__dlpack_device__()[0] in _DLPACK_ON_DEVICE


def stream_handle(stream: Stream) -> int | None:
    if stream is None:
        return None
    if hasattr(stream, "cuda_stream"):  # torch
        return int(stream.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InvalidRequest(
        f"stream must be a torch.cuda.Stream, a cupy.cuda.Stream or None, not {stream!r:.60}"
    )
