"""Rollouts on every transport. Each new worker imports a runtime, so a test does much with one."""

import os
import signal
import time

import numpy as np
import pytest

from envserver import CallOrderError, InvalidRequest, StepTimeout, WorkerCrashed
from tests.policies import always, assert_twin_agrees, linear
from tests.support import (
    ERROR,
    FINE,
    HANG,
    SLOW,
    fixture_env,
    needs_workers,
    plain,
    worker_pids,
)


def test_rollouts_are_the_same_everywhere_and_mix_with_steps(client, embedded):
    settings = {"masks": "both", "options": {"seats": 3}}
    with (
        client.open("melee", 75, workers=2, buffers=3, **settings) as pool,
        embedded.open(fixture_env("melee"), 75, workers=0, **settings) as local,
        embedded.open(fixture_env("melee"), 75, workers=0, **settings) as twin,
    ):
        for each in (pool, local):
            each.set_policy([linear(pool, seed) for seed in range(3)])
            each.reset(seed=1)
        batch = twin.reset(seed=1)
        for version in range(3):
            for each in (pool, local):
                each.async_rollout(7 + version)
                each.set_weights({"gain": version}, seat=1)
            for call in (lambda: pool.step(np.zeros(75)), pool.log, lambda: pool.async_rollout(1)):
                with pytest.raises(CallOrderError, match="recv_rollout"):
                    call()
            rollout = pool.recv_rollout()
            assert rollout.version == version and plain(rollout) == plain(local.recv_rollout())
            assert rollout.outputs["value"][rollout.player == 1].any() == (version != 1)
            batch = assert_twin_agrees(rollout, twin, batch)
            with pytest.raises(InvalidRequest, match="illegal now"):
                pool.step(rollout.next_mask.argmin(axis=1))
            actions = 69 - rollout.next_mask[:, ::-1].argmax(axis=1)
            batch, _ = twin.step(actions), local.step(actions)
            assert plain(pool.step(actions)) == plain(batch)

        pool.set_weights({"bias": np.full(70, np.inf)}, seat=2)
        with pytest.raises(InvalidRequest, match=r"a logit of \+inf"):
            pool.rollout(5)
        with pytest.raises(CallOrderError, match="reset"):
            pool.rollout(5)
        pool.set_policy(linear(pool))
        pool.reset()
        pool.async_rollout(50)  # The reset drops it.
        pool.reset(seed=2)
        assert_twin_agrees(pool.rollout(3), twin, twin.reset(seed=2))


@pytest.mark.timeout(60)
def test_a_reset_stops_the_rollout_that_it_drops(client, embedded):
    """Played out, it would take hours."""
    with (
        client.open("faulty", 2, workers=2) as pool,
        embedded.open(fixture_env("faulty"), 2, workers=0) as twin,
    ):
        pool.set_policy(always(SLOW).with_weights({"at": 5}))
        pool.reset(seed=0)
        for pause in (0, 0.1):
            pool.async_rollout(100_000)
            time.sleep(pause)
            pool.reset(seed=1)
            assert_twin_agrees(pool.rollout(4), twin, twin.reset(seed=1))


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.timeout(180, method="thread")
def test_ctrl_c_leaves_a_slow_rollout_in_flight_and_a_failure_drops_it(client, ctrl_c):
    with client.open("faulty", 1, workers=1, step_timeout=2) as pool:
        pool.set_policy(always(SLOW))
        pool.reset(seed=0)
        pool.async_rollout(6)  # It takes 3 s, in steps of 0.5 s.
        ctrl_c(0.7)
        with pytest.raises(KeyboardInterrupt):
            pool.recv_rollout()
        assert pool.recv_rollout().obs[:, 0, 0].tolist() == list(range(6))

        pool.set_weights({"chosen": ERROR, "at": 8})
        with pytest.raises(WorkerCrashed, match="the simulator diverged"):
            pool.rollout(5)
        for call in (pool.recv_rollout, lambda: pool.rollout(1), lambda: pool.step([FINE])):
            with pytest.raises(WorkerCrashed, match="the simulator diverged"):
                call()
        pool.reset()
        rollout = pool.rollout(5)
        assert rollout.version == 1 and rollout.obs[:, 0, 0].tolist() == list(range(5))


@pytest.mark.slow
@needs_workers
@pytest.mark.not_on("tcp", "sharded", reason="a gateway waits as a local trainer does")
def test_a_restarted_worker_plays_its_share_anew_and_a_stuck_one_is_killed(client):
    with client.open("faulty", 2, workers=2, on_crash="restart", label="rolling") as pool:
        pool.set_policy(always(SLOW).with_weights({"at": 4}))
        pool.reset(seed=0)
        assert not pool.rollout(3).restarted.any()
        victim = worker_pids(client, "rolling")[1]
        pool.async_rollout(4)
        time.sleep(0.6)
        os.kill(victim, signal.SIGKILL)
        rollout = pool.recv_rollout()
        assert rollout.restarted.tolist() == [False, True]
        assert rollout.obs[..., 0].T.tolist() == [[3, 4, 5, 6], [0, 1, 2, 3]]
        assert not (rollout.truncated.any() or pool.rollout(1).restarted.any())
    with client.open("faulty", 1, workers=1, step_timeout=1.5) as pool:
        pool.set_policy(always(HANG).with_weights({"at": 2}))
        pool.reset(seed=0)
        with pytest.raises(StepTimeout):
            pool.rollout(5)
