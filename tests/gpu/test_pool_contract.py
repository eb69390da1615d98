"""The tests of tests/contract, with actions sent from a device and batches fetched from it."""

import functools

import numpy as np
import pytest

import envserver
from envserver.client.device_pool import DevicePool
from tests.contract.test_arguments import *  # noqa: F403
from tests.contract.test_failures import *  # noqa: F403
from tests.contract.test_snapshots import *  # noqa: F403
from tests.contract.test_stepping import *  # noqa: F403
from tests.gpu.rigs import fetched
from tests.support import running_server

pytestmark = pytest.mark.timeout(900)  # Each copier on a real device takes seconds to start.

_DEVICE_DTYPES = [np.dtype(name) for name in ("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8")]


@pytest.fixture(scope="module")
def server():
    with running_server() as server:
        yield server


@pytest.fixture(
    params=[
        pytest.param(("simulated", "copier"), marks=pytest.mark.slow),
        pytest.param(("simulated", "trainer"), marks=pytest.mark.slow),
        pytest.param(("real", "copier"), marks=pytest.mark.gpu),
        pytest.param(("real", "trainer"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def client(request, monkeypatch):
    rig = request.getfixturevalue(request.param[0])
    send, deliver = DevicePool.send, DevicePool._deliver

    def send_from_device(pool, buffer, actions, **keywords):
        if type(actions) is np.ndarray and actions.dtype in _DEVICE_DTYPES:
            actions = rig.put(actions)
        send(pool, buffer, actions, **keywords)

    def deliver_to_host(pool, buffer, stream):
        return fetched(deliver(pool, buffer, stream), writeable=pool._owning)

    monkeypatch.setattr(DevicePool, "send", send_from_device)
    monkeypatch.setattr(DevicePool, "_deliver", deliver_to_host)
    with envserver.connect(request.getfixturevalue("server").address) as client:
        client.open = functools.partial(client.open, device=rig.device, staging=request.param[1])
        yield client
