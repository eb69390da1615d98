"""The tests in this directory hold for every transport, and run once on each."""

import functools
import re

import pytest

import envserver
from tests.remote_support import listening_server
from tests.support import running_server

ONE_SERVER = "replay|worker_killed_while_idle|its_worker_is_killed|loss_in_each_buffer"


@pytest.fixture(
    scope="session", params=["shm", "tcp", pytest.param("multi", marks=pytest.mark.slow)]
)
def where(request):
    """connect()'s keywords."""
    if request.param == "shm":
        with running_server() as server:
            yield {"address": server.address}
    elif request.param == "tcp":
        with listening_server() as server:
            yield server.where
    else:
        with running_server() as near, listening_server() as far:
            yield {"address": [near.address, far.tcp], "key": far.key}


@pytest.fixture(autouse=True)
def _skip_what_needs_one_server(request):
    where = request.getfixturevalue("where") if "where" in request.fixturenames else {}
    if isinstance(where.get("address"), list) and re.search(ONE_SERVER, request.node.nodeid):
        pytest.skip("it is about one server's workers or replays")


@pytest.fixture
def client(where):
    with envserver.connect(**where) as client:
        yield client


@pytest.fixture
def make_vec(where):
    return functools.partial(envserver.make_vec, **where)
