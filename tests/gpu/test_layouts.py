"""Independent buffers, first-ready batches, workers=0 and states, on a device."""

import numpy as np
import pytest

from envserver import Actors
from tests.gpu.rigs import assert_same_batches, fetched
from tests.support import eventually, fixture_env, plain

COUNTDOWN = fixture_env("countdown")
WAYS = [
    {"workers": 2, "staging": "copier", "copy": False},
    {"workers": 2, "staging": "trainer", "copy": True},
    {"workers": 0, "copy": False},
]


@pytest.mark.parametrize("staging", ["copier", "trainer"])
@pytest.mark.parametrize("layout", [{"buffers": 2}, {"batch_size": 1}], ids=str)
def test_no_buffer_waits_for_anothers_copy(
    embedded, simulated, monkeypatch, tmp_path, staging, layout
):
    """With batch_size=1 there are more buffers than a trainer may ask for."""
    monkeypatch.setenv("SIMULATED_STALL", str(stall := tmp_path / "stall"))
    settings, stream = {"device": simulated.device, "staging": staging}, simulated.stream()

    def send(buffers, count):
        """The pool's own `send` takes only the groups that its `recv` has chosen."""
        pool._stager.release(buffers, stream)
        assert pool._queue.send(buffers, np.zeros(count, int)) is None

    with (
        embedded.open(COUNTDOWN, 20, workers=1, step_timeout=20, **settings, **layout) as pool,
        embedded.open(COUNTDOWN, 20, workers=0) as twin,
    ):
        pool.reset()
        twin.reset()
        truths = [twin.step([0] * 20).obs.tolist() for _ in range(5)]
        rows, others = pool.buffer_slices[0].stop, tuple(range(1, len(pool.buffer_slices)))
        try:
            stall.touch()
            send((0,), rows)
            eventually(lambda: pool._stager.uploads.stage_ahead() or stall.read_text())
            for truth in truths:
                send(others, 20 - rows)
                assert pool._await(others, stream).obs.get().tolist() == truth[rows:]
            assert pool.in_flight == [0]
        finally:
            stall.unlink()
        assert pool.recv().obs.get().tolist() == truths[0][:rows]


def test_small_columns_travel_as_one(embedded, simulated):
    cupy = simulated.cupy
    settings = {"device": simulated.device, "staging": "trainer", "masks": "both", "buffers": 1}
    with embedded.open("ConnectFour-v0", 64, workers=2, **settings) as pool:
        pool.reset()
        cupy.copies.clear()
        pool.step(np.zeros(64, int))
        assert cupy.copies == {cupy.TO_DEVICE: 1, cupy.WITHIN: 1}


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("num_envs, size", [(8, 1), (40, 6)])
def test_first_ready_batches_keep_each_envs_trajectory(embedded, rig, way, num_envs, size):
    def play(put, **settings):
        """What each env showed at each of its steps."""
        seen = [[] for _ in range(num_envs)]
        with embedded.open(COUNTDOWN, num_envs, batch_size=size, **settings) as pool:
            pool.async_reset(seed=0)
            while min(map(len, seen)) < 8:
                batch = fetched(pool.recv())
                finals = dict(zip(batch.ended.rows.tolist(), batch.ended.obs.tolist(), strict=True))
                for row, env in enumerate(batch.env_ids):
                    seen[env].append((batch.obs[row].tolist(), batch.reward[row], finals.get(row)))
                pool.send(batch.buffer, put(batch.obs.sum(1) % 3))
        return [steps[:8] for steps in seen]

    assert play(rig.put, device=rig.device, **way) == play(np.asarray, workers=0)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_actors_on_first_ready_batches_report_true_transitions(embedded, rig, way):
    def policy(batch):
        return rig.put(batch.obs.get().sum(1) % 3)

    seen = []
    with (
        embedded.open(COUNTDOWN, 10, batch_size=4, device=rig.device, **way) as pool,
        Actors(pool, policy, on_experience=seen.append) as actors,
    ):
        eventually(lambda: actors.steps > 100 or not actors.running, 90)
    assert sum(len(each.ended.rows) for each in seen)
    for each in map(fetched, seen):
        np.testing.assert_array_equal(each.obs[:, 0], each.env_ids)
        np.testing.assert_array_equal(each.action, each.obs.sum(1) % 3)
        np.testing.assert_array_equal(each.next_obs, np.add(each.obs, [0, 0, 1]))
        np.testing.assert_array_equal(each.reward, 10 * each.next_obs[:, 2] + each.action)


@pytest.mark.parametrize("copy", [False, True])
def test_without_workers_every_field_matches_a_host_pool(embedded, rig, copy):
    with (
        embedded.open("ConnectFour-v0", 23, workers=0, device=rig.device, copy=copy) as pool,
        embedded.open("ConnectFour-v0", 23, workers=0) as twin,
    ):
        assert pool.staging == "trainer"
        assert_same_batches(pool, twin, rig)


@pytest.mark.parametrize("buffers", [1, 3])
def test_large_and_small_columns_of_several_workers_match_a_host_pool(embedded, rig, buffers):
    settings = {"max_episode_steps": 2, "buffers": buffers}
    with (
        embedded.open("CartPole-v1", 30_001, workers=2, device=rig.device, **settings) as pool,
        embedded.open("CartPole-v1", 30_001, workers=0, **settings) as twin,
    ):
        for each in (pool, twin):
            each.reset(seed=0)
            each.step(actions := np.arange(30_001) % 2)
        assert plain(fetched(pool.step(rig.put(actions)))) == plain(twin.step(actions))


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_states_may_be_kept_on_the_device(embedded, rig, way):
    with (
        embedded.open("ConnectFour-v0", 6, device=rig.device, buffers=1, **way) as pool,
        embedded.open("ConnectFour-v0", 6, workers=0) as twin,
    ):
        for each in (pool, twin):
            each.reset(seed=0)
            each.step(np.arange(6))
        states, ids = pool.get_state(rig.put(np.array([5, 2]))), np.array([0, 3])
        np.testing.assert_array_equal(states, twin.get_state([5, 2]))
        batch = pool.set_state(rig.put(states), rig.put(ids))
        assert plain(fetched(batch)) == plain(twin.set_state(states, ids))
        assert plain(fetched(pool.step([1] * 6))) == plain(twin.step([1] * 6))
