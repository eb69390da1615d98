"""Crashed and stuck envs: a prompt error or a restart, and never a wrong batch."""

import os
import signal
import threading
import time

import numpy as np
import pytest

from envserver import CallOrderError, InvalidRequest, StepTimeout, WorkerCrashed
from tests.support import (
    ERROR,
    FINE,
    FINISH,
    HANG,
    SEGFAULT,
    SLOW,
    eventually,
    is_gone,
    needs_one_server,
    needs_workers,
    plain,
    worker_pids,
)

pytestmark = needs_workers


def open_faulty(client, **settings):
    """Two workers: one has envs 0 and 1, the other 2 and 3."""
    pool = client.open("faulty", **{"num_envs": 4, "buffers": 1, "workers": 2} | settings)
    pool.reset(seed=0)
    return pool


@pytest.mark.parametrize(
    "fault, message",
    [
        (SEGFAULT, r"(?s)envs 2-3 of faulty .* killed by SIGSEGV.*about to segfault.*reset\(\)"),
        (ERROR, "envs 2-3 of faulty .* env 3: the simulator diverged"),
    ],
)
def test_a_crash_is_named_spares_others_and_reset_revives(client, fault, message):
    pool, bystander = open_faulty(client), open_faulty(client)
    start = time.monotonic()
    with pytest.raises(WorkerCrashed, match=message):
        pool.step([FINE, FINE, FINE, fault])
    assert time.monotonic() - start < 2
    for call in (lambda: pool.step([FINE] * 4), pool.recv, pool.log):
        with pytest.raises(WorkerCrashed, match=message):
            call()
    pool.reset(seed=0)
    assert plain(pool.step([FINE] * 4)) == plain(bystander.step([FINE] * 4))


@needs_one_server
def test_a_worker_killed_while_idle_fails_the_next_call(client):
    pool = open_faulty(client, label="killed")
    for call in (lambda: pool.step([FINE] * 4), pool.log):
        os.kill(worker_pids(client, "killed")[0], signal.SIGKILL)
        with pytest.raises(WorkerCrashed, match=r"envs 0-1 .* SIGKILL"):
            call()
        assert pool.reset().obs[:, 0].tolist() == [0] * 4


@pytest.mark.parametrize("during", ["step", "put"])
@needs_one_server
def test_a_stuck_env_times_out_and_its_worker_is_killed(client, during):
    pool = open_faulty(client, step_timeout=2, label="stuck")
    pids = worker_pids(client, "stuck")
    with pytest.raises(StepTimeout, match=r"envs 0-1 of faulty .* step_timeout=2 s"):
        pool.step([HANG, FINE, FINE, FINE]) if during == "step" else pool.put("fault", HANG, [0])
    assert [is_gone(pid) for pid in pids] == [True, False]
    pool.reset()
    assert pool.step([FINE] * 4).obs[:, 0].tolist() == [1] * 4


def test_faults_while_starting_reach_the_trainer(client):
    with pytest.raises(
        WorkerCrashed, match=r"(?s)while starting faulty.*SIGSEGV.*about to segfault"
    ):
        client.open("faulty", 2, options={"in_init": SEGFAULT})
    with pytest.raises(InvalidRequest, match="could not be set up: env 0: the simulator diverged"):
        client.open("faulty", 1, options={"in_init": ERROR})


@pytest.mark.parametrize("during", ["step", "put"])
def test_ctrl_c_interrupts_a_wait_and_loses_nothing(client, during):
    pool = open_faulty(client)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        pool.step([SLOW] * 4) if during == "step" else pool.put("fault", SLOW)
    steps = [batch.obs[:, 0].tolist() for batch in pool.drain()]
    assert steps == ([[1] * 4] if during == "step" else [])
    assert not pool.last_episodes().finished.any()
    assert pool.step([FINE] * 4).obs[:, 0].tolist() == [len(steps) + 1] * 4


def test_closing_from_another_thread_ends_a_wait(client):
    pool = open_faulty(client)
    closer = threading.Timer(0.2, pool.close)
    closer.start()
    with pytest.raises(CallOrderError, match="closed"):
        pool.step([HANG] * 4)
    closer.join()


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_restart_truncates_the_lost_episodes_and_keeps_them_out_of_statistics(client, mode):
    pool = open_faulty(client, on_crash="restart", autoreset=mode)
    first = pool.reset(seed=0).obs
    assert not pool.step([FINE] * 4).restarted.any()
    batch = pool.step([FINE, FINE, SEGFAULT, FINE])
    assert batch.restarted.tolist() == batch.truncated.tolist() == [False, False, True, True]
    assert (batch.reward.tolist(), batch.obs[:, 0].tolist()) == ([1, 1, 0, 0], [2, 2, 0, 0])
    assert not batch.terminated.any() and not len(batch.ended.env_ids)
    assert not np.isin(batch.obs[2:, 1], first[:, 1]).any()
    batch = pool.step([FINE] * 4)
    assert not batch.restarted.any() and not batch.truncated.any()
    own = 2 if mode == "same_step" else 1
    assert pool.step([FINISH] * 4).ended.returns.tolist() == [4, 4, own, own]


@needs_one_server
def test_restart_reports_the_loss_in_each_buffer(client):
    pool = open_faulty(client, on_crash="restart", buffers=2, workers=1, copy=False)
    pool.send(1, [FINE, FINE])
    held = pool.recv()
    pool.send(0, [SEGFAULT, FINE])
    assert pool.recv().restarted.all()
    assert held.obs[:, 0].tolist() == [1, 1]
    pool.send(1, [FINE, FINE])
    assert pool.recv().restarted.all()


def test_an_episode_that_ends_in_the_step_of_a_crash_is_lost_from_the_statistics_too(client):
    pool = open_faulty(client, num_envs=260, workers=1, on_crash="restart")
    batch = pool.step([FINISH] + [FINE] * 99 + [SEGFAULT] + [FINE] * 159)
    assert batch.restarted[0] and not len(batch.ended.env_ids)
    assert not pool.last_episodes().finished.any()


@needs_one_server
def test_a_batch_outlives_a_worker_killed_while_idle_and_put_reaches_the_next(client):
    pool = client.open("countdown", 4, workers=1, on_crash="restart", label="outlived")
    pool.reset()
    pool.send(None, [1] * 4)
    assert pool.get("step", [3]).tolist() == [1]
    os.kill(pid := worker_pids(client, "outlived")[0], signal.SIGKILL)
    eventually(lambda: worker_pids(client, "outlived") != [pid])
    pool.log()
    first, second = pool.drain()
    assert (first.ended.returns.tolist(), second.obs.tolist()) == ([11], [[2, 0, 1], [3, 0, 1]])
    assert not first.restarted.any() and not second.restarted.any()
    pool.put("bonus", 5)
    assert pool.step([0] * 4).restarted.all()
    assert pool.step([0] * 4).reward.tolist() == [15] * 4


def test_a_crash_within_an_order_is_an_error_even_with_restarts(client):
    pool = open_faulty(client, on_crash="restart")
    with pytest.raises(WorkerCrashed, match=r"(?s)envs 2-3 .*SIGSEGV.*reset\(\)"):
        pool.put("fault", SEGFAULT, [3])
    assert not pool.reset().restarted.any()


def test_a_replacement_may_take_longer_than_step_timeout_to_start(client):
    settings = {"options": {"in_init": SLOW}, "step_timeout": 1, "on_crash": "restart"}
    pool = open_faulty(client, workers=1, **settings)
    assert pool.step([SEGFAULT, FINE, FINE, FINE]).restarted[0]
    for _ in range(4):
        pool.step([FINE] * 4)
    with pytest.raises(StepTimeout):
        pool.step([HANG, FINE, FINE, FINE])


def test_repeated_crashes_raise_but_rare_ones_do_not(client):
    pool = open_faulty(client, on_crash="restart")
    for _ in range(6):
        for _ in range(110):
            pool.step([FINE] * 4)
        assert pool.step([SEGFAULT, FINE, FINE, FINE]).restarted[0]
    with pytest.raises(WorkerCrashed, match="5 crashes in quick succession"):
        for _ in range(5):
            pool.step([SEGFAULT, FINE, FINE, FINE])
    assert not pool.reset().restarted.any()
