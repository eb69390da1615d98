"""Which sequences and future observations are drawn. Other files check their contents too."""

import os
import signal

import numpy as np
import pytest
from scipy import stats

from envserver import NotEnoughRows
from tests.replay_oracle import Journal, stored, stored_sequences
from tests.support import eventually, fixture_env, is_gone, worker_pids

pytestmark = pytest.mark.native

COUNTDOWN = fixture_env("countdown")


def play(pool, steps):
    pool.reset()
    for _ in range(steps):
        pool.step([1] * pool.num_envs)


def add_strays(replay, count, errors=None):
    obs = np.full((count, 3), -1, np.int32)
    replay.add(obs, [0] * count, [0] * count, obs - 1, 1, errors=errors)


def test_a_sequence_worked_out_by_hand(client, make_replay):
    replay = make_replay(n_step=2, gamma=0.5)
    with client.open(COUNTDOWN, 3, workers=1, buffers=1, replay=replay) as pool:
        play(pool, 3)
    runs = replay.sample_sequences(9, 4)
    (i,) = np.flatnonzero((runs.obs[:, 0] == [2, 0, 1]).all(axis=1))
    assert runs.obs[i].tolist() == [[2, 0, 1], [2, 0, 2], [0, 0, 0], [0, 0, 0]]
    assert runs.reward[i].tolist() == [21, 31, 0, 0]
    assert runs.valid[i].tolist() == [True, True, False, False]
    assert runs.terminated[i].tolist() == [False, True, False, False]
    assert runs.next_obs[i].tolist() == [2, 0, 3]
    assert not runs.truncated[i].any()
    assert runs.first.tolist() == (runs.obs[:, 0, 2] == 0).tolist()
    assert runs.mask is runs.next_mask is runs.player is runs.extras is None


@pytest.mark.parametrize("n", [1, 3])
def test_no_sequence_spans_a_reset_a_put_a_pause_or_a_crash(client, make_replay, n):
    replay = make_replay(n_step=n)
    settings = {"workers": 2, "buffers": 1, "on_crash": "restart", "label": replay.name}
    pool = client.open(COUNTDOWN, 8, options={"period": 30}, replay=replay, **settings)
    journal = Journal(pool, n, 0.99).play(5).cut([1, 7], resets=True)
    journal.see(pool.reset(where=np.isin(np.arange(8), [1, 7])))
    journal.play(2).cut([0, 6])
    pool.put("bonus", 50, [0, 6])
    journal.play(4).cut()
    with pool.unrecorded():
        pass
    journal.play(4)
    os.kill(pid := worker_pids(client, replay.name)[0], signal.SIGKILL)
    eventually(lambda: is_gone(pid))
    assert journal.play(9).close() == stored(replay)
    assert stored_sequences(replay, 6) == journal.sequences(6)


def test_no_row_or_sequence_spans_a_set_state(client, make_replay):
    replay = make_replay(n_step=2)
    pool = client.open(fixture_env("melee"), 4, workers=0, options={"seats": 1}, replay=replay)
    journal = Journal(pool, 2, 0.99)
    states = pool.get_state([0, 1])  # Both are at the start of an episode.
    journal.play(3).cut([2, 3], resets=True).see(pool.set_state(states, [2, 3]))
    assert journal.play(3).close() == stored(replay)
    assert stored_sequences(replay, 5) == journal.sequences(5)


def test_a_lost_life_starts_a_new_episode(client, make_replay):
    replay, options = make_replay(200), {"life_loss_info": True}
    with client.open("ALE/Breakout-v5", 1, workers=0, options=options, replay=replay) as pool:
        play(pool, 70)
    runs = replay.sample_sequences(70, 1)
    assert runs.terminated.sum() >= 2
    assert runs.first.tolist() == [True, *runs.terminated[:-1, 0]]


@pytest.mark.parametrize("stray_error", [1, 1e6])
def test_sequences_follow_their_first_rows_priorities_among_rows_that_start_none(
    client, make_replay, stray_error
):
    replay = make_replay(alpha=1, beta=1, seed=0)
    with client.open(COUNTDOWN, 4, workers=1, replay=replay) as pool:
        play(pool, 5)
    ids, errors = replay.sample(20).ids, np.arange(1.0, 21)
    replay.update(ids, errors)
    add_strays(replay, 100, np.full(100, stray_error))
    draws = [replay.sample_sequences(3, 2) for _ in range(1000)]
    counts = np.bincount(np.concatenate([each.ids for each in draws]) - ids[0])
    assert stats.chisquare(counts, errors / errors.sum() * 3000).pvalue > 0.001
    chosen = errors[draws[0].ids - ids[0]]
    assert draws[0].weights == pytest.approx(chosen.min() / chosen)


def test_a_wait_for_sequences_ends_with_the_first_step_among_other_rows(client, make_replay):
    replay = make_replay(n_step=3, alpha=1)
    with client.open(COUNTDOWN, 1, options={"period": 50}, workers=1, replay=replay) as pool:
        for _ in range(6):  # Each episode is a step longer than the last.
            pool.reset()
        for _ in range(4):  # The third stores a row, and the fourth makes a step of it.
            add_strays(replay, 20, np.full(20, 1e6))
            with pytest.raises(NotEnoughRows):
                replay.sample_sequences(1, 2)
            pool.step([1])
        strays = replay.sample(2000)
        replay.update(strays.ids, np.where(strays.obs[:, 0] < 0, 1e6, 1e-6))
        for _ in range(2):
            assert replay.sample_sequences(1, 2).valid.tolist() == [[True, False]]


def test_rows_that_were_added_start_no_sequence_and_are_their_own_future(make_replay):
    add_strays(replay := make_replay(), 5)
    with pytest.raises(NotEnoughRows, match="belong to no episode"):
        replay.sample_sequences(1, 2)
    assert (replay.sample(5, future=True).future_obs == -2).all()
    assert replay.sample(5).future_obs is None


@pytest.mark.parametrize("steps", [7, 1100])
def test_a_future_is_any_later_observation_of_the_episode_up_to_a_limit(client, make_replay, steps):
    replay, options = (
        make_replay(n_step=3, alpha=1, seed=0),
        {"side": 5, "stack": 1, "period": 10**6},
    )
    with client.open(fixture_env("film"), 1, options=options, replay=replay) as pool:
        with pool.unrecorded():
            for _ in range(steps):  # Each episode is one step longer than the last.
                pool.reset()
        play(pool, steps)
    replay.update(replay.sample(steps).ids, np.arange(steps) == 0)
    sample = replay.sample(6000, future=True)
    ahead = sample.future_obs.reshape(6000, -1)[sample.ids == sample.ids[0], 8:12].view(np.int32)
    counts = np.bincount(ahead.ravel())
    assert (counts[0], len(counts) - 1) == (0, min(steps, 1000))
    assert stats.chisquare(counts[1:]).pvalue > 0.001
