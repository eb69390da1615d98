"""workers=0: the envs run in the trainer, give the same results, and leave it alone."""

import bdb
import os
import random
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import psutil
import pytest

import envserver
from envserver import CallOrderError, InvalidRequest, OutOfCapacity, WorkerCrashed
from tests.oracles import Countdown
from tests.support import ERROR, FINE, fixture_env, running_server, trajectory


@pytest.mark.parametrize("env", ["Acrobot-v1", "ConnectFour-v0", "gym:Taxi-v4"])
def test_results_are_those_of_workers(client, env):
    with client.open(env, 67, workers=0) as here, client.open(env, 67, workers=2) as there:
        assert (here.transport, there.transport) == ("in_process", "shm")
        assert trajectory(here, 60) == trajectory(there, 60)


def test_an_env_is_the_trainers_own_object_and_is_closed(client):
    made, closed = [], []

    class Watched(Countdown):
        def close(self):
            closed.append(os.getpid())

    def make():
        made.append(Watched())
        return made[-1]

    with client.open(make, 3, workers=0) as pool:
        pool.reset()
        pool.step([0] * 3)
        assert [env.episode for env in made] == [1] * 3
    assert closed == [os.getpid()] * 3


def test_the_path_the_registry_and_the_global_generators_are_left_alone(client):
    def state():
        generators = random.getstate(), repr(np.random.get_state())
        return list(sys.path), {k: id(v) for k, v in gymnasium.registry.items()}, generators

    gymnasium.make("CartPole-v1")
    before = state()
    with client.open("gym:CartPole-v1", 2, workers=0) as pool:
        pool.reset(seed=1)
        pool.step([0, 1])
    assert state() == before


def test_a_breakpoint_in_an_env_reaches_the_debugger(tmp_path):
    (tmp_path / "train.py").write_text(
        "import envserver, gymnasium\n"
        "class Curious(gymnasium.Wrapper):\n"
        "    def step(self, action):\n"
        "        breakpoint()\n"
        "        return super().step(action)\n"
        "envs = envserver.make_vec(lambda: Curious(gymnasium.make('Taxi-v4')), 1, workers=0)\n"
        "envs.reset()\n"
        "print('reward', envs.step([3])[1])\n"
    )
    command = [sys.executable, tmp_path / "train.py"]
    done = subprocess.run(command, input="p int(action) + 700\nc\n", capture_output=True, text=True)
    assert "703" in done.stdout and "reward [-1.]" in done.stdout, done.stderr


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, bdb.BdbQuit])
def test_an_exception_in_an_env_is_kept_and_reset_revives(client, error):
    class Raising(Countdown):
        def step(self, action):
            if action == 2:
                raise error
            return super().step(action)

    crash = error is ZeroDivisionError
    with client.open(Raising, 2, workers=0) as pool:
        pool.reset()
        pool.set_attr("index", 2)
        with pytest.raises(WorkerCrashed if crash else error) as caught:
            pool.step([0, 2])
        assert isinstance(caught.value.__cause__ if crash else caught.value, error)
        with pytest.raises(WorkerCrashed if crash else CallOrderError, match="reset"):
            pool.step([0, 0])
        assert pool.reset().obs.tolist() == [[2, 0, 0]] * 2


def test_a_c_envs_error_is_raised_and_reset_revives(client):
    with client.open(fixture_env("faulty"), 2, workers=0) as pool:
        pool.reset()
        with pytest.raises(WorkerCrashed, match="env 1: the simulator diverged"):
            pool.step([FINE, ERROR])
        pool.reset()
        assert pool.step([FINE, FINE]).obs[:, 0].tolist() == [1, 1]


def test_it_takes_no_shared_server_and_no_more_than_the_machine_has(client):
    with pytest.raises(OutOfCapacity, match="fewer envs"):
        client.open("CartPole-v1", 10**12, workers=0)
    with running_server() as server, pytest.raises(InvalidRequest, match="no address"):
        envserver.make_vec("CartPole-v1", workers=0, address=server.address)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_vector_env_feeds_a_replay_on_that_replays_server(client, workers):
    replay = client.create_replay("beside", 100)
    with envserver.make_vec("CartPole-v1", 4, replay=replay, workers=workers) as envs:
        envs.reset(seed=0)
        envs.step([0] * 4)
    assert len(replay) == 4 and client.status()["replays"]
    replay.delete()


def test_a_python_envs_state_goes_into_any_env(client):
    with client.open("gym:CartPole-v1", 3, workers=2) as pool:
        pool.reset(seed=0)
        states = pool.get_state()
        expected = pool.step([1] * 3).obs[2]
        pool.set_state([states[2], np.pad(states[2], (0, 8))], [0, 1])
        np.testing.assert_array_equal(pool.step([1] * 3).obs[:2], [expected] * 2)
        with pytest.raises(InvalidRequest, match="cut short"):
            pool.set_state(states[:, :-64])


def test_a_pool_that_is_left_open_closes_each_env_once_at_exit():
    program = (
        "import envserver, gymnasium\n"
        "class Noisy(gymnasium.Wrapper):\n"
        "    close = lambda self: print('closed')\n"
        "envs = envserver.make_vec(lambda: Noisy(gymnasium.make('Taxi-v4')), 2, workers=0)\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["closed"] * 2, "")


def test_closing_from_another_thread_waits_for_the_step(client):
    events, closers = [], []

    class Slow(Countdown):
        def step(self, action):
            closers.append(threading.Thread(target=pool.close))
            closers[0].start()
            time.sleep(0.1)
            events.append("stepped")
            return super().step(action)

        def close(self):
            events.append("closed")

    pool = client.open(Slow, 1, workers=0)
    pool.reset()
    with pytest.raises(CallOrderError, match="closed"):
        pool.step([0])
    closers[0].join()
    assert events == ["stepped", "closed"]


def test_ctrl_c_within_an_envs_close_is_raised(client):
    class Interrupted(Countdown):
        def close(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.open(Interrupted, 1, workers=0).close()


def test_a_vector_env_in_this_process_starts_no_server():
    before = psutil.Process().children()
    with envserver.make_vec("gym:CartPole-v1", 2, workers=0) as envs:
        assert envs.reset(seed=0)[0].shape == (2, 4)
        assert set(psutil.Process().children()) <= set(before)
