"""One CUDA device. Every call that envserver makes to CuPy is here, and none runs a kernel."""

import contextlib
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.gpu.arrays import UNORDERED, careful_type
from envserver.protocol.errors import EnvServerError, InvalidRequest, OutOfCapacity

Stream = Any  # A torch, CuPy or cuda.core stream. None stands for every stream of this process.

_DLPACK_ON_DEVICE = (2, 13)  # kDLCUDA and kDLCUDAManaged
_DLPACK_DEFAULT_STREAM = 1
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_NOT_READY = 600  # cudaErrorNotReady
_WIDE_INTEGERS = {"int64", "uint64", np.dtype("int64"), np.dtype("uint64")}

_BYTES_BETWEEN_WAITS = 256 << 20  # Of `allocate_for_anyone`, in which a block counts as at least:
_LEAST_BYTES = 64 << 10

# By stream, and apart from CuPy's default pool, which would hand a block that torch still reads to
# the user's next CuPy array. They last for ever, since a dropped MemoryPool leaks its free blocks.
_heaps: dict[int | str | None, Any] = {}
_devices: dict[int, "Device"] = {}
_inherited: list[object] = []  # What a forked child must neither use nor free.


class _Thread(threading.local):
    ordinal, stream = -1, None  # As `Device.use` last set them.


_thread = _Thread()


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
        self._cupy, self._runtime, self._driver = cupy, cupy.cuda.runtime, cupy.cuda.driver
        self._careful = careful_type(self._cupy.ndarray, to_host)
        self._context: int | None = None
        self._dropped: list[object] = []  # Blocks that any stream may still be reading.
        self._allocated = 0  # For anyone, since those were last let go.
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

    def use(self, stream: Stream = None) -> None:
        """Make this the thread's device for good, and `stream` the one for all of its work."""
        self._enter("starting")
        _thread.ordinal, _thread.stream = self.ordinal, stream
        if (handle := stream_handle(stream)) is not None:
            self._make_current(handle)
        if hasattr(stream, "cuda_stream"):
            sys.modules["torch"].cuda.set_stream(stream)

    def named(self, stream: Stream) -> Stream:
        """The stream that a call was given, or else the one that its thread was."""
        return _thread.stream if stream is None and _thread.ordinal == self.ordinal else stream

    def active(self, doing: str) -> "_Active":
        """Make this the thread's device for a while, and turn CUDA's errors into envserver's."""
        return _Active(self, doing)

    def _enter(self, doing: str) -> int | None:
        """The context to go back to, if any. Going back to a device would make one there."""
        try:
            if (before := self._driver.ctxGetCurrent()) == self._context:
                return None
            self._runtime.setDevice(self.ordinal)
            self._context = self._driver.ctxGetCurrent() or None
        except RuntimeError as error:
            self._explain(error, doing)
            raise
        return before if before or self.ordinal else None  # With none, a thread is on cuda:0.

    def _explain(self, error: BaseException, doing: str) -> None:
        failures = (self._runtime.CUDARuntimeError, self._driver.CUDADriverError)
        if isinstance(error, failures) and error.status != _OUT_OF_MEMORY:
            raise EnvServerError(f"{self.name} failed while {doing}: {error}") from None
        if isinstance(error, (*failures, self._cupy.cuda.memory.OutOfMemoryError)):
            raise OutOfCapacity(
                f"{self.name} ran out of memory while {doing} ({error}); open fewer envs, or free "
                "some of what this or another process holds there"
            ) from None

    def _held(self, thing: Any) -> "_Handle":
        """Whichever thread lets go of it, CuPy frees it on this device."""
        handle = _Handle(thing.ptr)
        weakref.finalize(handle, self._drop, [thing], os.getpid()).atexit = False
        return handle

    def _drop(self, things: list[object], pid: int) -> None:
        if os.getpid() != pid:
            _inherited.append(things)
            return
        with contextlib.suppress(EnvServerError), self.active("freeing memory"):
            things.clear()

    # ---- Memory. ----

    def allocate(self, size: int) -> Any:
        """A pointer object to memory straight from cudaMalloc, as `export` needs."""
        return self._pointer(self._held(self._cupy.cuda.Memory(size)), size)

    def allocate_for(self, stream: int | str | None, size: int) -> Any:
        """A pointer object, maybe to a dropped block that only `stream` can still be reading."""
        if stream not in _heaps:
            _heaps[stream] = self._cupy.cuda.MemoryPool()
        return _heaps[stream].malloc(size)

    def allocate_for_anyone(self, size: int) -> Any:
        """A pointer object to a block that no kernel reads. Now and then it waits for them all."""
        self._allocated += max(size, _LEAST_BYTES)
        if self._allocated > _BYTES_BETWEEN_WAITS:
            self._let_go()
        try:
            block = self.allocate_for("anyone", max(size, 1))
        except self._cupy.cuda.memory.OutOfMemoryError:
            self._let_go()
            block = self.allocate_for("anyone", max(size, 1))
        handle = _Handle(block.ptr)
        weakref.finalize(handle, lambda: self._dropped.append(block)).atexit = False
        return self._pointer(handle, size)

    def free_dropped_blocks(self) -> None:
        device_at(self.ordinal)._let_go()
        for heap in list(_heaps.values()):
            heap.free_all_blocks()

    def _let_go(self) -> None:
        dropped, self._dropped, self._allocated = self._dropped, [], 0
        if dropped:
            self.wait(None)

    def _pointer(self, owner: "_Handle", size: int) -> Any:
        memory = self._cupy.cuda.UnownedMemory(owner.ptr, size, owner, self.ordinal)
        return self._cupy.cuda.MemoryPointer(memory, 0)

    def array(
        self, pointer: Any, shape: tuple[int, ...], dtype: Any, only_stream: int | None = None
    ) -> Any:
        """An array at a pointer object, which it keeps alive."""
        if only_stream is None and dtype not in _WIDE_INTEGERS:
            return self._cupy.ndarray(shape, dtype, pointer)
        array = self._careful(shape, dtype, pointer)
        if only_stream is not None:
            array.only_stream = only_stream or _DLPACK_DEFAULT_STREAM
        return array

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
        return self._held(self._cupy.cuda.Stream(non_blocking=True))

    @functools.cached_property
    def own_stream(self) -> Stream:
        """For the devices of `device_at`, which last for ever."""
        return self.new_stream()

    def is_idle(self, stream: int) -> bool:
        if (status := self._runtime.streamQuery(stream)) not in (0, _NOT_READY):
            raise self._runtime.CUDARuntimeError(status)
        return not status

    def wait(self, stream: int | None) -> None:
        """Return once the work queued so far on one stream, or on all of them, is done."""
        if stream is None:
            self._runtime.deviceSynchronize()
        else:
            self._runtime.streamSynchronize(stream)

    def upload(self, target: int, source: int, size: int, stream: int) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyHostToDevice, stream)

    def upload_unpinned(self, target: int, source: NDArray[np.uint8], stream: int) -> None:
        """By way of pinned memory. It waits for the copy."""
        pinned = self._cupy.cuda.alloc_pinned_memory(len(source))
        np.frombuffer(pinned, np.uint8, len(source))[:] = source
        try:
            self.upload(target, pinned.ptr, len(source), stream)
        finally:
            self.wait(stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDeviceToDevice, stream)

    @contextlib.contextmanager
    def computing(self, doing: str) -> Iterator[None]:
        """For CuPy's kernels. They wait for no other work, and any stream may read their results.

        It makes the device active by itself.
        """
        with self.active(doing), self._cupy.cuda.using_allocator(self.allocate_for_anyone):
            before = self._cupy.cuda.get_current_stream()  # `with` would forget one set by use().
            try:
                self._make_current(self.own_stream.ptr)
                yield
            finally:
                before.use()
                self.wait(self.own_stream.ptr)

    def _make_current(self, stream: int) -> None:
        self._cupy.cuda.Stream.from_external(_Handle(stream)).use()

    def fetch(self, name: str, value: Any, stream: int | None, spare: Stream) -> NDArray[Any]:
        """Any library's device array on the host, once `stream` has computed it."""
        queue = spare.ptr if stream is None else stream
        # Asked to order it, torch would wait for its current stream, which may be a learner's.
        array = self.borrow(name, value, UNORDERED if hasattr(value, "record_stream") else queue)
        if stream is None:
            self.wait(None)
        return self.download(array, queue)

    def borrow(self, name: str, value: Any, stream: Stream | int) -> Any:
        """Any library's device array as CuPy's. Its library makes `stream` wait for it."""
        if (ordinal := ordinal_of(value)) != self.ordinal:
            raise InvalidRequest(f"{name} must be on {self.name} or the host, not cuda:{ordinal}")
        if isinstance(value, self._cupy.ndarray):
            return value
        handle = stream if isinstance(stream, int) else stream_handle(stream)
        try:
            return self._cupy.from_dlpack(value.__dlpack__(stream=handle or _DLPACK_DEFAULT_STREAM))
        except (BufferError, NotImplementedError, TypeError, ValueError) as error:
            raise InvalidRequest(f"{name} cannot be read from {self.name}: {error}") from None

    def download(self, array: Any, stream: int) -> NDArray[Any]:
        """A CuPy array in pinned memory. Strides are applied on the host, which takes no kernel."""
        if not array.size:
            return np.empty(array.shape, array.dtype)
        before, size = 0, array.dtype.itemsize
        for count, stride in zip(array.shape, array.strides, strict=True):
            size += (count - 1) * abs(stride)
            before -= (count - 1) * min(stride, 0)
        raw, kind = self.allocate_pinned(size), self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(raw.ctypes.data, array.data.ptr - before, size, kind, stream)
        self.wait(stream)
        return np.ndarray(array.shape, array.dtype, raw, before, array.strides)


class _Active:
    """A class, since a generator would cost each batch several microseconds."""

    __slots__ = ("_before", "_device", "_doing")

    def __init__(self, device: Device, doing: str) -> None:
        self._device, self._doing = device, doing

    def __enter__(self) -> None:
        self._before = self._device._enter(self._doing)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._before is not None:
            self._device._driver.ctxSetCurrent(self._before)
        if error is not None:
            self._device._explain(error, self._doing)


class _Handle:
    """A stream or a block of memory, for as long as it is referred to."""

    def __init__(self, ptr: int) -> None:
        self.ptr = ptr

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


def device_at(ordinal: int) -> Device:
    """For work on arrays whose pool is unknown."""
    return _devices.get(ordinal) or _devices.setdefault(ordinal, Device(f"cuda:{ordinal}"))


def device_of(array: Any) -> Device:
    ordinal = ordinal_of(array)
    assert ordinal is not None
    return device_at(ordinal)


def to_host(array: Any, name: str = "the array") -> NDArray[Any]:
    """Any library's device array, once whatever may be computing it has run."""
    with (device := device_of(array)).active(f"reading {name}"):
        return device.fetch(name, array, stream_handle(device.named(None)), device.own_stream)


def ordinal_of(value: Any) -> int | None:
    """The CUDA device that holds an array, if one does."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return int(value.data.device_id)  # Its DLPack method calls CUDA, on the thread's device.
    kind, ordinal = value.__dlpack_device__()
    return ordinal if kind in _DLPACK_ON_DEVICE else None


def is_on_device(value: object) -> bool:
    return ordinal_of(value) is not None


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
