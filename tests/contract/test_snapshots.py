"""Snapshots: an exact way back, into any layout, and only from the same kind of pool."""

import numpy as np
import pytest

from envserver import CallOrderError, InvalidRequest
from envserver.pool import snapshots
from tests.support import plain, trajectory

pytestmark = pytest.mark.native


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("env", ["mirror", "CartPole-v1", "ConnectFour-v0"])
def test_a_restored_pool_with_other_workers_runs_the_same(client, env, mode):
    settings = {"num_envs": 70, "autoreset": mode, "max_episode_steps": 19}
    pool = client.open(env, workers=1, **settings)
    trajectory(pool, 25)
    blob, last = pool.snapshot(), pool.last_episodes()
    start = pool.reset(where=np.zeros(70, bool))
    expected = trajectory(pool, 1000, seed=1, start=start)

    other = client.open(env, workers=3, buffers=3, **settings)
    restored = other.restore(blob)
    assert plain(restored) == plain(start)
    np.testing.assert_array_equal(other.last_episodes().returns, last.returns)
    assert trajectory(other, 1000, seed=1, start=restored) == expected


def test_foreign_and_damaged_blobs_are_refused_and_change_nothing(client):
    def blob_of(env="countdown", num_envs=3, **settings):
        with client.open(env, num_envs, **settings) as other:
            other.reset()
            return other.snapshot()

    pool = client.open("countdown", 3)
    pool.reset()
    good = pool.snapshot()
    pool.step([0] * 3)
    at = len(snapshots.MAGIC)
    for blob, message in [
        (blob_of("mirror"), "differs in its env"),
        (blob_of(num_envs=4), r"num_envs \(4, not 3\)"),
        (blob_of(options={"period": 5}), "differs in its options"),
        (blob_of(autoreset="next_step"), "differs in its autoreset"),
        (good[:-1], "damaged"),
        (good[:-1] + b"\xff", "damaged"),
        (good[:at], "damaged"),
        (good[:at] + b"\x09" + good[at + 1 :], "has format 9"),
        (b"", "not a snapshot"),
        ("snapshot.bin", "not a snapshot"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            pool.restore(blob)
    assert pool.step([0] * 3).obs[2].tolist() == [2, 0, 2]
    assert pool.restore(bytearray(good)).obs[2].tolist() == [2, 0, 0]
    with pytest.raises(InvalidRequest, match="plain_state"):
        client.open("faulty", 1).snapshot()


def test_a_restore_that_an_env_refuses_leaves_no_mixture_to_step(client):
    settings = {"num_envs": 4, "workers": 2, "options": {"stuck_env": 3, "stuck_step": 1}}
    unmasked = client.open("sieve", masks="off", **settings)
    unmasked.reset()
    unmasked.step([0] * 4)
    pool = client.open("sieve", **settings)
    start, own = pool.reset(), pool.snapshot()
    with pytest.raises(InvalidRequest, match=r"(?s)env 3 has no legal action.*reset\(\)"):
        pool.restore(unmasked.snapshot())
    with pytest.raises(CallOrderError, match="reset"):
        pool.step(start.mask.argmax(axis=1))
    assert plain(pool.restore(own)) == plain(start)
