import contextlib

import pytest

import envserver
from tests.remote_support import Relay, listening_server


@pytest.fixture(scope="session")
def server():
    with listening_server("--max-frame=1M", "--metrics-port=0") as server:
        yield server


@pytest.fixture
def client(server):
    with envserver.connect(**server.where) as client:
        yield client


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.tcp)) as relay:
        yield relay
