"""Arrays that are sent with the actions. tests/contract has them on each transport."""

import os
import signal

import numpy as np
import pytest

import envserver
from envserver import CallOrderError, InvalidRequest
from tests.replay_oracle import Journal, rows_of, stored, stored_sequences
from tests.support import eventually, fixture_env, is_gone, worker_pids

pytestmark = pytest.mark.native

COUNTDOWN, MELEE = fixture_env("countdown"), fixture_env("melee")


def test_they_stay_with_each_seats_decision_and_outlast_a_restart(tmp_path):
    with envserver.connect(state_dir=tmp_path) as client:
        replay = client.create_replay("r", 1000, n_step=3)
        early = client.replay("r")
        pools = [
            client.open(MELEE, 5, workers=0, autoreset="next_step", replay=replay) for _ in "ab"
        ]
        with pytest.raises(envserver.NotEnoughRows):
            early.sample(1)
        journals = [Journal(pool, 3, 0.99, seed, True).play(20) for seed, pool in enumerate(pools)]
        rows = journals[0].close() + journals[1].close()
        assert stored(early) == rows
    with envserver.connect(state_dir=tmp_path) as client:
        replay = client.replay("r")
        assert stored(replay) == rows
        assert stored_sequences(replay, 3) == journals[0].sequences(3) | journals[1].sequences(3)
        sample, copy = replay.sample(len(replay)), client.create_replay("copy", 1000)
        fields = sample.obs, sample.action, sample.reward, sample.next_obs, sample.discount
        copy.add(*fields, sample.next_mask, player=sample.player, extras=sample.extras)
        assert rows_of(copy.sample(len(copy))) == rows_of(sample)
        with pytest.raises(InvalidRequest, match=r"extras must be \{'hidden': float32\[2, 3\]"):
            copy.add(*fields, sample.next_mask, player=sample.player)


def test_a_replacement_worker_records_them_too(client, make_replay):
    replay = make_replay(n_step=2)
    pool = client.open(COUNTDOWN, 4, workers=1, on_crash="restart", label="extras", replay=replay)
    journal = Journal(pool, 2, 0.99, extras=True).play(5)
    os.kill(pid := worker_pids(client, "extras")[0], signal.SIGKILL)
    eventually(lambda: is_gone(pid))
    assert journal.play(5).close() == stored(replay)


def test_each_seats_policy_gives_its_own(client, make_replay):
    def policy(seat, name="view"):
        return lambda batch: (np.zeros(len(batch.env_ids), int), {name: batch.obs["view"] + seat})

    replay = make_replay()
    with client.open(MELEE, 9, workers=0, replay=replay) as pool:
        envserver.Actors(pool, [policy(0), policy(1)], 2).start().join()
        with pytest.raises(InvalidRequest, match="the same extras"):
            envserver.evaluate(pool, [policy(0), policy(1, "other")], 2)
    sample = replay.sample(len(replay))
    assert np.array_equal(sample.extras["view"], sample.obs["view"] + sample.player)
    with client.open(MELEE, 9, workers=0) as pool:  # With no replay, they are dropped.
        assert envserver.evaluate(pool, policy(0), 1).lengths.all()


def test_extras_that_do_not_fit_are_refused_and_step_nothing(client, make_replay):
    replay, actions, good = make_replay(), [0] * 4, {"h": np.arange(8.0).reshape(4, 2)}
    pool = client.open(COUNTDOWN, 4, workers=0, replay=replay, extras_bytes=16)
    other = client.open(COUNTDOWN, 4, workers=0, replay=replay)
    with pytest.raises(CallOrderError, match="reset"):
        pool.step(actions, extras=good)
    pool.reset(), other.reset()
    for bad, message in [
        (np.zeros(4), "must be a dict"),
        ({"h": np.zeros(3)}, r"must have shape \(4,\)"),
        ({"h": {"c": np.zeros(4)}}, "one array"),
        ({"h": ["a"] * 4}, "real numbers"),
        ({"h": np.zeros((4, 3))}, "extras_bytes=24"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            pool.step(actions, extras=bad)
    pool.step(actions, extras=good)
    for each, bad, message in [
        (pool, None, r"has the extras \{'h': float64\[2\]\}"),
        (other, None, "has the extras"),
        (pool, {"c": good["h"]}, "extras must be"),
        (other, {"h": np.zeros((1, 4, 9999))}, r"must have shape \(4, 2\)"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            each.step(actions, extras=bad)
    with pool.unrecorded():
        pool.step(actions)
    pool.send(0, [0, 0], extras={"h": [[8, 9], [10, 11]]})
    with pytest.raises(CallOrderError, match="in flight"):
        pool.send(0, [0, 0], extras={"h": np.zeros((2, 2))})
    pool.close(), other.close()
    assert replay.sample(len(replay)).extras["h"].ravel().tolist() == list(range(12))


def test_a_first_step_without_them_fixes_that_even_before_it_makes_a_row(client, make_replay):
    replay = make_replay(n_step=3)
    first, second = (client.open(COUNTDOWN, 2, workers=0, replay=replay) for _ in range(2))
    with first, second:
        first.reset(), second.reset()
        first.send(1, [0])
        assert not len(replay)
        with pytest.raises(InvalidRequest, match="no extras"):
            second.step([0, 0], extras={"h": [7, 7]})
    assert replay.sample(1).extras is None


def test_a_pool_without_them_or_without_a_replay_refuses_them(client, make_replay):
    replay, extras = make_replay(), {"h": [1, 2]}
    with client.open(COUNTDOWN, 2, workers=0, replay=replay) as pool:
        pool.reset()
        pool.step([0, 0])
        with pytest.raises(InvalidRequest, match="no extras"):
            pool.step([0, 0], extras=extras)
    for fed, message in ((replay, "no extras"), (None, "replay=")):
        with client.open(COUNTDOWN, 2, workers=0, replay=fed) as pool:
            pool.reset()
            with pytest.raises(InvalidRequest, match=message):
                pool.step([0, 0], extras=extras)
    assert len(replay) == 2
