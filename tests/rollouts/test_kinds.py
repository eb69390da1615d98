"""Rollouts of Atari and of other libraries' envs, and into replays, against twins that step."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import envserver
from envserver import InvalidRequest
from tests.multi_agent import Flock
from tests.policies import assert_twin_agrees, counter, linear
from tests.support import fixture_env, plain

pytestmark = pytest.mark.native

RELAY = Path(__file__).parents[1] / "pufferlib" / "envs" / "relay" / "binding.c"
LIVES = {"obs_type": "ram", "frameskip": 16, "life_loss_info": True}


def made_by(module, name):
    return lambda **options: getattr(importlib.import_module(module), name)(**options)


UNLIKE_AGENTS = made_by("mpe2.simple_speaker_listener_v4", "parallel_env")
KINDS = {
    "atari": ("ALE/Pong-v5", 2, 6, {"max_episode_steps": 4}),
    "atari's lives": ("ALE/Breakout-v5", 2, 30, {"options": LIVES}),
    "mujoco": ("Hopper-v5", 21, 30, {}),
    "envpool": ("envpool:CartPole-v1", 5, 20, {}),
    "envpool's seats": ("envpool:TicTacToe-v1", 5, 12, {}),
    "parallel": (Flock, 9, 12, {}),
    "padded": (UNLIKE_AGENTS, 4, 6, {"options": {"max_cycles": 4}}),
    "turns": (made_by("pettingzoo.classic.tictactoe_v3", "env"), 3, 12, {}),
    "pufferlib": (RELAY, 69, 9, {"options": {"players": 3, "horizon": 4}}),
}


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_rollout_equals_stepping_a_twin_and_a_step_follows_it(open_pool, kind, autoreset):
    env, count, steps, settings = KINDS[kind]
    if kind.startswith("envpool"):
        pytest.importorskip("envpool")
    if kind == "pufferlib" and autoreset == "next_step":
        settings = settings | {"buffers": 2}  # Such an env resets itself, so it has no other mode.
    else:
        settings = settings | {"autoreset": autoreset}
    pool, twin = (open_pool(env, count, **settings) for _ in range(2))
    pool.set_policy(linear(pool))
    pool.reset(seed=3)
    rollout = pool.rollout(steps)
    assert_twin_agrees(rollout, twin, batch := twin.reset(seed=3))
    assert len(rollout.ended.steps)
    actions = rollout.action[-1]
    if batch.mask is not None:
        actions = envserver.sample_legal(rollout.next_mask, space=pool.action_space)[0]
    assert plain(pool.step(actions)) == plain(twin.step(actions))
    assert plain(pool.last_episodes().lengths) == plain(twin.last_episodes().lengths)


def test_a_state_is_cleared_when_an_env_resets_itself(open_pool):
    pool = open_pool(RELAY, 6, options={"players": 3, "horizon": 4})
    pool.set_policy(counter(pool))
    pool.reset(seed=0)
    assert pool.rollout(9).outputs["moves"].T.tolist() == [[0, 1, 2, 3, 0, 1, 2, 3, 0]] * 6


def test_evaluate_plays_whole_atari_games_by_rollouts(open_pool):
    pool = open_pool("ALE/SpaceInvaders-v5", 1, options=LIVES | {"episodic_life": True})
    by_steps = envserver.evaluate(pool, lambda _: [1], 1, seed=0)
    assert plain(envserver.evaluate(pool, counter(pool, 1), 1, seed=0)) == plain(by_steps)


def test_frame_stacks_reach_a_replay_as_steps_put_them(embedded, open_pool):
    replays = [embedded.create_replay(name, 100, n_step=2, seed=0) for name in ("ran", "walked")]
    pool, twin = (
        open_pool("ALE/Pong-v5", 2, max_episode_steps=5, replay=each.name) for each in replays
    )
    pool.set_policy(linear(pool))
    pool.reset(seed=0)
    assert_twin_agrees(pool.rollout(8), twin, twin.reset(seed=0))
    pool.close()
    twin.close()
    ours, theirs = (each.sample(64) for each in replays)
    assert len(replays[0]) == 16 and len(np.unique(ours.obs, axis=0)) > 4
    for name in ("obs", "action", "reward", "next_obs", "discount"):
        assert np.array_equal(getattr(ours, name), getattr(theirs, name)), name
    for replay in replays:
        replay.delete()


def test_a_replay_with_extras_takes_no_rollout_and_loses_no_step(embedded, open_pool):
    replay = embedded.create_replay("with-extras", 100)
    pool = open_pool(fixture_env("countdown"), 3, replay=replay.name)
    pool.set_policy(linear(pool))
    pool.reset(seed=0)
    with pytest.raises(InvalidRequest, match="steps must be"):
        pool.rollout(0)  # This must not settle that the replay has no extras.
    pool.step([0] * 3, extras={"tag": np.full(3, 1)})
    with pytest.raises(InvalidRequest, match=r"has the extras .* as a rollout must"):
        pool.rollout(2)
    with pool.unrecorded():
        seen = pool.rollout(2).next_obs
    pool.step([0] * 3, extras={"tag": np.full(3, 2)})
    pool.close()
    sample = replay.sample(200)
    assert len(replay) == 6
    assert plain(np.unique(sample.obs[sample.extras["tag"] == 2], axis=0)) == plain(seen)
    replay.delete()
