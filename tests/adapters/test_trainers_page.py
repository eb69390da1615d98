"""docs/guides/trainers.md runs as written, but for fewer steps. So does the JAX example."""

import functools
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch

from envserver.adapters.jax import JaxEnv
from tests.oracles import countdown_advantages
from tests.support import fixture_env

torch.set_num_threads(1)

ROOT = Path(__file__).parents[2]
SECTIONS = dict(
    part.split("\n", 1)
    for part in (ROOT / "docs/guides/trainers.md").read_text().split("\n## ")[1:]
)
OUTCOMES = {
    "CleanRL": lambda names: names["obs"].shape == names["real_next_obs"].shape == (16, 4),
    "Stable-Baselines3": lambda names: names["envs"].pool.closed,
    "TorchRL": lambda names: names["data"]["next", "reward"].sum() == 256,
    "JAX": lambda names: names["rewards"].sum((1, 2)).tolist() == [6400] * 4,
}


@pytest.mark.parametrize("trainer", SECTIONS)
def test_a_trainers_lines_run(trainer):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", SECTIONS[trainer], re.DOTALL):
        exec(re.sub(r"\b\d{3}_\d{3}\b", "512", code), names)
    assert OUTCOMES[trainer](names)


@pytest.fixture(scope="module")
def ppo():
    return SimpleNamespace(**runpy.run_path(ROOT / "examples" / "ppo_jax.py"))


def test_the_ppo_in_jax_bootstraps_a_truncation_from_its_final_observation(ppo, embedded):
    args, worth = ppo.Args(num_steps=10, gamma=0.9, gae_lambda=0.8), np.array([1.0, 7.0, 31.0])
    params = {"actor": [(np.zeros((3, 3)), np.zeros(3))], "critic": [(worth[:, None], np.zeros(1))]}
    with embedded.open(fixture_env("countdown"), 4, max_episode_steps=3, workers=0) as pool:
        state, first = (env := JaxEnv(pool)).reset(0)
        collect = jax.jit(functools.partial(ppo.collect, env, args))
        _, (_, actions, _, advantages, _) = collect(params, state, first.obs, jax.random.key(0))
        actions, advantages = np.asarray(actions), np.asarray(advantages)
    for index in range(4):
        wanted = countdown_advantages(index, actions[index::4].tolist(), worth, 0.9, 0.8)
        assert advantages[index::4].tolist() == pytest.approx(wanted, abs=1e-3)


@pytest.mark.slow
def test_the_ppo_in_jax_solves_cartpole_under_each_seed(ppo):
    assert min(ppo.main(ppo.Args(total_steps=200_000))) >= 475
