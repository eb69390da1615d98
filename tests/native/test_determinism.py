"""One seed gives one trajectory, however the envs are split, and whoever else is stepping."""

import threading

import numpy as np
import pytest

import envserver
from tests.support import fixture_env, trajectory

pytestmark = pytest.mark.native

SPLITS = [(2, 1), (3, 2), (7, 3), (1, 4), (7, 4)]


@pytest.mark.parametrize(
    "env, num_envs, mode",
    [
        ("CartPole-v1", 2503, "same_step"),
        ("Acrobot-v1", 131, "next_step"),
        (fixture_env("mirror"), 11, "same_step"),
    ],
)
def test_workers_and_buffers_change_nothing(client, env, num_envs, mode):
    def run(workers, buffers):
        split = {"workers": workers, "buffers": buffers}
        with client.open(env, num_envs, autoreset=mode, max_episode_steps=17, **split) as pool:
            assert (pool.plan.slots, len(pool.buffer_slices)) == (workers, buffers)
            return trajectory(pool, 60)

    assert {run(*split) for split in SPLITS} == {run(1, 1)}


def test_the_vector_width_changes_nothing(monkeypatch):
    digests = set()
    for width in ("baseline", "avx2", "avx512"):
        monkeypatch.setenv("ENVSERVER_VECTOR_WIDTH", width)
        with envserver.connect() as client:
            pool = client.open("CartPole-v1", 200, workers=1, max_episode_steps=30)
            digests.add(trajectory(pool, 100))
    assert len(digests) == 1


def test_another_trainer_changes_nothing(client):
    with client.open("CartPole-v1", 500) as pool, client.open("CartPole-v1", 500) as other:
        alone = trajectory(pool, 300)
        rival = threading.Thread(target=trajectory, args=(other, 300, 1))
        rival.start()
        assert trajectory(pool, 300) == alone
        rival.join()


def test_an_env_does_not_depend_on_the_size_of_its_pool(client):
    with client.open("CartPole-v1", 3) as few, client.open("CartPole-v1", 300) as many:
        assert few.reset(seed=4).obs.tolist() == many.reset(seed=4).obs[:3].tolist()


def test_neighbouring_seeds_share_no_stream(client):
    with client.open(fixture_env("mirror"), 5000) as pool:
        drawn = [pool.reset(seed).obs["drawn"] for seed in (0, None, 1, None, 2, 5000)]
    assert len(np.unique(drawn)) == 6 * 5000
