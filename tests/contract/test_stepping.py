"""Steps, buffers, statistics and the lifetimes of arrays."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envserver import CallOrderError, InvalidRequest
from tests.oracles import Countdown
from tests.support import fixture_env, plain, trajectory

pytestmark = pytest.mark.native


def test_first_steps_by_hand(client):
    pool = client.open("countdown", 3, workers=2)
    assert pool.reset().obs.tolist() == [[0, 0, 0], [1, 0, 0], [2, 0, 0]]
    batch = pool.step([2, 1, 0])
    assert batch.obs.tolist() == [[0, 1, 0], [1, 0, 1], [2, 0, 1]]
    assert (batch.reward.dtype, batch.reward.tolist()) == (np.float32, [12, 11, 10])
    assert batch.terminated.tolist() == [True, False, False]
    assert (batch.buffer, batch.mask, batch.player, batch.restarted) == (None,) * 4
    ended = pool.step([0, 2, 0]).ended
    assert (ended.env_ids.tolist(), ended.obs.tolist()) == ([1], [[1, 0, 2]])
    assert (ended.returns.dtype, ended.returns.tolist()) == (np.float64, [33])
    assert (ended.lengths.tolist(), ended.terminated.tolist()) == ([2], [True])


class Model:
    """One env under an autoreset mode and a time limit, with its statistics."""

    def __init__(self, index, mode, limit):
        self.env, self.mode, self.limit, self.last = Countdown(index, 5), mode, limit, (None, 0)

    def reset(self):
        self.obs, self.total, self.over = self.env.reset()[0].tolist(), 0, False

    def step(self, action):
        if self.over:
            self.reset()
            return 0, False, False, None
        obs, reward, terminated, _, _ = self.env.step(action)
        truncated, ending = self.env.t == self.limit, None
        self.obs, self.total = obs.tolist(), self.total + reward
        if terminated or truncated:
            self.over, self.last = True, (self.total, self.env.t)
            ending = (self.env.index, self.obs, terminated, *self.last)
            if self.mode == "same_step":
                self.reset()
        return reward, terminated, truncated, ending


def check_step(batch, models, actions):
    *expected, endings = zip(
        *(m.step(a) for m, a in zip(models, actions, strict=True)), strict=True
    )
    assert batch.obs.tolist() == [model.obs for model in models]
    assert [tuple(each) for each in (batch.reward, batch.terminated, batch.truncated)] == expected
    ended = batch.ended
    columns = ended.env_ids, ended.obs.tolist(), ended.terminated, ended.returns, ended.lengths
    assert list(zip(*columns, strict=True)) == [ending for ending in endings if ending]
    assert batch.env_ids[ended.rows].tolist() == ended.env_ids.tolist()


@pytest.mark.parametrize("mode", ["same_step", "next_step", "disabled"])
@settings(max_examples=5)
@given(
    num_envs=st.sampled_from([1, 2, 7, 64, 131]),
    buffers=st.integers(1, 4),
    workers=st.integers(1, 3),
    limit=st.integers(0, 4),
    seed=st.integers(0, 1000),
)
def test_any_mix_of_calls_matches_a_model(client, mode, num_envs, buffers, workers, limit, seed):
    rng = np.random.default_rng(seed)
    models = [Model(index, mode, limit) for index in range(num_envs)]
    layout = {"buffers": buffers, "workers": workers, "options": {"period": 5}}
    with client.open(
        "countdown", num_envs, autoreset=mode, max_episode_steps=limit, **layout
    ) as pool:
        pool.reset()
        for model in models:
            model.reset()
        for move in rng.integers(4, size=60):
            where = rng.random(num_envs) < (0.3 if move == 0 else 0)
            where |= [model.over and mode == "disabled" for model in models]
            if where.any():
                for index in np.flatnonzero(where):
                    models[index].reset()
                batch = pool.reset(where=where)
                assert batch.obs.tolist() == [model.obs for model in models]
                assert not batch.reward.any() and not len(batch.ended.env_ids)
            actions = rng.integers(3, size=num_envs)
            if move == 1:
                check_step(pool.step(actions), models, actions)
                continue
            order = rng.permutation(len(pool.buffer_slices))[: rng.integers(1, 5)]
            for buffer in order:
                pool.send(buffer, actions[pool.buffer_slices[buffer]])
            for buffer in order if move == 2 else order[::-1]:
                batch, rows = pool.recv(None if move == 2 else buffer), pool.buffer_slices[buffer]
                assert batch.buffer == buffer
                check_step(batch, models[rows], actions[rows])
        last = pool.last_episodes()
        returns = np.where(last.finished, last.returns, None)
        assert list(zip(returns, last.lengths, strict=True)) == [model.last for model in models]


def test_last_episodes_start_as_none_yet(client):
    pool = client.open("countdown", 3)
    pool.reset()
    pool.step([1, 1, 1])
    last = pool.last_episodes()
    assert (last.finished.tolist(), last.lengths.tolist()) == ([True, False, False], [1, 0, 0])
    np.testing.assert_array_equal(last.returns, [11, np.nan, np.nan])


def test_log_is_the_mean_over_all_samples_since_the_last_call(client):
    pool = client.open("countdown", 5, workers=3)
    pool.reset()
    assert pool.log() == {}
    lengths = np.concatenate([pool.step([0] * 5).ended.lengths for _ in range(6)])
    assert pool.log() == {"length": pytest.approx(lengths.mean())}
    assert pool.log() == {}


def test_buffers_come_in_turn_and_drain_returns_them(client):
    pool = client.open("countdown", 7, buffers=3)
    assert pool.buffer_slices == (slice(0, 3), slice(3, 5), slice(5, 7))
    pool.async_reset()
    seen = []
    for _ in range(7):
        batch = pool.recv()
        seen.append(batch.buffer)
        pool.send(batch.buffer, np.zeros(len(batch.env_ids)))
    assert seen == [0, 1, 2, 0, 1, 2, 0]
    assert [batch.buffer for batch in pool.drain()] == [1, 2, 0]
    assert pool.drain() == []


def test_returned_arrays_never_change_even_after_close(client):
    pool = client.open("mirror", 300)
    batches = [pool.reset(seed=1)]
    copies = [plain(batches[0])]
    for _ in range(10):
        batches.append(pool.step(np.ones((300, 2))))
        copies.append(plain(batches[-1]))
    client.close()
    del pool
    gc.collect()
    assert [plain(batch) for batch in batches] == copies


@pytest.mark.parametrize(
    "hold", [lambda obs: obs, lambda obs: obs[1:], memoryview, np.from_dlpack, np.ravel]
)
def test_a_large_array_is_used_again_only_once_nothing_can_see_it(client, hold):
    pool, actions = client.open("Catch-v0", 8), np.zeros(8, int)
    held = hold(pool.reset(seed=0).obs)
    before = np.array(held)
    places = set()
    for _ in range(6):
        places.add(pool.step(actions).obs.ctypes.data)
        _takes_freed_memory = np.ones((8, 84, 84), np.uint8)
    assert np.array_equal(held, before) and len(places) == 1


def test_what_the_trainer_did_to_a_dropped_array_never_shows(client):
    pool, views = client.open("Catch-v0", 8), client.open("Catch-v0", 8, copy=False)
    pool.reset(seed=0), views.reset(seed=0)
    for spoil in (
        lambda obs: obs.fill(7),
        lambda obs: obs.setflags(write=False),
        lambda obs: obs.resize((84, 8, 84)),
        lambda obs: None,
    ):
        obs = pool.step([0] * 8).obs
        assert obs.flags.writeable and np.array_equal(obs, views.step([0] * 8).obs)
        spoil(obs)
        del obs


def test_views_are_read_only_and_hold_until_their_buffer_is_sent(client):
    pool = client.open("countdown", 8, copy=False)
    pool.async_reset()
    first, second = pool.recv(), pool.recv()
    before = plain(first)
    with pytest.raises(ValueError, match="read-only"):
        first.obs[0] = 1
    pool.send(second.buffer, [0] * 4)
    assert pool.recv().obs[:, 0].tolist() == [4, 5, 6, 7]
    pool.close()
    gc.collect()
    assert plain(first) == before


def test_actions_may_be_reused_once_sent(client):
    pool = client.open("countdown", 40_000, buffers=1, options={"period": 100})
    pool.reset()
    actions = np.full(40_000, 2)
    pool.send(0, actions)
    actions[:] = 0
    assert (pool.recv().reward == 12).all()


@pytest.mark.parametrize("env, num_envs", [("mirror", 37), ("CartPole-v1", 9001), ("Catch-v0", 24)])
def test_trajectory_is_that_of_one_embedded_worker(client, embedded, env, num_envs):
    with embedded.open(
        fixture_env(env) if env.islower() else env, num_envs, workers=1, buffers=1
    ) as reference:
        expected = trajectory(reference, 30)
    assert trajectory(client.open(env, num_envs, workers=3, buffers=3), 30) == expected


def test_calls_out_of_order_say_what_to_do_and_change_nothing(client):
    pool = client.open("countdown", 4)
    for call in (lambda: pool.step([0] * 4), lambda: pool.send(0, [0, 0]), pool.recv):
        with pytest.raises(CallOrderError, match=r"call reset\(\)"):
            call()
    with pytest.raises(CallOrderError, match=r"call reset\(\)"):
        pool.reset(where=np.ones(4, bool))
    pool.reset()
    with pytest.raises(CallOrderError, match="no buffer is in flight"):
        pool.recv()
    pool.send(1, [0, 0])
    with pytest.raises(CallOrderError, match="buffer 0 is not in flight"):
        pool.recv(0)
    for call in (lambda: pool.send(1, [0, 0]), lambda: pool.step([0] * 4)):
        with pytest.raises(CallOrderError, match="buffer 1 is still in flight"):
            call()
    for call in (lambda: pool.put("bonus", 1), lambda: pool.reset(where=np.ones(4, bool))):
        with pytest.raises(CallOrderError, match=r"drain\(\)"):
            call()
    for buffer in (-1, 2, 0.0, "0"):
        with pytest.raises(InvalidRequest, match="buffer must be"):
            pool.send(buffer, [0, 0])
        with pytest.raises(InvalidRequest, match="buffer must be"):
            pool.recv(buffer)
    assert pool.recv().obs.tolist() == [[2, 0, 1], [3, 0, 1]]
    assert pool.get("step").tolist() == [0, 0, 1, 1]


def test_a_full_reset_drops_the_batches_in_flight(client):
    pool = client.open("countdown", 4)
    pool.reset()
    pool.send(1, [0, 0])
    assert pool.reset().obs[:, 1:].tolist() == [[1, 0]] * 4
    assert pool.drain() == []


def test_a_closed_pool_says_so(client):
    pool = client.open("countdown", 2)
    pool.close()
    pool.close()
    for call in (pool.reset, pool.recv, pool.log, pool.drain, lambda: pool.step([0, 0])):
        with pytest.raises(CallOrderError, match="closed"):
            call()
