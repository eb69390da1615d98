"""What envs share in their process: children, signals and the global random generators."""

import multiprocessing
import random
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envserver import InvalidRequest
from tests.python_envs import Scripted

pytestmark = pytest.mark.native

SCRIPT = """
import dataclasses, multiprocessing, gymnasium, envserver, beside

print("started")
offset = 0

@dataclasses.dataclass
class Reply:
    number: int

def set_offset(value):
    global offset
    offset = value

def add(request):
    return Reply(request.number + offset + beside.ONE)

def serve(pipe):
    pipe.send(add(pipe.recv()))

class Parent(beside.Base):
    def __init__(self):
        self.target = serve  # This env's own copy.

    def ask(self, method):
        context = multiprocessing.get_context(method)
        ours, theirs = context.Pipe()
        child = context.Process(target=self.target, args=(theirs,))
        child.start()
        ours.send(Reply(1))
        first = ours.recv()
        child.join()
        with context.Pool(1, set_offset, (10,)) as pool:
            return type(first) is Reply, first.number, pool.apply(add, (Reply(1),)).number

with envserver.connect() as client:
    pool = client.open(Parent, 2, workers=1, step_timeout=120)
    for method in ("fork", "spawn", "forkserver"):
        print(*pool.call_on([0], "ask", method))
"""
BESIDE = """
import gymnasium

ONE = 1

class Base(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
"""


def test_children_start_by_any_method_with_targets_from_the_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text(BESIDE)
    done = subprocess.run([sys.executable, tmp_path / "train.py"], capture_output=True, text=True)
    assert done.stdout == "started\n" + "(True, 2, 12)\n" * 3, done.stderr


class Parent(Scripted):
    def start_method(self):
        return multiprocessing.get_start_method(allow_none=True)

    def end_children(self, count):
        """Each is terminated the moment that it exists."""
        codes = []
        for _ in range(count):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
            child.start()
            child.terminate()
            child.join(10)
            codes.append(child.exitcode)
        return codes


@pytest.mark.parametrize("method", ["spawn", None])
def test_an_env_has_the_trainers_start_method(embedded, method):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(method, force=True)
    try:
        with embedded.open(Parent, workers=1) as pool:
            assert pool.call("start_method") == (method,)
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_an_env_can_end_its_own_child(embedded):
    with embedded.open(Parent, workers=1) as pool:
        assert pool.call("end_children", 10) == ([-signal.SIGTERM] * 10,)
        assert pool.reset().obs.shape == (1, 2)


class Gambler(gymnasium.Env):
    """It observes the global generators."""

    observation_space, action_space = spaces.Box(0, 1, (2,), np.float64), spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return np.array([random.random(), np.random.rand()]), {}

    def step(self, action):
        return self.reset()[0], 0, False, False, {}


def test_a_seeded_reset_of_all_envs_seeds_the_global_generators(embedded):
    def run(pool, seed, **settings):
        return np.stack([pool.reset(seed, **settings).obs, pool.step([0] * 4).obs]).tolist()

    with embedded.open(Gambler, 4, workers=2) as pool, embedded.open(Gambler, 4, workers=2) as twin:
        first = run(pool, 3)
        assert first == run(twin, 3) == run(pool, 3)
        others = [run(pool, 4), run(pool, None), run(pool, [70] * 4)]
        assert len(np.unique([first, *others])) == 4 * 16
        partial = [run(each, 3, where=np.arange(4) < 3) for each in (pool, twin)]
        assert partial[0][0][0] != partial[1][0][0]


@pytest.mark.slow
def test_torchs_generator_is_seeded_too(embedded):
    class Torchy(Gambler):
        def __init__(self):
            self.torch = __import__("torch")

        def reset(self, *, seed=None, options=None):
            return self.torch.rand(2).numpy(), {}

    with embedded.open(Torchy, 2, workers=2) as pool:
        first = pool.reset(seed=1).obs
        assert (pool.reset(seed=1).obs == first).all() and len(np.unique(first)) == 4


def test_seeding_does_not_hide_global_draws_from_a_snapshot(embedded):
    def script(env, action):
        return np.random.rand(2), 0, False, False, {}

    with embedded.open(lambda: Scripted(script), workers=1) as pool:
        pool.reset(seed=0)
        pool.step([0])
        pool.reset(seed=0)
        with pytest.raises(InvalidRequest, match="draws from the global"):
            pool.snapshot()


def test_envs_in_the_trainer_leave_its_process_alone(embedded):
    def shared_state():
        hooks = sys.breakpointhook, dict(vars(sys.modules["__main__"]))
        specs = list(map(id, gymnasium.registry.values()))
        return list(sys.path), specs, hooks, random.getstate(), np.random.get_state()[1].tolist()

    made, before = [], shared_state()
    with embedded.open(lambda: made.append(Scripted()) or made[-1], 2, workers=0) as pool:
        pool.reset(seed=5)
    assert [env.np_random_seed for env in made] == [5, 6]
    assert shared_state() == before
