"""A vector env's spaces and attributes, against SyncVectorEnv's."""

import collections
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import batch_space

from envserver.pool import spaces as pool_spaces
from envserver.protocol import values
from envserver.worker.hosts.gymnasium import spaces as described
from tests.python_envs import Scripted, assert_same

SPACES = ["single_observation_space", "single_action_space", "observation_space", "action_space"]


def nested(sort_keys=True):
    inner = spaces.Tuple([spaces.Discrete(99), spaces.MultiBinary(9)])
    space = spaces.Dict(collections.OrderedDict(z=spaces.Box(0, 1, (2,)), a=inner))
    space.sort_keys = sort_keys
    return space


@pytest.mark.parametrize("sort_keys", [False, True])
def test_spaces_keep_their_order_and_their_seeds(make_vec, sort_keys):
    def make():
        env = Scripted(None, nested(sort_keys), nested(sort_keys))
        env.observation_space.seed(1)
        env.action_space.seed(2)
        env.action_space.sample()
        env.action_space["z"]._np_random = np.random.Generator(np.random.MT19937(3))
        return env

    theirs = SyncVectorEnv([make] * 2)
    with make_vec(make, 2, workers=1) as ours:
        for name in SPACES:
            assert list(getattr(ours, name)) == list(getattr(theirs, name))
            assert_same(getattr(ours, name).sample(), getattr(theirs, name).sample())
        assert list(ours.reset()[0]) == list(theirs.reset()[0])


@pytest.mark.parametrize("render_mode", [None, "rgb_array"])
@pytest.mark.parametrize("env", ["CartPole-v1", "gym:CartPole-v1"])
def test_a_vector_env_has_gymnasiums_attributes(make_vec, env, render_mode):
    theirs = gymnasium.make_vec("CartPole-v1", 3, "sync", render_mode=render_mode)
    with make_vec(env, 3, render_mode=render_mode, workers=1) as ours:
        for name in ("autoreset_mode", "render_mode", "copy", "observation_mode", "closed"):
            assert getattr(ours, name) == getattr(theirs, name)
        for name in ("id", "max_episode_steps", "reward_threshold"):
            assert getattr(ours.spec, name) == getattr(theirs.spec, name)
        for seed, mask in [(42, [1, 1, 1]), ([7, None, 1], [1, 1, 0]), (9, [0, 1, 0])]:
            for envs in (ours, theirs):
                partial = {"reset_mask": np.array(mask, bool)}
                envs.reset(seed=seed, options=None if all(mask) else partial)
            assert ours.np_random_seed == theirs.np_random_seed
        assert list(map(type, ours.np_random)) == list(map(type, theirs.np_random))


def test_a_large_box_is_gymnasiums_without_the_copies(monkeypatch):
    monkeypatch.setattr(pool_spaces, "_LARGE", 10)
    colours = spaces.Box(0, np.tile(np.uint8([9, 5, 7]), (2, 4, 1)), dtype=np.uint8)
    theirs = spaces.Dict(b=colours, a=spaces.Tuple([spaces.Box(-np.inf, 1, (4, 4)), nested()]))
    state = values.unpack(described.state(theirs, trusted=False))
    ours = pool_spaces.to_gymnasium(described.observation_space(theirs), state)
    for pair in [(ours, theirs), (pool_spaces.batched(ours, 3), batch_space(theirs, 3))]:
        assert pair[0] == pair[1] and pair[0].seed(0) == pair[1].seed(0)
        assert_same(sample := pair[0].sample(), pair[1].sample())
        assert sample in pair[0]


def test_the_spaces_of_4k_pictures_take_no_memory():
    high = np.broadcast_to(np.uint8([255, 255, 100]), (2160, 3840, 3))
    space = described.observation_space(spaces.Box(0, high, dtype=np.uint8))
    assert (space.low, space.high) == ((0,), (255, 255, 100))
    tracemalloc.start()
    batched = pool_spaces.batched(pool_spaces.to_gymnasium(space), 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (batched.shape, batched.high[63, 9, 9].tolist()) == ((64, *high.shape), [255, 255, 100])
    assert peak < 1 << 20


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, bool])
def test_a_box_with_a_bound_for_each_pixel_arrives_whole_and_not_as_a_list(embedded, dtype):
    high = np.random.default_rng(0).integers(0, 200, (3, 200, 300)).astype(dtype)
    box = spaces.Box(np.zeros_like(high), high, dtype=dtype)
    with embedded.open(lambda: Scripted(None, box), 2, workers=1) as pool:
        assert pool.observation_space == box and pool.observation_spaces() == (box, box)
        assert pool.observation_space.high.flags.writeable
        assert pool.plan.spec.observation.high == (high.max(),)
