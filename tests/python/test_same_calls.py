"""An env receives the calls that it would under SyncVectorEnv, and no others."""

import functools
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from envserver import InvalidRequest
from tests.python_envs import assert_same
from tests.support import eventually

pytestmark = pytest.mark.native


class Logged(gymnasium.Env):
    """Writes each call to a file, so that those of a second copy or a fork show too."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def __init__(self, path):
        self._path, self._level = path, 0
        self._log("__init__")

    def reset(self, *args, **kwargs):
        self._log("reset", args, kwargs)
        super().reset(seed=kwargs.get("seed"))
        return self.np_random.random(1, np.float32), {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        self._log("step", action)
        draw = self.np_random.random(1, np.float32)
        return draw, 1.0, bool(draw < 0.25), bool(draw > 0.85), {}

    def render(self):
        self._log("render")

    def poke(self, *args, **kwargs):
        self._log("poke", args, kwargs)

    def close(self):
        self._log("close")

    level = property(
        lambda self: self._log("get level") or self._level,
        lambda self, value: self._log("set level", value),
    )

    def _log(self, *call):
        with open(self._path, "a") as file:
            print(call, file=file)


@st.composite
def sessions(draw):
    """How many envs, and what a trainer does with them, beginning with a full reset."""
    count = draw(st.integers(1, 5))

    def each(values):
        return st.lists(values, min_size=count, max_size=count)

    seeds = st.integers(0, 99) | each(st.integers(0, 99))
    some_seeds = st.none() | seeds | each(st.none() | st.integers(0, 99))
    options = st.sampled_from([None, {}, {"day": 3}])
    steps = st.tuples(st.just("step"), st.lists(each(st.integers(0, 2)), min_size=1, max_size=6))
    others = st.one_of(
        st.tuples(
            st.just("reset"), some_seeds, options, st.none() | each(st.booleans()).filter(any)
        ),
        st.tuples(
            st.just("set_attr"), st.just("level"), st.integers(0, 9) | each(st.integers(0, 9))
        ),
        st.sampled_from([("render",), ("get_attr", "level"), ("call", "poke", 1, [2])]),
    )
    rounds = draw(st.lists(st.tuples(steps, others), min_size=4, max_size=12))
    first = ("reset", draw(seeds), draw(options), None)
    return count, [first, *(command for pair in rounds for command in pair)]


def play(envs, commands):
    """Returns every result."""
    results = []
    for name, *arguments in commands:
        if name == "reset":
            seed, options, mask = arguments
            if mask:
                options = (options or {}) | {"reset_mask": np.array(mask)}
            results.append(envs.reset(seed=seed, options=options))
        elif name == "step":
            for actions in arguments[0]:
                results.append(envs.step(np.array(actions)))
                ended = results[-1][2] | results[-1][3]
                if ended.any() and envs.autoreset_mode is AutoresetMode.DISABLED:
                    results.append(envs.reset(options={"reset_mask": ended}))
        else:
            results.append(getattr(envs, name)(*arguments))
    envs.close()
    return results


def logs(folder):
    return {path.name: path.read_text().splitlines() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("mode", AutoresetMode)
@settings(max_examples=6)
@given(session=sessions(), workers=st.sampled_from([None, 1, 2]), buffers=st.integers(1, 3))
def test_each_env_gets_the_calls_of_sync_vector_env(make_vec, mode, session, workers, buffers):
    count, commands = session
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:

        def makers(folder):
            return [functools.partial(Logged, f"{folder}/{env}") for env in range(count)]

        envs = make_vec(makers(ours), autoreset_mode=mode, workers=workers, buffers=buffers)
        results = play(envs, commands)
        expected = play(SyncVectorEnv(makers(theirs), autoreset_mode=mode), commands)
        assert logs(ours) == logs(theirs)
        for pair in zip(results, expected, strict=True):
            assert_same(*pair)


def test_opening_a_pool_with_masks_only_makes_its_envs(embedded, tmp_path):
    with embedded.open(functools.partial(Logged, tmp_path / "all"), 3) as pool:
        assert logs(tmp_path) == {"all": ["('__init__',)"] * 3}
        assert pool.reset().mask.tolist() == [[True, True, False]] * 3


def test_the_first_env_of_a_refused_pool_is_closed(embedded, tmp_path):
    def make():
        env = Logged(tmp_path / "only")
        env.action_space = spaces.Box(0, 1)
        return env

    with pytest.raises(InvalidRequest, match="has no action masks"):
        embedded.open(make, 3, masks="dense")
    eventually(lambda: logs(tmp_path) == {"only": ["('__init__',)", "('close',)"]})
