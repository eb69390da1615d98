"""`make_vec` against `gymnasium.make_vec`, over the options."""

import contextlib

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import envserver
from tests.atari_oracle import IDS

gymnasium.register_envs(ale_py)

INFO = ("env_id", "lives", "frame_number", "episode_frame_number")
MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
# Short lives, colour loss, paddles, frames that take too long, and resets that draw numbers.
GAMES = ["breakout", "air_raid", "pong", "qbert", "video_checkers", "double_dunk", "skiing"]
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "repeat_action_probability": st.sampled_from([0, 0.1234567, 0.9]),
        "frameskip": st.integers(1, 6),
        "max_num_frames_per_episode": st.integers(1, 120),
        "img_height": st.sampled_from([105, 210, 125]) | st.integers(1, 300),
        "img_width": st.sampled_from([80, 160, 40]) | st.integers(1, 200),
        "stack_num": st.integers(1, 5),
        "noop_max": st.integers(0, 40),
    }
    | dict.fromkeys(["full_action_space", "grayscale", "maxpool", "use_fire_reset"], st.booleans())
    | dict.fromkeys(["episodic_life", "life_loss_info", "reward_clipping"], st.booleans()),
)


def assert_same_run(game, options, mode, seed, steps, num_envs=2, workers=0):
    """Returns how many episodes ended."""
    theirs = gymnasium.make_vec(IDS[game], num_envs, autoreset_mode=mode, num_threads=1, **options)
    ours = envserver.make_vec(
        IDS[game], num_envs, autoreset_mode=mode, options=options, workers=workers
    )
    with contextlib.closing(theirs), ours:
        assert ours.observation_space == theirs.observation_space
        assert ours.single_action_space == theirs.single_action_space
        rng, endings = np.random.default_rng(seed), 0
        assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
        for step in range(steps):
            if step == steps - 5:
                again = seed // 2 if seed % 2 else None
                assert_same(ours.reset(seed=again), theirs.reset(seed=again))
            actions = rng.integers(ours.single_action_space.n, size=num_envs)
            mine, expected = ours.step(actions), theirs.step(actions)
            assert_same(mine, expected)
            ended = mine[2] | mine[3]
            endings += ended.sum()
            if mode == AutoresetMode.SAME_STEP and ended.any():
                for env in np.flatnonzero(ended):
                    went_on = mine[4]["episode_frame_number"] == mine[4]["final_info"][INFO[3]]
                    unwritten = options.get("life_loss_info") and went_on[env]
                    final = expected[0] if unwritten else expected[4]["final_obs"]
                    assert_array_equal(mine[4]["final_obs"][env], final[env])
    return endings


def assert_same(mine, expected):
    for part, other in zip(mine[:-1], expected[:-1], strict=True):
        assert np.array_equal(part, other), np.argwhere(part != other)
    for name in INFO:
        assert_array_equal(mine[-1][name], expected[-1][name], strict=True)


@settings(max_examples=6)
@given(st.sampled_from(GAMES), OPTIONS, st.sampled_from(MODES), st.integers(0, 2**31 - 3))
@example("pong", {"max_num_frames_per_episode": 40, "grayscale": False}, MODES[1], 1)
@example("pong", {"img_height": 105, "img_width": 80}, MODES[0], 2)
def test_any_options_equal_ale(game, options, mode, seed):
    assert_same_run(game, options, mode, seed, 40, num_envs=1)


@pytest.mark.slow
@pytest.mark.timeout(900)
@settings(max_examples=250)
@given(
    st.sampled_from(GAMES * 10 + list(IDS)), OPTIONS, st.sampled_from(MODES), st.integers(0, 999)
)
def test_many_more_options_equal_ale(game, options, mode, seed):
    assert_same_run(game, options, mode, seed, 100, num_envs=1)


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, MODES[0]),
        ({"life_loss_info": True}, MODES[0]),
        ({"life_loss_info": True}, MODES[1]),
        ({"episodic_life": True}, MODES[1]),
    ],
)
def test_lives_and_endings_equal_ale(options, mode):
    assert assert_same_run("breakout", options, mode, 0, 220, workers=2 * (not options)) > 0


@pytest.mark.native
@pytest.mark.parametrize("width", ["baseline", "avx2"])
def test_every_vector_width_equals_ale(width, monkeypatch):
    monkeypatch.setenv("ENVSERVER_VECTOR_WIDTH", width)
    assert_same_run("seaquest", {}, MODES[0], 0, 30, num_envs=1)
    assert_same_run("air_raid", {"img_width": 67}, MODES[0], 0, 10, num_envs=1)


@pytest.mark.slow
@pytest.mark.parametrize("game", IDS)
def test_default_options_equal_ale(game):
    assert_same_run(game, {"max_num_frames_per_episode": 800}, MODES[0], 7, 300, num_envs=1)
