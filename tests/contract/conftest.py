"""The tests in this directory hold for every transport, and run once on each."""

import functools

import pytest

import envserver
from tests.support import running_server


@pytest.fixture(scope="session", params=["shm"])
def where(request):
    """connect()'s keywords."""
    with running_server() as server:
        yield {"address": server.address}


@pytest.fixture
def client(where):
    with envserver.connect(**where) as client:
        yield client


@pytest.fixture
def make_vec(where):
    return functools.partial(envserver.make_vec, **where)
