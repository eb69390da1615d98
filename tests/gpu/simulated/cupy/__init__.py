"""The part of CuPy that envserver uses, on two devices that are simulated in host memory.

Tests put this directory's parent on PYTHONPATH, so envserver needs no hook for it. Work on a
stream happens piecemeal, out of order with other streams, and mostly not until something waits
for it. Calls that CUDA would refuse are refused. test_cupy_calls.py holds it to CuPy's signatures.

$SIMULATED_FAILURE=CALL:STATUS[:N] makes a call fail, after N successes.
$SIMULATED_BUSY_DEVICE=N refuses a context on that device, as when another process holds it alone.
$SIMULATED_NO_WAIT_IN=FUNCTION takes the wait out of one of envserver's functions.
$SIMULATED_STALL=PATH stalls the next upload once that empty file exists, until it is removed.
"""

import bisect
import collections
import contextlib
import ctypes
import fcntl
import functools
import itertools
import math
import mmap
import os
import random
import struct
import sys
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

DEVICES, PINNED = 2, "pinned"
TO_DEVICE, TO_HOST, WITHIN = 1, 2, 3
ERRORS = {
    1: "cudaErrorInvalidValue",
    2: "cudaErrorMemoryAllocation",
    35: "cudaErrorInsufficientDriver",
    46: "cudaErrorDevicesUnavailable",
    201: "cudaErrorDeviceUninitialized",
    700: "cudaErrorIllegalAddress",
    712: "cudaErrorHostMemoryAlreadyRegistered",
    713: "cudaErrorHostMemoryNotRegistered",
}

misuses = []  # What CUDA leaves undefined without an error. Tests check that this stays empty.
registered = set()
contexts = set()  # The devices on which this process has one.
slow_streams = set()  # They get no further until something waits for them.
copies = collections.Counter()  # By kind.

_pid = os.getpid()
_lock = threading.RLock()
_current = threading.local()
_rng = random.Random(0)
_calls = collections.Counter()
_starts, _regions = [], {}  # A region is its size, and a device's ordinal or PINNED.
_queues = {}  # Of the streams that have work.
_handles = itertools.count(16)
_stream_devices = {}
_stalls = {}
_files, _attached = {}, {}


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        self.status = status
        super().__init__(f"{ERRORS[status]}: simulated")


class CUDADriverError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


def _api(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        assert os.getpid() == _pid, "CUDA cannot be used after a fork"
        name, *rule = os.environ.get("SIMULATED_FAILURE", "").split(":")
        if name == function.__qualname__.split(".")[0]:
            _calls[name] += 1
            if _calls[name] > int((*rule, 0)[1]):
                raise CUDARuntimeError(int(rule[0]))
        if function.__name__ != "getDeviceCount":
            setDevice(getDevice())  # Nearly every call makes a context, if the thread has none.
        with _lock:
            return function(*arguments, **keywords)

    return call


# ---- Addresses. ----


def _address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


def _add_region(start, size, place):
    with _lock:
        bisect.insort(_starts, start)
        _regions[start] = size, place


def _drop_region(start):
    with _lock:
        _starts.remove(start)
        del _regions[start]


def _place(pointer, size):
    assert type(pointer) is int and type(size) is int
    if index := bisect.bisect(_starts, pointer):
        length, place = _regions[start := _starts[index - 1]]
        if pointer + size <= start + length:
            return place
    return None


# ---- Devices and streams. ----


@_api
def getDeviceCount():
    return DEVICES


def getDevice():
    return max(ctxGetCurrent() - 1, 0)


def ctxGetCurrent():
    return getattr(_current, "context", 0)


def ctxSetCurrent(ctx):
    _current.context = ctx


def setDevice(device):
    """Since CUDA 12 this makes a context there."""
    if str(device) == os.environ.get("SIMULATED_BUSY_DEVICE"):
        raise CUDARuntimeError(46)
    contexts.add(device)
    ctxSetCurrent(device + 1)


class Device:
    def __init__(self, device=None):
        self.id = device

    def __enter__(self):
        self._before = getDevice()
        setDevice(self.id)

    def __exit__(self, *args):
        setDevice(self._before)


class Stream:
    @_api
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        assert non_blocking
        self.ptr = next(_handles)
        _stream_devices[self.ptr] = getDevice()
        weakref.finalize(self, _destroy).atexit = False

    @classmethod
    def from_external(cls, obj):
        stream = cls.__new__(cls)
        stream.ptr = obj.__cuda_stream__()[1]
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def use(self):
        assert _stream_devices[_own(self.ptr)] == getDevice(), "the stream is another device's"
        vars(_current)[f"stream {getDevice()}"] = self


def _destroy():
    contexts.add(getDevice())


def default_stream(device):
    """Its key among the queues. Callers know it as 0 or 1, on the current device."""
    _stream_devices[key := f"default {device}"] = device
    return key


def _own(stream):
    return default_stream(getDevice()) if stream in (0, 1, None) else stream


def get_current_stream(device_id=-1):
    default = Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, 0)))
    return vars(_current).get(f"stream {getDevice()}", default)


def launch(stream, work):
    """Queue a kernel, which is any function. Meanwhile some stream may get a little further."""
    with _lock:
        quick = [each for each in _queues if each not in slow_streams and not _is_stalled(each)]
        if quick and _rng.random() < 0.2:
            _advance(_rng.choice(quick))
        _queues.setdefault(_own(stream), collections.deque()).append(work)


def order(stream, after):
    """Have `stream` wait for what is queued on `after` now, as with an event."""
    stream, after, reached = _own(stream), _own(after), []

    def wait():
        while not reached:
            _advance(after)

    if stream != after:
        launch(after, lambda: reached.append(True))
        launch(stream, wait)


def _is_stalled(stream):
    return stream in _stalls and _stalls[stream].exists()


def _advance(stream):
    while _is_stalled(stream):
        time.sleep(0.01)
    work = _queues[stream].popleft()
    if not _queues[stream]:
        del _queues[stream]
    work()


def finish_everything():
    with _lock:
        while _queues:
            _advance(_rng.choice(list(_queues)))


def _wait_is_removed():
    frame = sys._getframe(4)  # Past this, the call, its wrapper and envserver's Device.wait.
    return frame.f_code.co_name == os.environ.get("SIMULATED_NO_WAIT_IN")


@_api
def streamSynchronize(stream):
    stream = _own(stream)
    assert stream in _stream_devices
    while stream in _queues and not _wait_is_removed():
        _advance(stream)


@_api
def streamQuery(stream):
    if _wait_is_removed():
        return 0
    if stream in _queues and not _is_stalled(stream):
        _advance(stream)
    return 600 if stream in _queues else 0


@_api
def deviceSynchronize():
    while not _wait_is_removed() and (
        busy := [each for each in _queues if _stream_devices[each] == getDevice()]
    ):
        _advance(_rng.choice(busy))


@_api
def memcpyAsync(dst, src, size, kind, stream):
    """Pageable memory is refused too: CUDA would take it, and quietly be slow."""
    here = getDevice()
    ends = {TO_DEVICE: (here, PINNED), TO_HOST: (PINNED, here), WITHIN: (here, here)}[kind]
    if (_place(dst, size), _place(src, size)) != ends or _stream_devices[_own(stream)] != here:
        raise CUDARuntimeError(1)
    copies[kind] += 1
    stall = Path(os.environ.get("SIMULATED_STALL", "/"))
    if kind == TO_DEVICE and stall.is_file() and not stall.read_text():
        _stalls[stream] = stall
        stall.write_text("stalled")

    def move(start, stop):
        if (_place(dst, size), _place(src, size)) == ends:
            ctypes.memmove(dst + start, src + start, stop - start)
        else:
            misuses.append("memory was freed or unpinned under a copy")

    cut = _rng.randint(0, size)
    launch(stream, functools.partial(move, 0, cut))
    launch(stream, functools.partial(move, cut, size))


# ---- Memory. ----


class Memory:
    @_api
    def __init__(self, size):
        file = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
        os.ftruncate(file, size)
        mapping = mmap.mmap(file, size)
        self.ptr, self.device_id = _address(mapping), getDevice()
        _files[self.ptr] = file
        _add_region(self.ptr, size, self.device_id)
        weakref.finalize(self, _free, self.ptr, mapping).atexit = False


def _free(pointer, _mapping):
    if os.getpid() != _pid:
        return
    contexts.add(getDevice())
    finish_everything()  # As cudaFree does.
    _drop_region(pointer)
    with open(_files.pop(pointer), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            misuses.append("memory was freed while another process had it mapped")


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        assert _place(ptr, size) == device_id
        self.ptr, self.device_id, self._owner = ptr, device_id, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class _Block:
    """Goes back to its free list at once, whatever is still queued on it."""

    def __init__(self, free, size, place):
        self._free, self.device_id = free, place
        if free:
            self.bytes = free.pop()
        else:
            self.bytes = np.full(size, 0xA5, np.uint8)
            _add_region(_address(self.bytes), size, place)
            _kept.append(self.bytes)
        self.ptr = _address(self.bytes)

    def __del__(self):
        self._free.append(self.bytes)


_kept = []


class MemoryPool:
    def __init__(self, allocator=None):
        self._free = collections.defaultdict(list)

    def malloc(self, size):
        if os.environ.get("SIMULATED_FAILURE") == "malloc:2":
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        size = 1 << max(size - 1, 511).bit_length()
        return MemoryPointer(_Block(self._free[getDevice(), size], size, getDevice()), 0)

    def free_all_blocks(self, stream=None):
        finish_everything()


class _Pinned(np.ndarray):
    ptr = property(_address)


@_api
def alloc_pinned_memory(size):
    pinned = np.full(size, 0xA5, np.uint8).view(_Pinned)
    _add_region(pinned.ptr, size, PINNED)
    weakref.finalize(pinned, _drop_region, pinned.ptr)
    return pinned


@_api
def hostRegister(ptr, size, flags):
    if ptr in registered:
        raise CUDARuntimeError(712)
    if not size or ptr % mmap.PAGESIZE or size % mmap.PAGESIZE or flags:
        raise CUDARuntimeError(1)
    registered.add(ptr)
    _add_region(ptr, size, PINNED)


@_api
def hostUnregister(ptr):
    if ptr not in registered:
        raise CUDARuntimeError(713)
    registered.remove(ptr)
    _drop_region(ptr)


@_api
def ipcGetMemHandle(devPtr):
    if devPtr not in _files or _regions[devPtr][0] % (2 << 20):
        raise CUDARuntimeError(1)
    return struct.pack("3q40x", os.getpid(), _files[devPtr], _regions[devPtr][1])


@_api
def ipcOpenMemHandle(handle, flags=1):
    pid, file, device = struct.unpack("3q40x", handle)
    if pid == os.getpid() or device != getDevice():
        raise CUDARuntimeError(201)
    with open(f"/proc/{pid}/fd/{file}", "r+b") as opened:
        fcntl.flock(opened, fcntl.LOCK_SH)  # The mapping's own descriptor keeps the lock.
        mapping = mmap.mmap(opened.fileno(), 0)
    _attached[pointer := _address(mapping)] = mapping
    _add_region(pointer, len(mapping), device)
    return pointer


@_api
def ipcCloseMemHandle(devPtr):
    _drop_region(devPtr)
    _attached.pop(devPtr).close()


# ---- Arrays. ----

_default_pool = MemoryPool()


@contextlib.contextmanager
def using_allocator(allocator=None):
    before, _current.allocator = getattr(_current, "allocator", None), allocator
    try:
        yield
    finally:
        _current.allocator = before


def _kernel(work, *arrays):
    """Queue work on the current stream. As a real kernel, it does not keep its arrays alive."""
    assert all(array.data.device_id == getDevice() for array in arrays)
    launch(
        get_current_stream().ptr, functools.partial(work, *map(ndarray.as_kernels_see_it, arrays))
    )


class ndarray:
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        self.shape, self.dtype, self.size = tuple(shape), np.dtype(dtype), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.data = memptr or (getattr(_current, "allocator", None) or _default_pool.malloc)(
            self.nbytes
        )
        rows = (math.prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape)))
        self.strides = tuple(rows) if strides is None else strides

    @property
    def __cuda_array_interface__(self):
        return {"data": (self.data.ptr, False)}

    def as_kernels_see_it(self):
        """The memory as it is at any moment, with no wait. It does not keep the memory alive."""
        interface = {"shape": self.shape, "typestr": self.dtype.str, "strides": self.strides}
        interface |= {"data": (self.data.ptr, False), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def get(self):
        return self.as_kernels_see_it().copy()

    def tolist(self):
        return self.get().tolist()

    def copy(self):
        _kernel(np.copyto, result := ndarray(self.shape, self.dtype), self)
        return result

    def take(self, indices, axis=None):
        indices = np.array(indices)
        result = ndarray((*indices.shape, *self.shape[1:]), self.dtype)
        _kernel(lambda out, whole: np.copyto(out, whole.take(indices, axis)), result, self)
        return result

    def view(self, dtype):
        return type(self)(self.as_kernels_see_it().view(dtype).shape, dtype, self.data)

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, key):
        whole = self.as_kernels_see_it()
        part = whole[(*key, ...) if isinstance(key, tuple) else (key, ...)]
        start = self.data + (part.ctypes.data - whole.ctypes.data)
        return type(self)(part.shape, self.dtype, start, part.strides)

    def __setitem__(self, key, value):
        if isinstance(value, ndarray):
            _kernel(lambda whole, part: whole.__setitem__(key, part), self, value)
        else:
            _kernel(lambda whole: whole.__setitem__(key, value), self)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __dlpack_device__(self):
        contexts.add(getDevice())
        return 2, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """An ndarray stands in for the capsule."""
        if stream != -1:
            order(stream, get_current_stream().ptr)
        return ndarray(self.shape, self.dtype, self.data, self.strides)


def asarray(a):
    array = ndarray(a.shape, a.dtype)
    array.as_kernels_see_it()[...] = a
    return array


def asnumpy(a):
    return a.get()


def from_dlpack(array, *, device=None, copy=None):
    assert isinstance(array, ndarray)
    return array


def _named(*things, **others):
    return SimpleNamespace(**{thing.__name__: thing for thing in things}, **others)


cuda = _named(
    *(Device, Stream, Memory, UnownedMemory, MemoryPointer, MemoryPool),
    *(alloc_pinned_memory, get_current_stream, using_allocator),
    driver=_named(CUDADriverError, ctxGetCurrent, ctxSetCurrent),
    memory=_named(OutOfMemoryError),
    runtime=_named(
        *(CUDARuntimeError, getDeviceCount, getDevice, setDevice),
        *(deviceSynchronize, streamSynchronize, streamQuery),
        *(hostRegister, hostUnregister, memcpyAsync),
        *(ipcGetMemHandle, ipcOpenMemHandle, ipcCloseMemHandle),
        memcpyHostToDevice=TO_DEVICE,
        memcpyDeviceToHost=TO_HOST,
        memcpyDeviceToDevice=WITHIN,
    ),
)
