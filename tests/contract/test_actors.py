"""What the actor loop and `evaluate` report, against envs with known answers."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from envserver import Actors, evaluate, sample_legal
from tests.games import MODES, packed, roundtable_episode, sieve_masks
from tests.support import FINE, FINISH, SEGFAULT, needs_workers

pytestmark = pytest.mark.native


def collect(pool, policy, episodes):
    """The actors, and one field of all their experience at a time, sorted by env."""
    parts = []
    actors = Actors(pool, policy, episodes, on_experience=parts.append).start()
    assert actors.join(60) and not pool.in_flight
    order = np.argsort(np.concatenate([part.env_ids for part in parts]), kind="stable")
    for part in parts:
        assert_array_equal(part.ended.rows, np.flatnonzero(part.terminated | part.truncated))
        assert_array_equal(part.ended.env_ids, part.env_ids[part.ended.rows])

    def field(name, key=...):
        return np.concatenate([getattr(part, name)[key] for part in parts])[order]

    return actors, field


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_experience_is_each_real_transition_once(client, mode, copy):
    settings = {"autoreset": mode, "copy": copy, "max_episode_steps": 3, "masks": "both"}
    pool, reused = client.open("sieve", 7, workers=1, **settings), np.empty(7, np.int64)

    def policy(batch):
        reused[: len(batch.obs)] = batch.mask.argmax(axis=1)
        if copy:
            batch.obs[:] = batch.mask[:] = 0  # As a policy that normalises in place might.
        return reused[: len(batch.obs)]

    actors, field = collect(pool, policy, 4)
    lengths = np.minimum(np.add.outer(range(7), range(4)) % 4 + 1, 3)
    obs = np.array([(*at, step) for at, n in np.ndenumerate(lengths) for step in range(n)])
    following = obs + np.array([0, 0, 1])
    assert_array_equal(field("obs"), obs)
    assert_array_equal(field("next_obs"), following)
    for name, at in (("mask", obs), ("next_mask", following)):
        masks = sieve_masks(at, [5])
        assert_array_equal(field(name), masks)
        assert_array_equal(field(f"{name}_bits"), packed(masks))
    assert_array_equal(field("action"), sieve_masks(obs, [5]).argmax(axis=1))
    assert_array_equal(field("reward"), field("action"))
    assert_array_equal(field("terminated"), obs[:, 2] == (obs[:, 0] + obs[:, 1]) % 4)
    assert_array_equal(field("truncated"), obs[:, 2] == 2)
    assert_array_equal(actors.lengths, lengths)
    assert (actors.steps, actors.episodes) == (len(obs), 28)
    assert actors.returns.sum() == field("reward").sum()


@pytest.mark.parametrize("mode", MODES)
def test_experience_with_seats_and_dict_observations(client, mode):
    pool = client.open("roundtable", 6, workers=1, autoreset=mode, copy=False)
    policies = [lambda batch, seat=seat: [seat] * len(batch.env_ids) for seat in range(4)]
    _, field = collect(pool, policies, 2)
    games = itertools.product(range(6), range(2))
    steps = [step for game in games for step in roundtable_episode(*game, lambda seat, _: seat)]
    seats, actions, rewards, following = zip(*steps, strict=True)
    assert_array_equal(field("player"), seats)
    assert_array_equal(field("action"), actions)
    assert_array_equal(field("reward"), rewards)
    assert_array_equal(field("next_obs", "seat"), following)
    assert_array_equal(field("next_player"), following)


def crashing_policy(at_calls):
    """Ends each episode at its fourth step, but kills env 1's worker on the given calls."""
    calls = itertools.count()

    def policy(batch):
        actions = np.where(batch.obs[:, 0] == 3, FINISH, FINE)
        if 1 in batch.env_ids and next(calls) in at_calls:
            actions[1] = SEGFAULT
        return actions

    return policy


@pytest.mark.parametrize("mode", MODES)
@needs_workers
def test_no_transition_or_score_spans_a_restart(client, mode):
    pool = client.open("faulty", 8, workers=2, autoreset=mode, on_crash="restart")
    actors, field = collect(pool, crashing_policy({2, 6}), 3)
    assert_array_equal(field("next_obs")[:, 0], field("obs")[:, 0] + 1)
    assert (field("reward") == 1).all() and not field("truncated").any()
    assert actors.steps == len(field("reward")) > 8 * 3 * 4
    scores = evaluate(pool, crashing_policy({2}), 2, seed=0)
    assert scores.returns.tolist() == scores.lengths.tolist() == [[4, 4]] * 8
    assert scores.lost == 4


def test_evaluation_does_not_favour_short_episodes(client):
    pool = client.open("lottery", 2000, workers=1)
    scores = evaluate(pool, lambda batch: np.zeros(2000, np.int8), 2, seed=0)
    assert set(scores.lengths.flat) == {1, 1000}
    assert_array_equal(scores.returns, scores.lengths)
    low, high = scores.interval(0.999)
    assert low < 500.5 < high < low + 55
    for column in scores.returns.T:
        assert column.mean() == pytest.approx(500.5, abs=40)


def test_evaluation_plays_the_same_episodes_however_the_pool_is_arranged(client):
    limit = None if client.address.startswith("ipc://") else 50  # Round trips take time.

    def play(env, policy, **settings):
        with client.open(env, 13, max_episode_steps=limit, **settings) as pool:
            rng = np.random.default_rng(0)
            scores = evaluate(pool, lambda batch: policy(batch, rng), 2, seed=5)
        return scores.returns.tolist(), scores.lengths.tolist()

    def steady(batch, rng):
        return (batch.obs[:, 0] + batch.env_ids) % 2

    def random(batch, rng):
        return sample_legal(batch.mask, rng=rng)[0]

    first = play("lottery", steady, workers=1, buffers=1)
    for mode, workers, buffers in zip(MODES, (2, 1, 2), (3, 2, 1), strict=True):
        assert play("lottery", steady, autoreset=mode, workers=workers, buffers=buffers) == first
    first = play("ConnectFour-v0", random, workers=1, buffers=1)
    assert play("ConnectFour-v0", random, workers=2, buffers=3) == first
