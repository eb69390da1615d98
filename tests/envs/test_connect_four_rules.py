"""ConnectFour-v0 against PettingZoo's."""

import numpy as np
import pytest
from pettingzoo.classic.connect_four.connect_four import raw_env


def check_position(oracle, obs, mask):
    expected = oracle.observe(oracle.agent_selection)
    assert obs.tobytes() == expected["observation"].tobytes()
    assert mask.tolist() == expected["action_mask"].tolist()


def play(client, columns, **keywords):
    pool = client.open("ConnectFour-v0", num_envs=1, autoreset="disabled", **keywords)
    batch = pool.reset(seed=0)
    for column in columns:
        assert not batch.terminated[0]
        batch = pool.step([int(column)])
    assert batch.terminated[0]
    return pool, batch


def test_spaces_are_pettingzoos(client):
    pool, oracle = client.open("ConnectFour-v0", num_envs=1), raw_env()
    assert pool.seats == 2
    assert pool.observation_space == oracle.observation_space("player_0")["observation"]
    assert pool.action_space == oracle.action_space("player_0")


@pytest.mark.parametrize("games", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_random_games_agree_on_every_position_mask_and_result(client, games):
    rng = np.random.default_rng(0)
    pool = client.open("ConnectFour-v0", num_envs=70)
    oracles = [raw_env() for _ in range(pool.num_envs)]
    for oracle in oracles:
        oracle.reset()
    batch, results = pool.reset(seed=0), []
    while len(results) < games:
        for i, oracle in enumerate(oracles):
            assert oracle.agent_selection == f"player_{batch.player[i]}"
            check_position(oracle, batch.obs[i], batch.mask[i])
        actions = (rng.random(batch.mask.shape) + batch.mask).argmax(axis=1)
        batch = pool.step(actions)
        assert not batch.truncated.any()
        for i, oracle in enumerate(oracles):
            oracle.step(actions[i])
            assert batch.reward[i].tolist() == list(oracle.rewards.values())
            assert batch.terminated[i] == oracle.terminations["player_0"]
        for row, i in enumerate(batch.ended.env_ids):
            check_position(oracles[i], batch.ended.obs[row], batch.ended.mask[row])
            assert batch.ended.returns[row].tolist() == list(oracles[i].rewards.values())
            results.append(oracles[i].rewards["player_0"])
            oracles[i].reset()
    log = pool.log()
    assert log["first_seat_wins"] == pytest.approx(results.count(1) / len(results))
    assert log["draws"] == pytest.approx(results.count(0) / len(results))


def test_full_board_with_no_line_is_a_draw(client):
    pool, batch = play(client, "010101101010" + "232323323232" + "454545545454" + "666666")
    assert batch.reward.tolist() == [[0, 0]]
    assert batch.obs.sum() == 42
    assert pool.log()["draws"] == 1


@pytest.mark.parametrize(("columns", "reward"), [("0000000", [-1, 1]), ("10000000", [1, -1])])
def test_dropping_into_a_full_column_loses_when_masks_are_off(client, columns, reward):
    _, batch = play(client, columns, masks="off")
    assert batch.reward.tolist() == [reward]
    assert batch.obs.sum() == len(columns) - 1
