"""Every built-in draws its own state, and resumes from a snapshot."""

import gymnasium as gym
import numpy as np
import pytest

import envserver

SHAPES = {
    "CartPole-v1": (400, 600, 3),
    "Pendulum-v1": (500, 500, 3),
    "Acrobot-v1": (500, 500, 3),
    "MountainCar-v0": (400, 600, 3),
    "MountainCarContinuous-v0": (400, 600, 3),
    "Catch-v0": (336, 336, 3),
    "ConnectFour-v0": (384, 448, 3),
    "MinVertexCover-v0": (500, 500, 3),
}
RED, YELLOW, PAPER = (0xE0, 0x48, 0x3E), (0xF5, 0xC0, 0x30), (0xFA, 0xFA, 0xF7)


def run(pool, batch, steps):
    """Play at random, and return every observation and reward."""
    rng, space, seen = np.random.default_rng(0), pool.action_space, []
    for _ in range(steps):
        if isinstance(space, gym.spaces.Discrete):
            legal = 0 if batch.mask is None else batch.mask
            batch = pool.step((rng.random((pool.num_envs, space.n)) + legal).argmax(axis=1))
        else:
            batch = pool.step(rng.uniform(-1, 1, (pool.num_envs, 1)))
        fields = batch.obs.values() if isinstance(batch.obs, dict) else [batch.obs]
        seen.append(b"".join(field.tobytes() for field in (*fields, batch.reward)))
    return batch, seen


def picture_of(client, name, state):
    pool = client.open(name, num_envs=70)
    pool.reset(seed=0)
    pool.put("state", np.array([state], float), env_ids=[67])
    return pool.render(67)


@pytest.mark.parametrize("name", SHAPES)
def test_picture_changes_with_play_and_only_then(client, name):
    pool = client.open(name, num_envs=2)
    batch = pool.reset(seed=0)
    before = pool.render(1)
    assert (before.shape, before.dtype) == (SHAPES[name], np.uint8)
    assert np.array_equal(pool.render(1), before)
    run(pool, batch, 5)
    assert not np.array_equal(pool.render(1), before)


@pytest.mark.parametrize(
    ("name", "state", "centre"),
    [
        ("CartPole-v1", [1, 0, 0, 0], (425, 227)),
        ("CartPole-v1", [0, 0, np.pi / 2, 0], (365, 292)),
        ("Pendulum-v1", [0, 0], (250, 147)),
        ("Pendulum-v1", [np.pi / 2, 0], (147, 250)),
        ("Acrobot-v1", [np.pi / 2, np.pi / 2, 0, 0], (364, 191)),
        ("MountainCar-v0", [-np.pi / 6, 0], (225, 350)),
        ("MountainCarContinuous-v0", [np.pi / 6, 0], (575, 50)),
    ],
)
def test_red_part_is_drawn_where_the_state_says(client, name, state, centre):
    rows, columns = np.nonzero((picture_of(client, name, state) == RED).all(axis=2))
    np.testing.assert_allclose((columns.mean(), rows.mean()), centre, atol=4)


def test_cart_far_off_the_screen_is_not_drawn(client):
    assert not (picture_of(client, "CartPole-v1", [-1e9, 0, 1e9, 0]) == RED).all(axis=2).any()


def test_stones_are_drawn_in_their_seats_colours(client):
    pool = client.open("ConnectFour-v0", num_envs=1)
    pool.reset(seed=0)
    for column in (1, 1, 6):
        pool.step([column])
    expected = np.full((6, 7, 3), PAPER)
    expected[5, 1], expected[4, 1], expected[5, 6] = RED, YELLOW, RED
    np.testing.assert_array_equal(pool.render(0)[32::64, 32::64], expected)


@pytest.mark.parametrize("name", SHAPES)
def test_snapshot_resumes_exactly_in_another_layout(client, name):
    pool = client.open(name, num_envs=70, buffers=1, workers=1)
    batch, _ = run(pool, pool.reset(seed=0), 13)
    blob = pool.snapshot()
    _, expected = run(pool, batch, 90)
    other = client.open(name, num_envs=70, buffers=3, workers=2)
    other.reset(seed=1)
    assert run(other, other.restore(blob), 90)[1] == expected


def test_snapshot_of_other_graphs_is_refused(client):
    path = np.array([[0, 1], [1, 2], [2, 3]])
    pool = client.open("MinVertexCover-v0", num_envs=1, options={"graphs": [path]})
    other = client.open("MinVertexCover-v0", num_envs=1, options={"graphs": [(path + 1) % 4]})
    pool.reset(seed=0)
    with pytest.raises(envserver.InvalidRequest):
        other.restore(pool.snapshot())
