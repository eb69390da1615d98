"""Tests that take `rig` run on the simulated device, and under `-m gpu` on a real one."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from envserver.gpu import cuda
from tests.gpu.rigs import CudaRig, SimulatedRig

SIMULATED = Path(__file__).parent / "simulated"


@pytest.fixture(scope="session")
def simulated_cupy():
    """Loaded beside the real one, which keeps its place in sys.modules."""
    spec = importlib.util.spec_from_file_location("simulated_cupy", SIMULATED / "cupy/__init__.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def simulated(simulated_cupy, embedded, monkeypatch):
    """`import cupy` gives the simulation, here and in the processes that start from now on."""
    monkeypatch.setitem(sys.modules, "cupy", simulated_cupy)
    monkeypatch.setenv("PYTHONPATH", str(SIMULATED), prepend=os.pathsep)
    monkeypatch.setattr(cuda, "_heaps", {})
    monkeypatch.setattr(cuda, "_devices", {})
    yield SimulatedRig(simulated_cupy)
    simulated_cupy.finish_everything()
    simulated_cupy.slow_streams.clear()
    misuses, simulated_cupy.misuses[:] = list(simulated_cupy.misuses), []
    assert not misuses


@pytest.fixture(scope="session")
def real():
    cupy = pytest.importorskip("cupy")
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        pytest.skip(f"no CUDA device: {error}")
    import torch

    assert torch.cuda.is_available(), "there is a GPU, but this torch cannot use it"
    return CudaRig(cupy, torch)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def rig(request):
    return request.getfixturevalue(request.param)
