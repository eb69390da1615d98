"""Turn-based play, against the four-seat game that tests/games.py works out."""

import itertools

import numpy as np
import pytest

from envserver import InvalidRequest, evaluate
from tests.games import MODES, roundtable_episode

pytestmark = pytest.mark.native


def choose(seat, step):
    return (seat * seat + step) % 4


def returns_of(steps):
    return np.sum([rewards for _, _, rewards, _ in steps], axis=0).tolist()


@pytest.mark.parametrize("mode", MODES)
def test_four_seats_are_each_credited_with_their_own(client, mode):
    pool = client.open("roundtable", 70, workers=2, autoreset=mode, max_episode_steps=5)
    assert pool.seats == 4
    batch, latest = pool.reset(seed=0), {}
    for _ in range(15):
        before, batch = batch, pool.step(choose(batch.player, batch.obs["clock"][:, 2]))
        assert batch.player.tolist() == batch.obs["seat"].tolist()
        endings = []
        for env, episode, step in before.obs["clock"].tolist():
            steps = roundtable_episode(env, episode, choose)[:5]
            if step == len(steps):
                assert mode == "next_step" and not batch.reward[env].any()
                continue
            seat, _, rewards, following = steps[step]
            assert (before.player[env], batch.reward[env].tolist()) == (seat, rewards)
            if step + 1 == len(steps):
                latest[env] = returns_of(steps)
                endings.append((env, latest[env], len(steps), following))
        ended = batch.ended
        columns = ended.env_ids, ended.returns, ended.lengths, ended.obs["seat"]
        assert list(zip(*(each.tolist() for each in columns), strict=True)) == endings
        assert ended.player.tolist() == ended.obs["seat"].tolist()
        if mode == "disabled":
            batch = pool.reset(where=batch.terminated | batch.truncated)
    assert pool.last_episodes().returns.tolist() == [latest[env] for env in range(70)]


@pytest.mark.parametrize("mode", MODES)
def test_each_seats_policy_gets_only_its_own_rows(client, mode):
    pool = client.open("roundtable", 7, workers=1, autoreset=mode, copy=False)
    shared = np.empty(7, np.int8)

    def policy_for(seat):
        def policy(batch):
            over = batch.terminated | batch.truncated
            assert batch.player.tolist() == batch.obs["seat"].tolist()
            assert ((batch.player == seat) | (over & (mode == "next_step"))).all()
            assert batch.env_ids.tolist() == batch.obs["clock"][:, 0].tolist()
            assert batch.ended.rows.tolist() == np.flatnonzero(over).tolist()
            assert batch.ended.obs["clock"][:, 0].tolist() == batch.env_ids[over].tolist()
            shared[: len(over)] = choose(seat, batch.obs["clock"][:, 2])
            return shared[: len(over)]

        return policy

    scores = evaluate(pool, [policy_for(seat) for seat in range(4)], 3)
    assert scores.returns.shape == (7, 3, 4)
    for env, episode in itertools.product(range(7), range(3)):
        steps = roundtable_episode(env, episode, choose)
        assert scores.returns[env, episode].tolist() == returns_of(steps)
        assert scores.lengths[env, episode] == len(steps)


def test_wrong_lists_of_policies_and_their_actions_are_refused(client):
    pool = client.open("roundtable", 8, workers=1)
    with pytest.raises(InvalidRequest, match="a list of 4, one for each seat; this list has 2"):
        evaluate(pool, [len, len], 1)
    with pytest.raises(InvalidRequest, match=r"seat 0's actions must have shape \(2,\)"):
        evaluate(pool, [lambda batch: 1] * 4, 1)
    with pytest.raises(InvalidRequest, match=r"action 0\.5 for env 0"):
        evaluate(pool, [lambda batch: [1, 1]] + [lambda batch: [0.5, 1]] * 3, 1)


def test_a_vector_env_refuses_seats_and_says_what_to_use(make_vec):
    with pytest.raises(InvalidRequest, match=r"4 seats.*open\(\).*Actors"):
        make_vec("roundtable", 2, workers=1)
