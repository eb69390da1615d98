"""make_vec against Gymnasium's SyncVectorEnv, bit for bit."""

import functools

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode

from tests.python_envs import Orchard, Scripted, assert_matches_sync, assert_same

pytestmark = pytest.mark.native
gymnasium.register_envs(ale_py)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi-v4", "Blackjack-v1"])
def test_toy_text(make_vec, name, mode):
    with make_vec(f"gym:{name}", 5, autoreset_mode=mode, workers=1, buffers=2) as ours:
        factories = [functools.partial(gymnasium.make, name)] * 5
        assert assert_matches_sync(ours, factories, 220, resets=0.001) > 2
        assert (ours.spec.id, ours.spec.max_episode_steps) == (
            name,
            gymnasium.spec(name).max_episode_steps,
        )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_dict_observations_and_changing_infos(make_vec, mode):
    with make_vec(Orchard, 7, autoreset_mode=mode, workers=2, buffers=2) as ours:
        assert assert_matches_sync(ours, [Orchard] * 7, 100) > 50


@pytest.mark.parametrize(
    "mode, limit, steps",
    [
        (AutoresetMode.SAME_STEP, 25, 60),
        *(pytest.param(mode, None, 1300, marks=pytest.mark.slow) for mode in AutoresetMode),
    ],
)
def test_pong(make_vec, mode, limit, steps):
    pong = functools.partial(gymnasium.make, "ALE/Pong-v5", limit)
    settings = {"autoreset_mode": mode, "max_episode_steps": limit, "workers": 1}
    with make_vec("gym:ALE/Pong-v5", 2, **settings) as ours:
        assert assert_matches_sync(ours, [pong] * 2, steps, resets=0.02 if limit else 0) >= 2


def test_more_envs_than_a_block_with_box_actions(make_vec):
    with make_vec("gym:Pendulum-v1", 70, options={"g": 5}, max_episode_steps=4, workers=1) as ours:
        pendulum = functools.partial(gymnasium.make, "Pendulum-v1", 4, g=5)
        assert assert_matches_sync(ours, [pendulum] * 70, 12) > 100


@pytest.mark.parametrize("limit", [7, 0])
def test_wrappers_outside_a_replaced_time_limit_see_its_endings(make_vec, limit):
    def recorded(steps=None):
        env = wrappers.RecordEpisodeStatistics(gymnasium.make("MountainCar-v0", steps))
        return WithoutClock(env)

    factories = [functools.partial(recorded, limit or -1)] * 2
    with make_vec(recorded, 2, max_episode_steps=limit, workers=1) as ours:
        assert bool(assert_matches_sync(ours, factories, 210, resets=0)) == bool(limit)
        assert ours.spec.max_episode_steps == (limit or None)


class WithoutClock(gymnasium.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        result[4].get("episode", {}).pop("t", None)
        return result


def test_a_list_of_functions_gives_each_env_its_own(make_vec):
    factories = [lambda g=g: gymnasium.make("Pendulum-v1", g + 2, g=g) for g in range(1, 6)]
    with make_vec(factories, workers=2, buffers=2) as ours:
        assert assert_matches_sync(ours, factories, 20) > 10
        assert ours.get_attr("g") == (1, 2, 3, 4, 5)


def test_an_env_that_its_function_seeds_keeps_that_stream(make_vec):
    def seeded():
        env = gymnasium.make("Taxi-v4")
        env.reset(seed=5)
        return env

    with make_vec(seeded, 2, workers=1) as ours:
        assert_same(ours.reset(), gymnasium.vector.SyncVectorEnv([seeded] * 2).reset())


def test_without_copies_only_the_observations_are_overwritten(make_vec):
    theirs = gymnasium.vector.SyncVectorEnv([Orchard] * 3, copy=False)
    with make_vec(Orchard, 3, workers=1, copy=False) as ours:
        kept = []
        for envs in (ours, theirs):
            envs.reset(seed=0)
            kept.append([envs.step(np.full(3, step % 3 - 1))[1:] for step in range(20)])
        assert_same(*kept)


def test_without_copies_a_c_envs_masks_are_kept_too(make_vec):
    with make_vec("MinVertexCover-v0", 1, workers=1, copy=False) as envs:
        mask = envs.reset(seed=0)[1]["action_mask"]
        envs.step(action := mask.argmax(1))
        assert mask[0, action]


def test_reset_options_reach_the_envs_once(make_vec):
    theirs = gymnasium.vector.SyncVectorEnv([Orchard] * 3)
    mask = np.array([True, False, True])
    with make_vec(Orchard, 3, workers=1) as ours:
        for options in ({"day": 8}, None, {"day": 4, "reset_mask": mask}, {}, None):
            assert_same(
                *(e.reset(seed=1, options=options and dict(options)) for e in (ours, theirs))
            )
            for _ in range(4):
                assert_same(*(envs.step(np.ones(3, int)) for envs in (ours, theirs)))


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiBinary([2, 3]),
        spaces.Box(-np.inf, np.inf, (2,), np.float64),
        spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 300]])]),
        spaces.Dict(
            go=spaces.Box(-1, 1, (2,), np.float32),
            use=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2), spaces.Box(0, 1, ())]),
        ),
    ],
    ids=["binary", "box", "tuple", "dict"],
)
def test_actions_arrive_as_gymnasium_gives_them(make_vec, space):
    def echo():
        def script(env, action):
            return 0, 0, False, False, {"action": [action]}

        return Scripted(script, spaces.Discrete(1), space)

    with make_vec(echo, 3, workers=1) as ours:
        assert_matches_sync(ours, [echo] * 3, 10)
