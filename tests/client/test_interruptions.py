"""Ctrl-C may fall anywhere in a call, not only in its wait."""

import contextlib
import os
import signal
import threading

import numpy as np
import psutil
import pytest

from envserver import CallOrderError, WorkerCrashed, evaluate
from tests.support import FINE, HANG, SEGFAULT, SLOW, eventually, fixture_env, plain, worker_pids


def interrupt(work, error=KeyboardInterrupt):
    """Repeat `work` until a signal, at whatever instant the kernel picks, has interrupted it."""
    fired = []

    def handler(*_):
        fired.append(True)
        raise error

    before = signal.signal(signal.SIGPROF, handler)
    try:
        with contextlib.suppress(error):
            signal.setitimer(signal.ITIMER_PROF, 1e-4)
            while not fired:
                work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, SystemExit])
@pytest.mark.parametrize("call", ["step", "recv", "drain"])
def test_every_step_is_returned_exactly_once(client, call, error):
    buffers = 2 if call == "drain" else 1
    with client.open(fixture_env("faulty"), 2, workers=1, buffers=buffers) as pool:
        seen, actions = [pool.reset()], np.full(2, FINE)

        def work():
            if call == "step":
                return seen.append(pool.step(actions))
            pool.send(None, actions)
            return seen.append(pool.recv()) if call == "recv" else seen.extend(pool.drain())

        for _ in range(20):
            interrupt(work, error)
            seen += pool.drain()
        seen.append(pool.step(actions))
    for env in range(2):
        steps = np.concatenate([batch.obs[batch.env_ids == env, 0] for batch in seen])
        np.testing.assert_array_equal(steps, np.arange(len(steps)))


def test_an_interrupted_call_leaves_the_next_one_whole(client):
    with client.open(fixture_env("countdown"), 2, workers=1, step_timeout=10) as pool:
        for bonus in range(40):
            interrupt(lambda: pool.get("step"))
            pool.put("bonus", bonus)
            assert pool.get("bonus").tolist() == [bonus] * 2


def test_a_reset_that_is_repeated_while_workers_start_is_not_skipped(client):
    settings = {"buffers": 1, "workers": 2, "options": {"in_init": SLOW}, "label": "twice"}
    with client.open(fixture_env("faulty"), 3, **settings) as pool:
        first = pool.reset(seed=0)
        with pytest.raises(WorkerCrashed):
            pool.step([FINE, FINE, SEGFAULT])
        # This one has no command left to finish, and its two envs make it the slower to start.
        os.kill(pid := worker_pids(client, "twice")[0], signal.SIGKILL)
        eventually(lambda: not psutil.pid_exists(pid))
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pool.reset(seed=0)
        assert plain(pool.reset(seed=0)) == plain(first)


def test_one_ctrl_c_ends_an_evaluation_whose_env_is_stuck(client):
    def policy(batch):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        return [HANG]

    pool = client.open(fixture_env("faulty"), 1, step_timeout=10)
    with pool, pytest.raises(KeyboardInterrupt):
        evaluate(pool, policy, 1)


def test_no_step_goes_unrecorded_after_an_interrupted_evaluation(client):
    def policy(batch):
        raise KeyboardInterrupt

    replay = client.create_replay("interrupted", 8)
    with client.open(fixture_env("faulty"), 1, replay=replay) as pool:
        with pytest.raises(KeyboardInterrupt):
            evaluate(pool, policy, 1)
        with pytest.raises(CallOrderError, match="reset"):
            pool.step([FINE])
        pool.reset()
        pool.step([FINE])
        assert len(replay) == 1
    replay.delete()


def test_what_an_interrupted_put_set_survives_a_restart(client):
    settings = {"workers": 1, "on_crash": "restart", "label": "put"}
    with client.open(fixture_env("countdown"), 1, **settings) as pool:
        pool.reset()
        os.kill(pid := worker_pids(client, "put")[0], signal.SIGSTOP)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            pool.put("bonus", 5)
        os.kill(pid, signal.SIGCONT)
        assert pool.get("bonus") == 5
        os.kill(pid, signal.SIGKILL)
        assert pool.step([0]).restarted and pool.get("bonus") == 5
