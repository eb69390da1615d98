"""Python envs on every transport."""

import functools

import gymnasium
import numpy as np
import pytest

import envserver
from envserver import InvalidRequest
from tests.python_envs import Parrot, assert_matches_sync, assert_same, graphs
from tests.support import needs_a_shared_server, needs_one_server

pytestmark = pytest.mark.native


def test_a_vector_env_equals_gymnasiums(make_vec):
    settings = {"autoreset_mode": "same_step", "max_episode_steps": 9, "workers": 1, "buffers": 2}
    with make_vec("gym:Taxi-v4", 5, options={"is_rainy": True}, **settings) as envs:
        taxi = functools.partial(gymnasium.make, "Taxi-v4", 9, is_rainy=True)
        assert assert_matches_sync(envs, [taxi] * 5, 40) > 10

        envs.set_attr("s", [5, 4, 3, 2, 1])
        assert envs.get_attr("s") == envs.call("s") == (5, 4, 3, 2, 1)
        assert envs.pool.get_attr("s", [4, 0]) == (1, 5)
        assert_same(envs.call("action_mask", 7), (taxi().unwrapped.action_mask(7),) * 5)
        with pytest.raises(AttributeError, match="no attribute 'fare'"):
            envs.get_attr("fare")
        with pytest.raises(InvalidRequest, match="one value for each of the 5"):
            envs.set_attr("s", [1])
        with pytest.raises(InvalidRequest, match="pool's own step"):
            envs.call("step", 0)


def test_an_action_mask_in_the_info_becomes_the_pools(client):
    with client.open("gym:Taxi-v4", 4, workers=1, masks="both", max_episode_steps=5) as pool:
        theirs = gymnasium.vector.SyncVectorEnv(
            [functools.partial(gymnasium.make, "Taxi-v4", 5)] * 4, autoreset_mode="SameStep"
        )
        batch, info, rng = pool.reset(seed=0), theirs.reset(seed=0)[1], np.random.default_rng(0)
        for _ in range(10):
            assert_same(batch.mask, info["action_mask"] == 1)
            actions = envserver.sample_legal(batch.mask_bits, rng=rng)[0]
            batch, info = pool.step(actions), theirs.step(actions)[4]
        assert_same(batch.ended.mask, info["final_info"]["action_mask"] == 1)
        with pytest.raises(InvalidRequest, match="is illegal now"):
            pool.step(batch.mask.argmin(1))

        policy = lambda batch: batch.mask.argmax(1)  # noqa: E731
        scores = envserver.evaluate(pool, policy, episodes_per_env=2, seed=0)
        assert (scores.lengths.tolist(), scores.returns.tolist()) == ([[5, 5]] * 4, [[-5, -5]] * 4)


def test_a_c_env_has_no_attributes(make_vec):
    with make_vec("countdown", 2) as envs, pytest.raises(AttributeError, match=r"pool.get\(\)"):
        envs.get_attr("left")


@needs_one_server
@needs_a_shared_server
def test_actors_feed_a_replay_with_true_transitions(client, where):
    if isinstance(where["address"], list):
        pytest.skip("a replay lives on one server")
    replay = client.create_replay("taxi", 1000, gamma=0.5)
    taxi = gymnasium.make("Taxi-v4").unwrapped
    with client.open("gym:Taxi-v4", 4, workers=1, max_episode_steps=6, replay=replay) as pool:
        actors = envserver.Actors(pool, lambda b: envserver.sample_legal(b.mask)[0], 3).start()
        assert actors.join(60) and actors.episodes >= 12
        rows = replay.sample(64, min_size=64)
    replay.delete()
    for row, (state, action) in enumerate(zip(rows.obs, rows.action, strict=True)):
        [(_, next_state, reward, done)] = taxi.P[state][action]
        assert (rows.next_obs[row], rows.reward[row]) == (next_state, reward)
        assert rows.discount[row] == (0 if done else 0.5)
        assert done or (rows.next_mask[row] == taxi.action_mask(next_state)).all()


def test_graphs_and_text_beside_arrays(make_vec, where):
    with make_vec("graphs" if where else graphs, 4, workers=1, buffers=2) as envs:
        assert assert_matches_sync(envs, [graphs] * 4, 8, resets=0.1) > 3


def test_text_of_any_length(make_vec, where):
    with make_vec("Parrot" if where else Parrot, 4, autoreset_mode="same_step", workers=1) as envs:
        theirs = gymnasium.vector.SyncVectorEnv([Parrot] * 4, autoreset_mode="SameStep")
        assert_same(envs.reset(seed=0), theirs.reset(seed=0))
        for size in (1, 100_000, 60, 2):  # Some have no room in shared memory, in either direction.
            actions = ("a", "é" * size, "", "b" * size)
            assert_same(envs.step(actions), theirs.step(actions))


@needs_a_shared_server
def test_a_shared_server_keeps_a_custom_spaces_code(client):
    with client.open("paints", 2, workers=1) as pool:
        assert repr(pool.observation_space) == "UnsentSpace('Colours')"
        with pytest.raises(InvalidRequest, match="Colours stayed on the server"):
            pool.action_space.sample()
        pool.reset(seed=0)
        with pytest.raises(InvalidRequest, match="an action cannot be sent"):
            pool.step([range(3), None])
        assert pool.step([{"colour": "red"}, None]).env_ids.tolist() == [0, 1]
