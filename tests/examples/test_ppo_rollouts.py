"""The PPO example that collects by rollouts."""

import importlib
from pathlib import Path

import pytest
import torch

from tests.oracles import Countdown
from tests.policies import linear
from tests.support import fixture_env


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    yield importlib.import_module("ppo_rollouts")
    torch.distributions.Distribution.set_default_validate_args(True)


def test_advantages_bootstrap_a_truncation_from_its_final_observation(example, embedded):
    gamma, decay = 0.9, 0.8
    with embedded.open(fixture_env("countdown"), 4, workers=0, max_episode_steps=3) as pool:
        pool.set_policy(linear(pool))
        pool.reset(seed=0)
        rollout = pool.rollout(10)
    args = example.Args(num_envs=4, gamma=gamma, gae_lambda=decay)
    learner = example.Learner(pool.observation_space, pool.action_space, args)
    learner.agent.value = lambda obs: obs @ torch.tensor([1.0, 7.0, 31.0])
    advantages = learner.prepare(rollout)[3].reshape(10, 4)
    for index in range(4):
        env, errors = Countdown(index), []
        obs, _ = env.reset()
        for action in rollout.action[:, index].tolist():
            after, reward, terminated, _, _ = env.step(action)
            error = reward + (gamma * after * (not terminated) - obs) @ [1, 7, 31]
            errors.append((error, over := terminated or env.t == 3))
            obs = env.reset()[0] if over else after
        expected = 0
        for step, (error, over) in reversed(list(enumerate(errors))):
            expected = error + gamma * decay * expected * (not over)
            assert advantages[step, index] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_half_cheetah_learns_to_run(example):
    """Training stops at the first mean past its target, so fresh episodes may score less."""
    assert example.main(example.Args(target=3000)).mean >= 2500
