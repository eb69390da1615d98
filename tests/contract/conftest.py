"""The tests in this directory hold for every transport, and run once on each."""

import functools

import pytest

import envserver
from envserver import Client
from tests.remote_support import listening_server
from tests.support import FIXTURES, running_server


@pytest.fixture(scope="session", params=["shm", "in_process", "tcp", "sharded"])
def transport(request):
    return request.param


@pytest.fixture(scope="session")
def where(transport):
    """connect()'s keywords."""
    if transport == "in_process":
        yield {}
    elif transport == "shm":
        with running_server() as server:
            yield {"address": server.address}
    elif transport == "tcp":
        with listening_server() as server:
            yield server.where
    else:
        with running_server() as near, listening_server() as far:
            yield {"address": [near.address, far.tcp], "key": far.key}


@pytest.fixture(autouse=True)
def _fit_the_transport(request, monkeypatch):
    transport = request.getfixturevalue("transport") if "where" in request.fixturenames else None
    for mark in request.node.iter_markers("not_on"):
        if transport in mark.args:
            pytest.skip(mark.kwargs["reason"])
    if transport == "in_process":
        monkeypatch.setattr(envserver.Client, "open", _in_process(envserver.Client.open))


def _in_process(open_pool):
    @functools.wraps(open_pool)
    def wrapped(client, env, *arguments, **settings):
        if isinstance(env, str) and (path := FIXTURES / f"{env}.c").exists():
            env = path
        if type(workers := settings.get("workers") or 1) is int and workers > 0:
            settings["workers"] = 0
        return open_pool(client, env, *arguments, **settings)

    wrapped.__kwdefaults__ = open_pool.__kwdefaults__
    return wrapped


@pytest.fixture
def client(where, embedded):
    with (
        envserver.connect(**where) if where else Client(embedded._backend, borrowed=True) as client
    ):
        yield client


@pytest.fixture
def make_vec(where):
    return functools.partial(envserver.make_vec, **where)
