"""The training examples, run as they are."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import envserver
from tests.oracles import countdown_advantages
from tests.support import fixture_env


def load(name):
    return SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_ppo_bootstraps_a_truncation_from_its_final_observation():
    ppo, gamma, decay, steps = load("ppo"), 0.9, 0.8, 10
    settings = {"autoreset_mode": "same_step", "max_episode_steps": 3}
    with envserver.make_vec(fixture_env("countdown"), 4, **settings) as envs:
        agent, obs = ppo.Agent(envs), ppo.as_input(envs.reset()[0])
        agent.value = lambda obs: obs @ torch.tensor([1.0, 7.0, 31.0])
        args = ppo.Args(num_steps=steps, gamma=gamma, gae_lambda=decay)
        _, (_, actions, _, advantages, _) = ppo.collect(envs, agent, obs, args)

    for index in range(4):
        wanted = countdown_advantages(index, actions[index::4].tolist(), [1, 7, 31], gamma, decay)
        assert advantages[index::4].tolist() == pytest.approx(wanted, abs=1e-3)


def test_ppo_runs_with_box_actions():
    ppo = load("ppo")
    scores = ppo.main(ppo.Args(env="Pendulum-v1", total_steps=512, num_envs=2, num_steps=256))
    assert scores.lengths.tolist() == [[200, 200]] * 2


@pytest.mark.slow
def test_ppo_solves_cartpole():
    ppo = load("ppo")
    assert ppo.main(ppo.Args()).mean >= 475


@pytest.mark.parametrize(
    ("rounds", "least"), [(10, 0.15), pytest.param(300, 0.75, marks=pytest.mark.slow)]
)
def test_self_play_beats_a_random_player_from_both_seats(rounds, least):
    assert min(load("self_play").main(rounds, seed=0)) > least


@pytest.mark.parametrize(
    ("games", "simulations", "least"),
    [(40, 40, 0.9), pytest.param(1000, 200, 0.99, marks=pytest.mark.slow)],
)
def test_tree_search_beats_a_random_player(games, simulations, least):
    assert load("mcts").main(games, simulations, seed=0) >= least


def test_atari_ppo_trains_through_a_truncation_and_scores_its_games():
    ppo = load("ppo_atari")
    args = ppo.Args(total_steps=16, num_envs=2, num_steps=8, epochs=1, max_frames=24)
    assert ppo.main(args).lengths.tolist() == [[6, 6]] * 2
