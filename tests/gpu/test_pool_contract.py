"""The tests of tests/contract, with actions sent from a device and batches fetched from it."""

import functools

import numpy as np
import pytest

import envserver
from envserver import Pool
from tests.contract.test_arguments import *  # noqa: F403
from tests.contract.test_failures import *  # noqa: F403
from tests.contract.test_independence import *  # noqa: F403
from tests.contract.test_masks import *  # noqa: F403
from tests.contract.test_seats import *  # noqa: F403
from tests.contract.test_snapshots import *  # noqa: F403
from tests.contract.test_states import *  # noqa: F403
from tests.contract.test_stepping import *  # noqa: F403
from tests.gpu.rigs import fetched
from tests.remote_support import listening_server

del test_a_large_array_is_used_again_only_once_nothing_can_see_it  # noqa: F821 (host arrays)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # A real copier takes seconds to start.

_TRANSPORTS = {"copier": "shm", "trainer": "shm", "tcp": "tcp"}
_DEVICE_DTYPES = [np.dtype(name) for name in ("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8")]


@pytest.fixture(scope="module")
def server():
    with listening_server() as server:
        yield server


@pytest.fixture(
    params=[
        *(("simulated", path) for path in _TRANSPORTS),
        *(pytest.param(("real", path), marks=pytest.mark.gpu) for path in _TRANSPORTS),
    ],
    ids="-".join,
)
def route(request, monkeypatch):
    """The keywords of connect(), and of open()."""
    kind, path = request.param
    for mark in request.node.iter_markers("not_on"):
        if _TRANSPORTS[path] in mark.args:
            pytest.skip(mark.kwargs["reason"])
    rig = request.getfixturevalue(kind)
    take_back, await_batch = Pool._take_back, Pool._await

    def send_from_device(pool, stager, buffer, actions, stream):
        if type(actions) is np.ndarray and actions.dtype in _DEVICE_DTYPES:
            actions = rig.put(actions)
        return take_back(pool, stager, buffer, actions, stream)

    def deliver_to_host(pool, buffer, stream):
        stager, batch = pool._stager, await_batch(pool, buffer, stream)
        return fetched(batch, writeable=stager._owning) if stager else batch

    monkeypatch.setattr(Pool, "_take_back", send_from_device)
    monkeypatch.setattr(Pool, "_await", deliver_to_host)
    server = request.getfixturevalue("server")
    if path == "tcp":
        return server.where, {"device": rig.device}
    return {"address": server.address}, {"device": rig.device, "staging": path}


@pytest.fixture
def client(route):
    with envserver.connect(**route[0]) as client:
        client.open = functools.partial(client.open, **route[1])
        yield client


@pytest.fixture
def make_vec(route):
    return functools.partial(envserver.make_vec, **route[0], **route[1])
