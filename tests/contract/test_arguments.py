"""Actions, seeds, options and values: every form that is right, and a refusal for the rest."""

import numpy as np
import pytest
from gymnasium import spaces

from envserver import CallOrderError, InvalidRequest, OutOfCapacity
from tests.support import needs_a_shared_server, plain

pytestmark = pytest.mark.native


def test_actions_of_any_form_give_the_same_step(client):
    pool = client.open("countdown", 4, options={"period": 1})
    pool.reset()
    wanted = np.array([2, 0, 1, 2])
    dtypes = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g", ">i4", "O"]
    forms = [wanted.astype(dtype) for dtype in dtypes] + [wanted.tolist(), tuple(wanted * 1.0)]
    forms += [np.repeat(wanted, 2)[::2], wanted[::-1].copy()[::-1]]
    forms += [
        np.frombuffer(wanted.tobytes(), int),
        np.frombuffer(b"x" + wanted.tobytes(), int, 4, 1),
    ]
    for actions in forms:
        assert pool.step(actions).reward.tolist() == [12, 10, 11, 12], actions
    assert pool.step(wanted > 0).reward.tolist() == [11, 10, 11, 11]


def test_bad_actions_are_refused_and_step_nothing(client):
    pool = client.open("countdown", 4, options={"period": 9})
    pool.reset()
    for value in (np.nan, np.inf, 1.7, 3, -1, 257, 2**32 + 1, 2**64 - 1, 2**70, -(2**63)):
        for actions in ([0, 0, 0, value], np.array([0, 0, 0, value])):
            with pytest.raises(
                InvalidRequest, match="for env 3 must be a whole number from 0 to 2"
            ):
                pool.step(actions)
    for actions in (0, [], [0] * 3, [0] * 5, [[0]] * 4, np.zeros((1, 4), int)):
        with pytest.raises(InvalidRequest, match=r"must have shape \(4,\)"):
            pool.step(actions)
    masked = np.ma.array([0] * 4, mask=[0, 1, 0, 0])
    for actions in (None, ["1"] * 4, [1j] * 4, [0, [0], 0, 0], {"a": 1}, masked):
        with pytest.raises(InvalidRequest, match="actions must"):
            pool.step(actions)
    with pytest.raises(InvalidRequest, match="action 7 for env 2"):
        pool.send(1, [7, 0])
    assert pool.get("step").tolist() == [0] * 4
    assert pool.step([0] * 4).reward.tolist() == [10] * 4


def test_multi_discrete_actions_reach_a_dict_observation(client):
    pool = client.open("mirror", 2, autoreset="next_step")
    assert pool.action_space == spaces.MultiDiscrete([3, 300])
    assert list(pool.observation_space) == ["seen", "drawn", "total"]
    pool.reset(seed=0)
    with pytest.raises(InvalidRequest, match=r"action 3 \(part 0\) for env 1"):
        pool.step([[0, 3], [3, 0]])
    obs = pool.step(np.array([[2, 1], [299, 0]]).T).obs
    assert obs["seen"].tolist() == [[2, 299], [1, 0]]
    assert pool.observation_space.contains({name: obs[name][0, ...] for name in obs})


def test_box_actions_arrive_unclipped_but_finite(client):
    pool = client.open("mirror", 2, autoreset="next_step", options={"actions": "box"})
    assert pool.action_space == spaces.Box(-1, 1, (2,))
    pool.reset(seed=0)
    for value in (np.nan, -np.inf, 1e300):
        with pytest.raises(InvalidRequest, match="for env 1 must be a finite float32"):
            pool.step([[0, 0], [0, value]])
    assert pool.step([[0.5, -7], [1e6, 0]]).obs["seen"].tolist() == [[0.5, -7], [1e6, 0]]


def test_stepping_a_finished_env_with_autoreset_disabled_is_refused(client):
    pool = client.open("countdown", 3, autoreset="disabled")
    pool.reset()
    pool.step([0] * 3)
    with pytest.raises(CallOrderError, match="env 0's episode is over"):
        pool.step([0] * 3)
    assert pool.get("step").tolist() == [1, 1, 1]


def test_seeds(client):
    pool = client.open("mirror", 4)

    def drawn(*arguments, **keywords):
        return pool.reset(*arguments, **keywords).obs["drawn"].tolist()

    assert drawn() != client.open("mirror", 4).reset().obs["drawn"].tolist()
    first, second = drawn(5), drawn()
    assert first != second
    assert [drawn(np.int64(5)), drawn()] == [first, second]
    listed = drawn([5, 9, 9, 5])
    assert listed == listed[::-1] == drawn(np.array([5, 9, 9, 5])) and listed[0] != listed[1]
    drawn(5)
    assert drawn([9, None, None, None]) == [listed[1], *second[1:]]
    assert drawn(5, where=np.array([False, True, False, True]))[1:] == [
        first[1],
        second[2],
        first[3],
    ]
    for seed in (-1, 2**63, 1.5, "1", True, [1, 2], [1, 2, 3, -4], [[1]] * 4, [1, [2], 3, 4]):
        with pytest.raises(InvalidRequest, match="seed"):
            pool.reset(seed)
    for where in ([0, 1, 0, 1], [True] * 3):
        with pytest.raises(InvalidRequest, match=r"bool array of shape \(4,\)"):
            pool.reset(where=where)


def test_options_of_each_kind_reach_shared_data(client):
    for weights, total, count in [
        ([1, 2], 3, 1),
        ([np.arange(3.0), [4]], 7, 2),
        ([[1], [2, 3]], 6, 2),
    ]:
        pool = client.open("mirror", 3, options={"weights": weights, "scale": np.float32(0.5)})
        assert pool.reset().obs["total"].tolist() == [total / 2] * 3
        assert len(pool.get("weights")) == count
    assert plain(pool.get("weights")) == plain([np.int32([1]), np.int32([2, 3])])


@pytest.mark.parametrize(
    "env, settings, error, message",
    [
        ("FrozenLake-v1", {}, InvalidRequest, "did you mean 'gym:FrozenLake-v1'"),
        ("Cartpole-v0", {}, InvalidRequest, "did you mean 'CartPole-v1'"),
        pytest.param(
            "/bin/env.so",
            {},
            InvalidRequest,
            "only the envs in its catalog",
            marks=needs_a_shared_server,
        ),
        pytest.param(
            "gym:os:system",
            {},
            InvalidRequest,
            "only the envs in its catalog",
            marks=needs_a_shared_server,
        ),
        pytest.param(dict, {}, InvalidRequest, "runs no function", marks=needs_a_shared_server),
        ("countdown", {"options": {"perod": 2}}, InvalidRequest, "did you mean 'period'"),
        ("countdown", {"options": {"period": 0}}, InvalidRequest, "must be from 1 to 1000000"),
        ("countdown", {"options": {"period": 1.5}}, InvalidRequest, "must be a whole number"),
        ("countdown", {"options": {"period": object()}}, InvalidRequest, "options cannot be sent"),
        ("mirror", {"options": {"weights": [0.5]}}, InvalidRequest, "fit int32, not 0.5"),
        ("mirror", {"options": {"actions": "x"}}, InvalidRequest, "actions must be box or multi"),
        ("countdown", {"num_envs": 0}, InvalidRequest, "num_envs must be at least 1"),
        ("countdown", {"buffers": 17}, InvalidRequest, "buffers must be at most 16"),
        ("countdown", {"autoreset": "nextstep"}, InvalidRequest, "did you mean 'next_step'"),
        ("countdown", {"masks": "dense"}, InvalidRequest, "has no action masks"),
        ("countdown", {"step_timeout": 0}, InvalidRequest, "step_timeout must be"),
        pytest.param(
            "countdown",
            {"workers": 10_000},
            OutOfCapacity,
            "--max-workers-per-pool",
            marks=needs_a_shared_server,
        ),
        pytest.param(
            "countdown",
            {"num_envs": 10**12},
            OutOfCapacity,
            "--max-envs-per-pool",
            marks=needs_a_shared_server,
        ),
    ],
)
def test_a_bad_request_is_refused_and_leaves_no_pool(client, env, settings, error, message):
    with pytest.raises(error, match=message):
        client.open(env, **{"num_envs": 4, "label": "refused"} | settings)
    assert "refused" not in [pool["label"] for pool in client.status()["pools"]]


def test_get_and_put_reach_the_envs_named_in_the_order_named(client):
    pool = client.open("countdown", 6, workers=3)
    pool.put("bonus", 1)
    pool.put("bonus", [50, 20, 0.5], env_ids=[5, 2, 0])
    assert pool.get("bonus", [2, 5, 5, 1]).tolist() == [20, 50, 50, 1]
    assert pool.get("bonus", []).shape == (0,)
    pool.reset()
    assert pool.step([0] * 6).reward.tolist() == [10.5, 11, 30, 11, 11, 60]
    for arguments, message in [
        (("bonsu", 1), "did you mean 'bonus'"),
        (("step", 1), "no put for 'step'"),
        (("bonus", [1, 2]), "takes shape"),
        (("bonus", [1, 101], [0, 1]), "from -100.0 to 100.0, not 101"),
        (("bonus", np.nan), "not nan"),
        (("bonus", 1, [6]), "there is no env 6"),
        (("bonus", 1, [True] * 6), "sequence of integers"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            pool.put(*arguments)
    assert pool.get("bonus").tolist() == [0.5, 1, 20, 1, 1, 50]


@pytest.mark.parametrize("workers", [1, 3])
def test_an_env_that_refuses_a_put_stops_no_other(client, workers):
    pool = client.open("countdown", 6, workers=workers)
    with pytest.raises(InvalidRequest, match=r"env 1: that bonus is unlucky.*did not refuse"):
        pool.put("bonus", [1, -13, 3, 4, 5, 6])
    assert pool.get("bonus").tolist() == [1, 0, 3, 4, 5, 6]


@pytest.mark.parametrize("env, bad", [("CartPole-v1", -1), ("Pendulum-v1", [np.nan])])
def test_a_filler_step_takes_any_action(client, env, bad):
    with client.open(env, 2, autoreset="next_step", max_episode_steps=1) as pool:
        pool.reset(seed=0)
        fine = np.zeros_like(bad)
        pool.step([fine, fine])
        pool.reset(where=np.array([True, False]))
        with pytest.raises(InvalidRequest, match="for env 0"):
            pool.step([bad, bad])
        batch = pool.step([fine, bad])
        assert batch.reward[1] == 0 and np.isfinite(batch.obs).all()
