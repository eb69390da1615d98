"""Trainers run on the MuJoCo tasks with only the env's constructor changed."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from gymnasium.wrappers import vector as wrappers
from stable_baselines3 import SAC

import envserver
from envserver.adapters.sb3 import make_vec_env


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("ppo_mujoco")


def test_sac_stores_true_transitions_and_learns_from_them():
    envs = make_vec_env("Hopper-v5", n_envs=4, seed=0)
    model = SAC("MlpPolicy", envs, buffer_size=400, batch_size=16, learning_starts=360).learn(400)
    envs.close()
    stored = model.replay_buffer
    height, tilt = np.moveaxis(stored.next_observations[..., :2], -1, 0)
    np.testing.assert_array_equal(stored.dones, (height <= 0.7) | (abs(tilt) >= 0.2))
    assert stored.dones.sum() == len(model.ep_info_buffer) > 0
    assert model._n_updates == 10


def test_the_wrappers_of_cleanrl_ppo():
    envs = envserver.make_vec("HalfCheetah-v4", 4, max_episode_steps=20)
    envs = wrappers.RecordEpisodeStatistics(envs)
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(envs)))
    envs.reset(seed=0)
    infos = [envs.step(np.full((4, 6), 5.0))[-1] for _ in range(20)]
    envs.close()
    np.testing.assert_allclose(infos[0]["reward_ctrl"], -0.6, rtol=1e-6)
    returns = sum(info["reward_run"] + info["reward_ctrl"] for info in infos)
    np.testing.assert_allclose(infos[-1]["episode"]["r"], returns)


def test_the_example_trains_saves_and_compares(example, tmp_path):
    sizes = {"total_steps": 1024, "num_envs": 8, "num_steps": 16, "epochs": 1, "minibatches": 1}
    args = example.Args(env="Reacher-v5", compare=2, save=str(tmp_path / "policy.npz"), **sizes)
    scores = example.main(args)
    assert {name: score.lengths.tolist() for name, score in scores.items()} == {
        "Reacher-v5": [[50], [50]],
        "gym:Reacher-v5": [[50], [50]],
    }
    with np.load(args.save) as saved:
        assert saved["curve"][:, 0].tolist() == [1024]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("task", "target", "least", "episodes"),
    [("HalfCheetah", 3300, 3000, 700), ("Hopper", 2800, 2000, 100), ("Ant", 2400, 2000, 100)],
)
def test_ppo_learns_a_policy_that_scores_the_same_on_mujoco(example, task, target, least, episodes):
    args = example.Args(env=f"{task}-v5", target=target, compare=episodes)
    ours, theirs = (score.returns for score in example.main(args).values())
    assert ours.mean() >= least
    assert (
        abs(ours.mean() - theirs.mean()) < 1.96 * np.hypot(ours.std(), theirs.std()) / episodes**0.5
    )
