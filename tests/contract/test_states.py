"""get_state and set_state: any row into any env."""

import numpy as np
import pytest

from envserver import CallOrderError, InvalidRequest
from tests.support import plain, trajectory

pytestmark = pytest.mark.native


@pytest.mark.parametrize("env", ["CartPole-v1", "ConnectFour-v0", "MinVertexCover-v0", "informer"])
def test_a_state_has_the_same_future_in_any_env_of_any_pool(client, env):
    with client.open(env, 70, workers=2) as pool, client.open(env, 3, buffers=1) as other:
        trajectory(pool, 7)
        chosen, states = [69, 0, 69], pool.get_state()
        assert states.dtype == np.uint8 and len(states) == 70
        np.testing.assert_array_equal(pool.get_state(chosen), states[chosen])
        here, there = pool.reset(where=np.zeros(70, bool)), other.set_state(states[chosen])
        for _ in range(40):  # Through endings and resets, which draw from the state's own stream.
            for name in ("obs", "reward", "terminated", "truncated", "mask", "player", "info"):
                assert plain(getattr(there, name)) == plain(_rows(getattr(here, name), chosen))
            actions = np.zeros(70, int) if here.mask is None else here.mask.argmax(1)
            here, there = pool.step(actions), other.step(actions[chosen])
            for row, length in zip(there.ended.rows, there.ended.lengths, strict=True):
                assert here.ended.lengths[here.ended.rows == chosen[row]] == [length]


def _rows(value, rows):
    if isinstance(value, dict):
        return {name: _rows(part, rows) for name, part in value.items()}
    return None if value is None else value[rows]


def test_setting_some_envs_leaves_the_others_and_the_statistics_alone(client):
    with client.open("countdown", 4, workers=2) as pool:
        pool.reset()
        start = pool.get_state([3])
        before, last = pool.step([0] * 4), pool.last_episodes()
        batch = pool.set_state(start, [0])
        assert batch.obs.tolist() == [[3, 0, 0], *before.obs[1:].tolist()]
        assert pool.last_episodes().lengths.tolist() == last.lengths.tolist() == [1, 0, 0, 0]
        pool.send(0, [0, 0])
        for call in (pool.get_state, lambda: pool.set_state(start, [0])):
            with pytest.raises(CallOrderError, match="in flight"):
                call()


def test_foreign_rows_are_refused_and_change_nothing(client):
    with (
        client.open("countdown", 2) as pool,
        client.open("countdown", 2, options={"period": 9}) as other,
        client.open("CartPole-v1", 2) as cartpole,
    ):
        for each in (pool, other, cartpole):
            each.reset(seed=0)
        own = pool.get_state()
        mixed = np.stack([own[0], other.get_state()[1]])
        for states in (mixed, cartpole.get_state(), own[:, :-8], np.zeros_like(own)):
            with pytest.raises(InvalidRequest, match="not every row is a state of"):
                pool.set_state(states)
        for states in (own[0], own[:1], own.astype(int), b"", None):
            with pytest.raises(InvalidRequest, match="one for each of 2 envs"):
                pool.set_state(states)
        np.testing.assert_array_equal(pool.get_state(), own)


def test_an_ended_state_stays_ended_and_fits_no_same_step_pool(client):
    with client.open("countdown", 1, autoreset="disabled") as pool:
        pool.reset()
        pool.step([0])
        ended = pool.get_state()
        pool.reset()
        assert pool.set_state(ended).terminated.tolist() == [True]
    with (
        client.open("countdown", 1) as pool,
        pytest.raises(InvalidRequest, match="awaits its reset"),
    ):
        pool.set_state(ended)
