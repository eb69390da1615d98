"""Snapshots that users have stored must go on opening, so a built-in's state is a format.

`python -m tests.client.test_stored_snapshots` writes the file for a new format. Keep the old ones.
"""

from pathlib import Path

import numpy as np
import pytest

import envserver
from envserver.pool import snapshots

HERE = Path(__file__).parent


def open_pool(client, env):
    return client.open(env, 2, workers=1, max_episode_steps=8)


def play(pool, batch, steps):
    """What a fixed policy sees and scores, as one array."""
    seen = []
    for _ in range(steps):
        ones = np.ones((2, *pool.action_space.shape))
        batch = pool.step(ones if batch.mask is None else batch.mask.argmax(axis=1))
        obs = batch.obs.values() if isinstance(batch.obs, dict) else [batch.obs]
        seen += [*obs, batch.reward, batch.ended.returns, batch.ended.lengths]
    return np.concatenate([each.ravel() for each in seen])


def stored():
    for path in sorted(HERE.glob("snapshots-*.npz")):
        with np.load(path) as file:
            for env in (name for name in file if not name.endswith(".then")):
                yield pytest.param(env, file[env], file[f"{env}.then"], id=f"{path.stem}-{env}")


def test_the_current_format_is_among_those_kept():
    assert (HERE / f"snapshots-{snapshots.VERSION}.npz").exists()


@pytest.mark.parametrize("env, blob, then", list(stored()))
def test_a_stored_snapshot_plays_on_as_it_did(client, env, blob, then):
    with open_pool(client, env) as pool:
        np.testing.assert_allclose(play(pool, pool.restore(blob.tobytes()), 10), then, atol=1e-4)


if __name__ == "__main__":
    arrays = {}
    with envserver.connect() as client:
        for env in (name for name in client.envs() if "ALE/" not in name or "Pong" in name):
            with open_pool(client, env) as pool:
                play(pool, pool.reset(seed=0), 11)
                blob = pool.snapshot()
                arrays[env] = np.frombuffer(blob, np.uint8)
                arrays[f"{env}.then"] = play(pool, pool.restore(blob), 10)
    np.savez_compressed(HERE / f"snapshots-{snapshots.VERSION}.npz", **arrays)
