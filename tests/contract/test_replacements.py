"""What was set on an env outlasts its worker."""

import contextlib
import os
import signal

import numpy as np
import pytest

from envserver import InvalidRequest, WorkerCrashed
from tests.support import eventually, is_gone, needs_one_server, needs_workers, worker_pids

pytestmark = [pytest.mark.native, needs_workers, needs_one_server]


def replace_workers(client, pool, actions):
    for pid in worker_pids(client, "lasting"):
        os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: is_gone(pid))
    with contextlib.suppress(WorkerCrashed):
        assert pool.step(actions).restarted.all()
        return
    pool.reset()


@pytest.mark.parametrize("on_crash", ["restart", "raise"])
def test_what_put_set_survives(client, on_crash):
    rng, bonuses = np.random.default_rng(0), np.zeros(6)
    with client.open("countdown", 6, workers=2, on_crash=on_crash, label="lasting") as pool:
        pool.reset()
        for _ in range(2):
            for _ in range(150):  # Enough for the journal to be compacted.
                ids = rng.permutation(5)[: rng.integers(1, 4)]
                bonuses[ids] = rng.integers(50, size=len(ids))
                pool.put("bonus", bonuses[ids], ids)
            replace_workers(client, pool, [0] * 6)
            assert pool.step([0] * 6).reward.tolist() == (10 + bonuses).tolist()


@pytest.mark.parametrize("on_crash", ["restart", "raise"])
def test_what_set_attr_set_survives(client, on_crash):
    with client.open("gym:CartPole-v1", 3, workers=1, on_crash=on_crash, label="lasting") as pool:
        pool.reset()
        pool.set_attr("gravity", 1.0)
        pool.set_attr("gravity", [2.0, 3.0], [2, 0])
        replace_workers(client, pool, [0] * 3)
        assert pool.get_attr("gravity") == (3.0, 1.0, 2.0)


def test_an_unrecorded_block_survives(client):
    replay = client.create_replay("lasting", 100)
    with client.open("countdown", 2, on_crash="restart", replay=replay, label="lasting") as pool:
        pool.reset()
        with pool.unrecorded():
            replace_workers(client, pool, [0, 0])
            pool.step([0, 0])
        pool.step([0, 0])
    assert len(replay) == 2
    replay.delete()


def test_a_refused_value_does_not_replace_the_one_in_force(client):
    with client.open("countdown", 4, workers=2, on_crash="restart", label="lasting") as pool:
        pool.reset()
        pool.put("bonus", 5)
        for _ in range(100):  # Enough for the journal to be compacted.
            with pytest.raises(InvalidRequest, match="unlucky"):
                pool.put("bonus", [-13, 6, 7, -13])
        replace_workers(client, pool, [0] * 4)
        assert pool.get("bonus").tolist() == [5, 6, 7, 5]
