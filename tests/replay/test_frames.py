"""Frames are stored once, and a sample is still exactly what was played."""

from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envserver
from tests.python_envs import Scripted
from tests.replay_oracle import Journal, by_id, rows_of, status_of, stored, stored_sequences
from tests.support import eventually, fixture_env, running_server

pytestmark = pytest.mark.native

FILM = fixture_env("film")
FRAME = 84 * 84


def drive(pool, steps):
    with pool:
        pool.reset(seed=0)
        for _ in range(steps):
            pool.step(np.zeros(pool.num_envs, int))


def frames_per_row(client, replay):
    assert len(replay) == replay.capacity
    return status_of(client, replay.name)["shared_bytes"] / replay.capacity / FRAME


@pytest.mark.parametrize(
    ("n", "mode", "options"),
    [
        (1, "same_step", {"padding": 0, "glitches": 0.3}),
        (3, "next_step", {"padding": 1, "glitches": 0.3}),
        (5, "disabled", {"padding": 2, "stack": 2}),
        (2, "same_step", {"padding": 3, "glitches": 1}),
        (3, "same_step", {"padding": 2, "period": 1}),
        (3, "same_step", {"stack": 1, "glitches": 0.5}),
    ],
)
def test_whatever_a_stack_does_is_stored_exactly(client, make_replay, n, mode, options):
    replay, settings = make_replay(1000, n_step=n), {"autoreset": mode, "max_episode_steps": 7}
    pool = client.open(FILM, 9, workers=2, options=options | {"side": 7}, replay=replay, **settings)
    journal = Journal(pool, n, 0.99).play(12).cut([1, 8], resets=True)
    journal.see(pool.reset(where=np.isin(np.arange(9), [1, 8])))
    assert journal.play(12).close() == stored(replay)
    assert journal.sequences(4) == stored_sequences(replay, 4)


@pytest.mark.parametrize("n", [1, 3])
def test_a_declared_stack_takes_one_frame_a_step(client, make_replay, n):
    replay = make_replay(4000, n_step=n)
    drive(client.open(FILM, 8, workers=2, options={"period": 10**6}, replay=replay), 1200)
    assert frames_per_row(client, replay) < 1.2


class Noise(Scripted):
    def __init__(self):
        space = spaces.Box(0, 255, (84, 84), np.uint8)
        super().__init__(lambda env, _: (env.draw(), 0, False, False, {}), space)

    def draw(self):
        return np.frombuffer(self.np_random.bytes(FRAME), np.uint8).reshape(84, 84)


def stacked(axis=0):
    env = gymnasium.wrappers.FrameStackObservation(Noise(), 4)
    if not axis:
        return gymnasium.wrappers.RecordEpisodeStatistics(env)
    space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: np.moveaxis(obs, 0, 2), space)


@pytest.mark.parametrize(
    ("env", "declared"), [(Noise, None), (stacked, None), (lambda: stacked(2), 4)]
)
def test_a_python_env_takes_one_frame_a_step(client, make_replay, env, declared):
    replay = make_replay(1000, n_step=2, frame_stack=declared)
    journal = Journal(client.open(env, 4, workers=1, replay=replay), 2, 0.99).play(250)
    assert journal.close() == stored(replay)
    assert frames_per_row(client, replay) < 1.2


def test_rows_that_are_added_share_their_frames_too(client, make_replay):
    source, copy = make_replay(1000), make_replay(1000, frame_stack=4)
    drive(client.open(FILM, 4, options={"period": 10**6}, replay=source), 250)
    rows = source.sample(1000)
    for first in range(0, 1000, 4):
        fields = rows.obs, rows.action, rows.reward, rows.next_obs, rows.discount
        copy.add(*(field[first : first + 4] for field in fields))
    assert rows_of(copy.sample(1000)) == rows_of(rows)
    assert frames_per_row(client, copy) < 1.25


def test_writers_of_very_different_speeds_and_one_that_pauses_for_laps(client, make_replay):
    """Whenever the slow pool steps, the log has moved past every frame that it had stored."""
    replay, options = make_replay(700, n_step=3), {"period": 40}
    fast, slow = (
        Journal(client.open(FILM, count, options=options, replay=replay), 3, 0.99, seed=count)
        for count in (24, 2)
    )
    seen = {}
    for pause in (1, 3, 40, 0, 0, 40, 8):
        fast.play(pause)
        slow.play(2)
        seen |= by_id(replay)
    sequences = stored_sequences(replay, 3)
    rows, expected = slow.close(), fast.close()
    assert Counter(seen.values()) <= rows + expected
    assert sum(row in rows for row in seen.values()) >= 2 * (14 - 2)
    starts = [fast.sequences(length) | slow.sequences(length) for length in (1, 2, 3)]
    assert sequences <= set.union(*starts)
    assert len(replay) == 700


def test_the_log_grows_for_steps_that_share_nothing_and_the_budget_counts_it():
    options = {"period": 1, "padding": 2}  # Five frames a row.
    with running_server("--memory=150M") as server, envserver.connect(server.address) as client:
        roomy = client.create_replay("roomy", 1000)
        drive(client.open("film", 8, workers=1, options=options, replay=roomy), 200)
        assert 5 < frames_per_row(client, roomy) < 5.5
        eventually(lambda: client.status()["memory_used"] > 5000 * FRAME + (24 << 20))

        tight = client.create_replay("tight", 4000)
        pool = client.open("film", 8, workers=1, options=options, replay=tight)
        journal = Journal(pool, 1, 0.99).play(500)
        status = status_of(client, "tight")
        assert 800 < status["size"] == 4000 - status["evicted"] < 3000
        assert Counter(rows_of(tight.sample(200))).keys() <= journal.close().keys()
        eventually(lambda: "'tight' holds only" in server.log())
        assert client.status()["memory_used"] <= 150 << 20
        for replay in (roomy, tight):
            replay.delete()
