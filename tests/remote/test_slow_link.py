"""A link that keeps moving works, even when one frame takes longer than the grace time."""

import contextlib
import time

import numpy as np
import pytest

import envserver
from tests.remote_support import Relay, listening_server

GRACE = 2


@pytest.fixture(scope="module")
def server():
    with listening_server(f"--grace={GRACE}") as server:
        yield server


@contextlib.contextmanager
def crawling(relay: Relay, size):
    """The block must carry `size` bytes, once, which takes two grace times."""
    relay.bytes_per_second, connections = size / (2 * GRACE), relay.connections
    began, carried = time.monotonic(), relay.carried
    try:
        yield
    finally:
        relay.bytes_per_second = None
    assert time.monotonic() - began > 1.5 * GRACE
    assert relay.carried - carried < 1.5 * size and relay.connections == connections


def test_results_cross_it(server, relay):
    with (
        envserver.connect(relay.address, server.key) as client,
        client.open("CartPole-v1", 10_000, buffers=1) as pool,
    ):
        before, wanted = relay.carried, pool.reset(seed=0).obs
        with crawling(relay, relay.carried - before):
            assert np.array_equal(pool.reset(seed=0).obs, wanted)


def test_requests_cross_it(server, relay):
    rows = np.random.default_rng(0).random((1, 40_000), np.float32)
    with envserver.connect(relay.address, server.key) as client:
        replay = client.create_replay("far", 4)
        replay.add(rows, [0], [0.5], rows, [0.9])
        with crawling(relay, 2 * rows.nbytes):
            replay.add(rows, [0], [0.5], rows, [0.9])
        assert len(replay) == 2 and np.array_equal(replay.sample(1).obs, rows)
