import contextlib

import pytest

import envserver
from tests.remote_support import Relay, listening_server


@pytest.fixture(scope="session")
def server():
    flags = "--max-frame=1M", "--metrics-port=0", "--env=tests.python_envs:Spiller"
    with listening_server(*flags) as server:
        yield server


@pytest.fixture
def client(server):
    with envserver.connect(**server.where) as client:
        yield client


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.tcp)) as relay:
        yield relay
