"""What workers store, against the brute-force oracle."""

import os
import signal

import numpy as np
import pytest
from gymnasium import spaces

import envserver
from tests.python_envs import Orchard, Scripted
from tests.replay_oracle import Journal, by_id, stored, stored_sequences
from tests.support import FINE, SEGFAULT, eventually, fixture_env, is_gone, worker_pids

pytestmark = pytest.mark.native

COUNTDOWN, MELEE = fixture_env("countdown"), fixture_env("melee")
MODES = ["same_step", "next_step", "disabled"]


def slow_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.slow)


EVERY_N_AND_MODE = [
    slow_unless(n % 3 == i, n, mode) for n in range(1, 6) for i, mode in enumerate(MODES)
]


@pytest.mark.parametrize(("n", "mode"), EVERY_N_AND_MODE)
def test_episodes_that_end_at_every_offset_fold_rightly(client, make_replay, n, mode):
    """Countdown terminates at each length up to 7, where the limit falls too; melee truncates."""
    settings = {"autoreset": mode, "max_episode_steps": 7}
    for env, options in ((COUNTDOWN, {"period": 9}), (MELEE, {"seats": 1})):
        replay = make_replay(n_step=n, gamma=0.9)
        pool = client.open(env, 66, buffers=1, options=options, replay=replay, **settings)
        expected = (journal := Journal(pool, n, 0.9)).play(20).close()
        assert stored(replay) == expected
        assert stored_sequences(replay, 4) == journal.sequences(4)
        assert {row[3] for row in expected} == {0, *(np.float32(0.9**k) for k in range(1, n + 1))}


@pytest.mark.parametrize(("n", "mode"), EVERY_N_AND_MODE)
def test_each_seat_folds_its_own_decisions(client, make_replay, n, mode):
    replay, seats = make_replay(n_step=n, gamma=0.8), 2 + n % 2
    pool = client.open(MELEE, 15, autoreset=mode, options={"seats": seats}, replay=replay)
    expected = (journal := Journal(pool, n, 0.8)).play(60).close()
    assert stored(replay) == expected
    assert stored_sequences(replay, 3) == journal.sequences(3)
    assert {row[-1] for row in expected} == set(range(seats))


@pytest.mark.parametrize(
    ("env", "gamma", "settings"),
    [
        ("ConnectFour-v0", 1, {"max_episode_steps": 15}),
        ("MinVertexCover-v0", 1, {"masks": "off", "options": {"min_nodes": 5, "max_nodes": 9}}),
        ("MinVertexCover-v0", 0, {"options": {"min_nodes": 5, "max_nodes": 9}}),
        ("ConnectFour-v0", 1e-30, {}),  # Its square is 0 as a float32.
        (fixture_env("mirror"), 0.5, {}),
        (fixture_env("mirror"), 0.5, {"options": {"actions": "box"}}),
    ],
)
def test_other_spaces_are_stored_exactly(client, make_replay, env, gamma, settings):
    replay = make_replay(n_step=2, gamma=gamma)
    journal = Journal(client.open(env, 9, replay=replay, **settings), 2, gamma).play(40)
    assert journal.close() == stored(replay)
    assert stored_sequences(replay, 3) == journal.sequences(3)


def test_python_envs_are_stored_exactly(client, make_replay):
    """Nested observations, 64 leaves, float64 actions and rewards, and a snapshot."""

    def wide():
        leaves = [(f"k{63 - i}", spaces.Box(0, 9, (i % 3 + 1,), np.int16)) for i in range(64)]
        return Scripted(
            lambda env, action: (env.observation_space.sample(), action[0, 1], False, False, {}),
            spaces.Dict(leaves),
            spaces.Box(-1, 1, (2, 2), np.float64),
        )

    for env, mode in ((Orchard, "next_step"), (wide, "same_step")):
        replay = make_replay(n_step=3)
        pool = client.open(env, 3, workers=1, autoreset=mode, max_episode_steps=6, replay=replay)
        journal = Journal(pool, 3, 0.99).play(8)
        blob = pool.snapshot()
        journal.play(3).cut().see(pool.restore(blob))
        assert journal.play(15).close() == stored(replay)


def test_a_row_worked_out_by_hand(client, make_replay):
    replay = make_replay(n_step=2, gamma=0.5)
    with client.open(COUNTDOWN, 4, max_episode_steps=3, replay=replay.name) as pool:
        pool.reset()
        for action in (2, 0, 1):
            pool.step([action] * 4)
        sample = replay.sample(len(replay))
    third, fourth = sample.obs[:, 0] == 2, sample.obs[:, 0] == 3
    assert sample.reward[third].tolist() == sample.reward[fourth].tolist() == [22, 35.5, 31]
    assert sample.action[third].tolist() == [2, 0, 1]
    assert sample.discount[third].tolist() == [0.25, 0, 0]  # It terminates at the limit.
    assert sample.discount[fourth].tolist() == [0.25, 0.25, 0.5]
    assert sample.next_obs[fourth].tolist() == [[3, 0, 2], [3, 0, 3], [3, 0, 3]]


def test_a_small_odd_ring_holds_the_newest_rows_through_100_laps(client, make_replay):
    whole, ring = (make_replay(size, n_step=3, seed=0) for size in (100_000, 37))
    pools = [client.open(MELEE, 90, workers=1, replay=each) for each in (whole, ring)]
    journals, seen = [Journal(pool, 3, 0.99).play(6) for pool in pools], []
    for _ in range(60):
        for journal in journals:
            journal.play(1)
        seen.append((len(whole), by_id(ring)))
    journals[1].close()
    assert journals[0].close() == stored(whole)
    rows = by_id(whole)
    ids = sorted(rows)  # The seed gives both the same.
    for written, held in seen:
        assert held == {number: rows[number] for number in ids[written - 37 : written]}
    assert written > 100 * 37


def test_no_row_spans_a_reset_a_put_a_restore_or_a_pause(client, make_replay):
    replay = make_replay(n_step=4)
    pool = client.open(COUNTDOWN, 12, workers=2, options={"period": 11}, replay=replay)
    journal = Journal(pool, 4, 0.99).play(5)
    blob = pool.snapshot()
    journal.play(2).cut([1, 7]).see(pool.reset(where=np.isin(np.arange(12), [1, 7])))
    journal.play(2).cut([0, 9])
    pool.put("bonus", 50, [0, 9])
    journal.play(3).cut().see(pool.restore(blob))
    journal.play(3).cut().see(pool.reset())
    journal.play(3).cut()
    with pool.unrecorded():
        for _ in range(7):
            journal.see(pool.step([0] * 12))
    journal.play(6).cut()
    envserver.evaluate(pool, lambda batch: np.zeros(len(batch.obs), int), 2)
    journal.see(pool.reset())
    assert journal.play(6).close() == stored(replay)


def test_no_row_spans_a_change_to_a_python_env(client, make_replay):
    class Paying(Scripted):
        wage = 1.0

        def step(self, action):
            return self.observation_space.sample(), self.wage, False, False, {}

        def promote(self):
            self.wage *= 2

        def action_masks(self):
            return np.ones(4, bool)

    replay = make_replay(n_step=4)
    pool = client.open(Paying, 70, workers=1, buffers=1, replay=replay)
    journal = Journal(pool, 4, 0.99).play(5).cut([1, 66])
    pool.set_attr("wage", 7.0, [1, 66])
    journal.play(2).cut([0, 1])
    pool.call_on([0, 1], "promote")
    journal.play(2)
    assert pool.get_attr("wage")[:3] == (2, 14, 1)
    pool.call("action_masks")
    assert journal.play(5).close() == stored(replay)


def test_a_crash_loses_only_the_open_windows(client, make_replay):
    replay = make_replay(n_step=3)
    settings = {"workers": 2, "buffers": 1, "on_crash": "restart", "label": replay.name}
    pool = client.open(MELEE, 6, options={"seats": 1}, replay=replay, **settings)

    def kill():
        os.kill(pid := worker_pids(client, replay.name)[0], signal.SIGKILL)
        eventually(lambda: is_gone(pid))

    journal = Journal(pool, 3, 0.99).play(9)
    kill()
    journal.play(9).cut()
    with pool.unrecorded():
        kill()
        for _ in range(9):  # The new worker must not record these either.
            journal.see(pool.step([0] * 6))
    assert journal.play(9).close() == stored(replay)


def test_recording_resumes_after_a_revival(client, make_replay):
    replay = make_replay(n_step=2)
    pool = client.open(fixture_env("faulty"), 1, replay=replay)
    journal = Journal(pool, 2, 0.99).play(5, [FINE])
    with pytest.raises(envserver.WorkerCrashed):
        pool.step([SEGFAULT])
    journal.lose([0])
    journal.see(pool.reset())
    journal.play(3, [FINE]).cut()
    with pytest.raises(envserver.WorkerCrashed), pool.unrecorded():
        pool.step([SEGFAULT])
    journal.see(pool.reset())
    assert journal.play(4, [FINE]).close() == stored(replay)
    assert len(replay) == 4 + 3 + 4


@pytest.mark.parametrize("crash_within", [False, True])
def test_a_pool_that_is_revived_within_a_pause_records_only_after_it(
    client, make_replay, crash_within
):
    replay = make_replay()
    pool = client.open(fixture_env("faulty"), 2, workers=2, buffers=1, replay=replay)
    pool.reset()

    def crash():
        with pytest.raises(envserver.WorkerCrashed):
            pool.step([SEGFAULT, FINE])

    if not crash_within:
        crash()
    with pool.unrecorded():
        if crash_within:
            crash()
        pool.reset()
        before = len(replay)  # The worker that lived may have stored its step.
        for _ in range(3):
            pool.step([FINE, FINE])
        assert len(replay) == before <= (not crash_within)
    with pool:
        pool.step([FINE, FINE])
    assert len(replay) == before + 2


def test_a_pool_with_no_replay_can_pause_too(client):
    with client.open(COUNTDOWN, 2) as pool:
        pool.reset()
        with pool.unrecorded():
            assert pool.step([1, 2]).reward.tolist() == [11, 12]
