"""Agents that act at once, and vector envs, on every transport."""

import numpy as np
import pytest

from tests.multi_agent import Flock, assert_matches_parallel
from tests.python_envs import Flaky, assert_matches_sync, flakies
from tests.support import needs_a_shared_server, needs_one_server

pytestmark = pytest.mark.native


@pytest.mark.parametrize("name, mode", [("Flock", "same_step"), ("flock", "next_step")])
def test_agents_match_a_plain_loop(client, where, name, mode):
    env = Flock if name == "Flock" and not where else name
    with client.open(env, 15, workers=1, autoreset=mode) as pool:
        assert assert_matches_parallel(pool, Flock, 15) > 20


def test_a_vectorized_env_equals_its_own_steps(make_vec, where):
    with make_vec("flakies" if where else flakies, 5, workers=1, buffers=2) as envs:
        assert_matches_sync(envs, [Flaky] * 5, 0)
        singles = [Flaky() for _ in range(5)]
        for seed, env in enumerate(singles, 3):
            env.reset(seed=seed)
        obs, *_, info = envs.step(np.zeros(5, int))
        assert obs.tolist() == [env.step(0)[0].tolist() for env in singles]
        assert info["alive"].all()


@needs_one_server
@needs_a_shared_server
def test_a_lost_vector_env_starts_again_with_no_step(client):
    settings = {"workers": 1, "buffers": 1, "on_crash": "restart", "autoreset": "next_step"}
    with client.open("flakies", 2, **settings) as pool:
        pool.reset(seed=0)
        assert pool.step([2, 0]).restarted.all()
        filler = pool.step([2, 2])  # As a step, it would kill the worker again.
        assert not (filler.restarted.any() or filler.truncated.any() or filler.reward.any())
        assert pool.step([0, 0]).reward.tolist() == [1, 1]
