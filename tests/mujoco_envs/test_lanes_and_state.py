"""An env's bits depend on its own state and actions alone, even beside one that blows up."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import envserver
from tests.forging import assert_forgeries_are_harmless
from tests.mujoco_envs import oracle

KINDS = ["HalfCheetah-v5", "Hopper-v5", "Ant-v5", "HumanoidStandup-v5"]


def native(names):
    return [pytest.param(n, marks=pytest.mark.native) if n in KINDS else n for n in names]


def play(pool, states, actions, steps=4):
    """All that each env gives out, as a row of bits."""
    pool.reset(seed=0)
    pool.put("state", states)
    seen, going, info = [], np.ones((len(states), 1), bool), {}
    for _ in range(steps):
        batch = pool.step(actions)
        parts = [batch.obs, batch.reward, batch.exact_reward, batch.terminated, pool.get("state")]
        info |= batch.info  # It lacks a step's fields once every env has ended.
        parts += [info[key] for key in sorted(info) if not key.startswith("_")]
        seen.append(np.where(going, np.column_stack(parts).view(np.int64), 0))
        going &= ~(batch.terminated | batch.truncated)[:, None]
    return np.hstack(seen)


@pytest.mark.parametrize("name", native(oracle.V5))
def test_the_same_bits_for_any_neighbours_and_vector_width(client, visited, monkeypatch, name):
    states, actions = (each[:101] for each in visited(name))
    settings = {"autoreset": "next_step", "workers": 0}
    with client.open(name, 101, buffers=1, **settings) as pool:
        expected = play(pool, states, actions)
        order = np.random.default_rng(0).permutation(101)
        np.testing.assert_array_equal(play(pool, states[order], actions[order]), expected[order])
        alike = np.full(101, 7)
        np.testing.assert_array_equal(play(pool, states[alike], actions[alike]), expected[alike])
    for width in ("baseline", "avx2"):
        monkeypatch.setenv("ENVSERVER_VECTOR_WIDTH", width)
        with client.open(name, 101, buffers=3, **settings) as pool:
            np.testing.assert_array_equal(play(pool, states, actions), expected)


@pytest.mark.parametrize("name", native(oracle.V5))
def test_a_diverging_env_is_cut_short_and_leaves_its_neighbours_alone(client, visited, name):
    states, actions = (each[:64].copy() for each in visited(name))
    rng, wild = np.random.default_rng(0), np.arange(64) % 3 == 1
    with client.open(name, 64, autoreset="next_step", workers=0) as pool:
        expected = play(pool, states, actions)
        assert pool.log() == {"diverged": 0}
        size = states[wild].shape
        states[wild] = rng.choice([-1, 0, 1], size) * 10 ** rng.uniform(0, 10, size)
        states[1], states[4], actions[7] = 1e10, 0, 3e38
        bits = play(pool, states, actions)
        np.testing.assert_array_equal(bits[~wild], expected[~wild])
        assert np.isfinite(bits.view(float)).all()
        assert pool.log()["diverged"] > 0

        pool.reset()
        pool.put("state", states)
        batch = pool.step(actions)
        assert (batch.truncated[1], batch.terminated[1], batch.exact_reward[1]) == (True, False, 0)
        np.testing.assert_array_equal(pool.get("state")[1], states[1])


@pytest.mark.native
@pytest.mark.parametrize("name", ["Hopper-v4", "Humanoid-v5"])
def test_a_snapshot_resumes_exactly_in_another_layout(client, name):
    def run(pool):
        rng = np.random.default_rng(0)
        batches = [pool.step(oracle.random_actions(pool, rng)) for _ in range(30)]
        assert any(batch.terminated.any() for batch in batches)
        return [batch.obs.tobytes() + batch.exact_reward.tobytes() for batch in batches]

    with (
        client.open(name, 11, buffers=1, workers=0) as pool,
        client.open(name, 11, buffers=3, workers=2) as other,
    ):
        pool.reset(seed=0)
        run(pool)
        other.restore(pool.snapshot())
        assert run(other) == run(pool)


@pytest.mark.native
@pytest.mark.parametrize("name", ["Hopper-v5", "Ant-v5"])
def test_a_forged_snapshot_is_refused_or_harmless(client, name):
    assert 0 < assert_forgeries_are_harmless(client, name, workers=0) < 150


def test_the_largest_model_steps_on_a_thread_with_a_small_stack(client):
    with client.open("Humanoid-v5", 8, workers=0) as pool:
        pool.reset(seed=0)
        usual = threading.stack_size(256 * 1024)
        with ThreadPoolExecutor(1) as thread:
            stepped = thread.submit(pool.step, np.zeros((8, 17)))
            threading.stack_size(usual)
        assert (stepped.result().reward > 4).all()


@pytest.mark.native
def test_a_state_that_is_not_finite_is_refused(client):
    with client.open("Hopper-v5", 1, workers=0) as pool:
        pool.reset(seed=0)
        state = pool.get("state")
        for bad in (np.nan, np.inf, 2e10):
            with pytest.raises(envserver.InvalidRequest):
                pool.put("state", np.full(12, bad))
        np.testing.assert_array_equal(pool.get("state"), state)


@pytest.mark.parametrize("name", native(oracle.V5))
def test_the_picture_shows_the_state_and_leaves_it_alone(client, visited, name):
    states, _ = visited(name)
    with client.open(name, 4, workers=0) as pool:
        pool.reset(seed=0)
        pool.put("state", [states[0], states[1], states[0], np.full_like(states[0], -1e10)])
        before = pool.snapshot()
        first, second, same, _ = (pool.render(i) for i in range(4))
        assert pool.snapshot() == before
    assert (first.shape, first.dtype) == ((480, 480, 3), np.uint8)
    assert np.array_equal(first, same)
    assert not np.array_equal(first, second)


def test_a_body_is_drawn_where_it_is(client):
    with client.open("InvertedPendulum-v5", 1, workers=0) as pool:
        pool.reset(seed=0)
        pool.put("state", [0.5, np.pi / 2, 0, 0])
        rows, columns = np.nonzero((pool.render(0) == (0xF5, 0xC0, 0x30)).all(axis=2))
    pixels_a_metre = 480 / 2.6
    pole = (240 + 0.8 * pixels_a_metre, 240 + 0.3 * pixels_a_metre)
    np.testing.assert_allclose((columns.mean(), rows.mean()), pole, atol=2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Pusher-v5", {}, "open 'gym:Pusher-v5'"),
        ("Swimmer-v4", {}, "but Swimmer-v5 is; or open 'gym:Swimmer-v4'"),
        ("Ant-v5", {"xml_file": "mine.xml"}, "for xml_file, open 'gym:Ant-v5'"),
        ("Ant-v5", {"render_mode": "rgb_array"}, "to make_vec itself"),
        ("Ant-v5", {"camera_id": 1}, "for camera_id, open 'gym:Ant-v5'"),
        ("Ant-v5", {"main_body": 14}, "main_body.*from 0 to 13"),
        ("Hopper-v5", {"healthy_z_range": (1, 2, 3)}, "healthy_z_range.*two numbers"),
        ("Hopper-v5", {"healthy_z_range": (np.nan, 2)}, "healthy_z_range"),
        ("Hopper-v5", {"ctrl_cost_weight": 1e39}, "ctrl_cost_weight.*to 1000000000"),
        ("Hopper-v5", {"frame_skip": 0}, "frame_skip.*from 1 to 1000"),
        ("Hopper-v4", {"frame_skip": 2}, "frame_skip"),
    ],
)
def test_what_is_not_built_in_is_refused_with_the_remedy(client, name, options, message):
    with pytest.raises(envserver.InvalidRequest, match=message):
        client.open(name, 1, workers=0, options=options)


@pytest.mark.parametrize(("name", "nq", "nv"), [("Hopper-v5", 6, 6), ("Ant-v5", 15, 14)])
def test_a_state_in_two_parts_is_refused_with_the_remedy(client, name, nq, nv):
    with client.open(name, 2, workers=0) as pool:
        pool.reset(seed=0)
        with pytest.raises(envserver.InvalidRequest, match=r"concatenate\(\(qpos, qvel\)"):
            pool.put("state", (np.zeros(nq), np.zeros(nv)))
