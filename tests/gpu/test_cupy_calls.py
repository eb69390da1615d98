"""envserver's calls, and the simulation's signatures, against the CuPy that is installed."""

import ast
import inspect
import re
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

from envserver import EnvServerError
from envserver.adapters.gymnasium import _each_row
from envserver.gpu import cuda
from envserver.gpu.arrays import UNORDERED


def real_parameters(thing):
    """Cython puts a signature on the first line of the docstring."""
    name = getattr(thing, "__name__", "")
    if found := re.match(rf"\s*(?:\w+\.)?(?:{name}|__init__)\((.*)\)", thing.__doc__ or ""):
        parts = [part.split("=")[0].split() for part in found[1].split(",")]
        return [part[-1] for part in parts if part and part[-1] not in ("*", "self")]
    return list(inspect.signature(thing).parameters)


def pairs(ours, theirs):
    for name, thing in vars(ours).items():
        if isinstance(thing, SimpleNamespace):
            yield from pairs(thing, getattr(theirs, name))
        else:
            yield thing, getattr(theirs, name)


def test_the_simulation_has_cupys_names_parameters_and_constants(simulated_cupy):
    ours = simulated_cupy
    checked = [*pairs(ours.cuda, cupy.cuda), (ours.from_dlpack, cupy.from_dlpack)]
    checked.append((ours.ndarray, cupy.ndarray))
    checked.append((ours.Stream.use.__get__(object()), cupy.cuda.Stream.use))
    for method in ("malloc", "free_all_blocks"):
        checked.append((getattr(ours.MemoryPool(), method), getattr(cupy.cuda.MemoryPool, method)))
    for simulated, real in checked:
        if isinstance(simulated, int):
            assert simulated == real
        elif inspect.isclass(simulated) and issubclass(simulated, Exception):
            assert simulated.__bases__ == real.__bases__
        else:
            assert list(inspect.signature(simulated).parameters) == real_parameters(real), real
    for status, name in ours.ERRORS.items():
        error = cupy.cuda.runtime.CUDARuntimeError(status)
        assert (error.status, str(error).split(":")[0]) == (status, name)


def test_every_name_that_envserver_takes_from_cupy_exists():
    names = {
        ast.unparse(node)
        for node in ast.walk(ast.parse(inspect.getsource(cuda)))
        if isinstance(node, ast.Attribute)
        and re.match(r"self\._(cupy|runtime|driver)\.", ast.unparse(node))
    }
    assert len(names) > 20
    device = SimpleNamespace(_cupy=cupy, _runtime=cupy.cuda.runtime, _driver=cupy.cuda.driver)
    for name in names:
        eval(name.partition("(")[0], {"self": device})


@pytest.fixture
def driverless(monkeypatch):
    """The real CuPy takes each call's arguments, and only then finds that it has no driver."""
    if cupy.cuda.is_available():
        pytest.skip("these calls pass made-up pointers, which a real driver would follow")
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 1)
    monkeypatch.setattr(cuda, "_heaps", {})
    return cuda.Device("cuda:0")


def made_up_pointer():
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(1 << 40, 4096, None, 0), 0)


@pytest.mark.parametrize(
    "method, arguments",
    [
        ("allocate", [2 << 20]),
        ("allocate_for", [None, 1]),
        ("allocate_for_anyone", [0]),
        ("is_idle", [0]),
        ("_make_current", [1 << 42]),
        ("pin", [np.zeros(4096, np.uint8)]),
        ("unpin", [np.zeros(4096, np.uint8)]),
        ("export", [1 << 40]),
        ("attach", [bytes(range(64))]),
        ("attach", [bytes(64)]),
        ("detach", [1 << 40]),
        ("new_stream", []),
        ("wait", [None]),
        ("wait", [0]),
        ("upload", [1 << 40, 1 << 41, 1 << 33, 1 << 42]),
        ("copy", [1 << 40, 1 << 41, 8, 0]),
    ],
)
@pytest.mark.filterwarnings(
    "ignore:.*Stream.__del__"
)  # CuPy's, on a stream that it failed to make.
def test_the_real_cupy_takes_the_arguments(driverless, method, arguments):
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        getattr(driverless, method)(*arguments)


def test_real_arrays_lie_where_they_are_told_to(driverless):
    array = driverless.array(made_up_pointer() + 256, (3, 2), "uint64")
    assert (array.data.ptr, array.strides, array.dtype) == ((1 << 40) + 256, (16, 8), np.uint64)
    assert driverless.array(made_up_pointer(), (0, 2), "bool").shape == (0, 2)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        driverless.download(array, 0)
    driverless._driver = SimpleNamespace(  # CuPy's finds no library to call.
        ctxGetCurrent=lambda: 0, CUDADriverError=cupy.cuda.driver.CUDADriverError
    )
    with pytest.raises(EnvServerError, match="cuda:0 failed while testing: cudaError"):
        driverless.active("testing").__enter__()
    with pytest.raises(EnvServerError, match="cuda:0 failed while starting: cudaError"):
        driverless.use()


def test_real_arrays_split_into_the_rows_of_final_obs(driverless):
    for shape, offset in [((3, 2), 32), ((3,), 16)]:
        obs = driverless.array(made_up_pointer(), shape, "uint64")
        last = _each_row(obs, SimpleNamespace(parts=()))[2]
        assert (type(last), last.shape, last.data.ptr % 4096) == (type(obs), shape[1:], offset)


def test_a_real_arrays_parts_are_guarded_but_inherit_no_promise(driverless):
    pointer = driverless._pointer(cuda._Handle(1 << 40), 4096)
    array = driverless.array(pointer + 256, (3, 2), np.dtype("uint64"), 77)
    assert isinstance(array, cupy.ndarray) and cuda.ordinal_of(array) == 0
    assert (array.only_stream, array[1:].only_stream) == (77, UNORDERED)
    assert array.view("uint32").shape == (3, 4)
    for export in (lambda: array.__dlpack__(stream=77), lambda: array.__cuda_array_interface__):
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
            export()


def test_the_real_cupy_takes_a_capsule():
    with pytest.raises(RuntimeError, match="backend that backs the incoming"):
        cupy.from_dlpack(np.zeros(3).__dlpack__())


def test_numpy_reads_a_real_pinned_pointer(driverless, monkeypatch):
    host = np.arange(8, dtype=np.uint8)
    pinned = cupy.cuda.PinnedMemoryPointer(SimpleNamespace(ptr=host.ctypes.data, size=8), 0)
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", lambda size: pinned)
    raw = driverless.allocate_pinned(3)
    assert (raw.ctypes.data, raw.tolist(), raw.flags.writeable) == (pinned.ptr, [0, 1, 2], True)


def test_real_streams_give_their_handles():
    assert cuda.stream_handle(cupy.cuda.Stream.null) == 0
    assert cuda.stream_handle(cupy.cuda.Stream.ptds) == 2
