"""A built-in refuses a forged snapshot, or is unharmed by it, and takes every honest one."""

import numpy as np
import pytest

from tests.forging import assert_forgeries_are_harmless, entries_of, with_entry
from tests.support import trajectory

pytestmark = pytest.mark.native

CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
GAMES = ["Catch-v0", "ConnectFour-v0", "MinVertexCover-v0"]


@pytest.mark.parametrize(
    "env, settings",
    [
        *((env, {}) for env in CLASSIC + GAMES),
        *((env, {"masks": "off", "autoreset": "same_step"}) for env in GAMES),
    ],
)
def test_a_forgery_is_refused_or_harmless(client, env, settings):
    in_space = env != "CartPole-v1"  # A state from put() leaves its space too.
    refused = assert_forgeries_are_harmless(client, env, in_space=in_space, **settings)
    assert 20 < refused < 148  # Of 150, so both outcomes were tried.


def test_a_ball_that_has_landed_falls_no_further(client):
    with client.open("Catch-v0", 2, workers=1, buffers=1, autoreset="next_step") as pool:
        pool.reset(seed=0)
        for _ in range(20):
            pool.step([1, 1])
        entry = bytearray(entries_of(blob := pool.snapshot())[0])
        entry[8:11] = bytes(3)  # Its episode is no longer over.
        pool.restore(with_entry(blob, 0, entry))
        assert pool.step([1, 1]).terminated.tolist() == [True, False]


@pytest.mark.parametrize(
    "env, settings",
    [
        *((env, {}) for env in CLASSIC + GAMES),
        ("ConnectFour-v0", {"masks": "off"}),
        (
            "MinVertexCover-v0",
            {"options": {"graphs": [np.array([[0, 0], [0, 2], [2, 0], [4, 2]])]}},
        ),
    ],
)
def test_every_state_of_honest_play_loads(client, env, settings):
    with client.open(env, 64, workers=1, autoreset="next_step", **settings) as pool:
        batch = pool.reset(seed=0)
        for seed in range(25):
            trajectory(pool, 4, seed, batch)
            batch = pool.restore(blob := pool.snapshot())
            assert pool.snapshot() == blob


@pytest.mark.parametrize("env", CLASSIC)
def test_the_most_extreme_states_that_put_takes_load(client, env):
    with client.open(env, 2, workers=1, autoreset="next_step") as pool:
        space = pool.plan.spec.values["state"].space
        batch = pool.reset(seed=0)
        pool.put("state", [space.low, space.high])
        for _ in range(3):
            batch = pool.restore(blob := pool.snapshot())
            assert pool.snapshot() == blob
            trajectory(pool, 1, 0, batch)
