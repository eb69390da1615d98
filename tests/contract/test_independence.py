"""Envs that need not wait for each other: independent buffers, and first-ready batches."""

import os
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envserver import Actors, CallOrderError, InvalidRequest, StepTimeout, WorkerCrashed
from tests.contract.test_stepping import Model, check_step
from tests.support import (
    FINE,
    HANG,
    SEGFAULT,
    eventually,
    needs_one_server,
    needs_workers,
)

pytestmark = pytest.mark.native


@needs_workers
def test_a_buffer_does_not_wait_for_one_on_another_worker(client):
    with client.open("faulty", 2, workers=2, label="apart") as pool:
        pool.reset()
        pids = [
            w["pid"]
            for p in client.status()["pools"]
            if p["label"] == "apart"
            for w in p["workers"]
        ]
        os.kill(pids[0], signal.SIGSTOP)
        try:
            pool.send(0, [FINE])
            for step in range(1, 100):  # More than a ring holds.
                pool.send(1, [FINE])
                assert pool.recv(1).obs[0, 0] == step
        finally:
            os.kill(pids[0], signal.SIGCONT)
        assert pool.recv(0).obs[0, 0] == 1


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@settings(max_examples=4)
@given(
    sizes=st.sampled_from([(1, 1), (5, 2), (8, 2), (12, 9), (70, 1), (256, 64)]),
    workers=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_first_ready_batches_keep_each_envs_trajectory(client, mode, sizes, workers, seed):
    (num_envs, size), rng = sizes, np.random.default_rng(seed)
    models = [Model(index, mode, 0) for index in range(num_envs)]
    sent, steps, held = np.full(num_envs, -1), np.zeros(num_envs, int), []
    layout = {"batch_size": size, "workers": workers, "options": {"period": 5}}
    with client.open("countdown", num_envs, autoreset=mode, **layout) as pool:
        pool.async_reset()
        while steps.min() < 6 or held:  # So no env starves.
            held.append(batch := pool.recv())
            ids = batch.env_ids
            assert len(ids) == size and (np.diff(ids) > 0).all()
            stepped = sent[ids] >= 0
            for index in ids[~stepped]:
                models[index].reset()
            if stepped.all():
                check_step(batch, [models[i] for i in ids], sent[ids])
            else:
                for index in ids[stepped]:
                    models[index].step(sent[index])
                assert batch.obs.tolist() == [models[i].obs for i in ids]
            steps[ids] += 1
            if (len(held) + 1) * size <= num_envs and rng.random() < 0.3:
                continue  # Hold it while another comes.
            while held:
                batch = held.pop()
                sent[batch.env_ids] = rng.integers(3, size=size)
                pool.send(batch.buffer, sent[batch.env_ids])
        drained = np.concatenate([batch.env_ids for batch in pool.drain()])
        assert sorted(drained) == list(range(num_envs)) and not pool.in_flight
        assert pool.step(np.zeros(num_envs, int)).env_ids.tolist() == list(range(num_envs))


@needs_workers
@pytest.mark.parametrize("fault, error", [(HANG, StepTimeout), (SEGFAULT, WorkerCrashed)])
def test_busy_envs_hide_no_stuck_or_dead_one(client, fault, error):
    with client.open("faulty", 2, workers=2, batch_size=1, step_timeout=1) as pool:
        pool.reset()
        pool.send(None, [fault, FINE])

        def play():
            batch = pool.recv()
            assert batch.env_ids.tolist() == [1]
            pool.send(batch.buffer, [FINE])

        with pytest.raises(error, match="envs 0 of"):
            eventually(play)
        assert pool.reset().obs[:, 0].tolist() == [0, 0]


def test_a_batch_is_sent_once_and_recv_names_no_buffer(client):
    with client.open("countdown", 4, batch_size=2) as pool:
        pool.async_reset()
        with pytest.raises(InvalidRequest, match="chooses the envs"):
            pool.recv(0)
        batch = pool.recv()
        with pytest.raises(InvalidRequest, match=f"action 7 for env {batch.env_ids[1]}"):
            pool.send(batch.buffer, [0, 7])
        pool.send(batch.buffer, [0, 0])
        with pytest.raises(CallOrderError, match="once"):
            pool.send(batch.buffer, [0, 0])
    with pytest.raises(InvalidRequest, match="batch_size must be at most 4"):
        client.open("countdown", 4, batch_size=5)
    with pytest.raises(InvalidRequest, match="shares a larger factor"):
        client.open("countdown", 5000, batch_size=2499)


def test_python_infos_land_in_their_own_rows(client):
    with client.open("gym:Taxi-v4", 6, batch_size=2, workers=2) as pool:
        pool.async_reset(seed=0)
        held = [pool.recv() for _ in range(3)]
        pool.send(
            None,
            np.concatenate([b.mask.argmax(1) for b in held])[
                np.argsort(np.concatenate([b.env_ids for b in held]))
            ],
        )
        for _ in range(60):
            batch = pool.recv()
            np.testing.assert_array_equal(batch.info["action_mask"], batch.mask)
            pool.send(batch.buffer, batch.mask.argmax(1))


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_actors_pair_each_envs_decision_with_its_own_result(client, mode):
    seen = []
    with client.open("countdown", 10, batch_size=4, workers=2, autoreset=mode) as pool:
        with Actors(pool, lambda batch: batch.obs.sum(1) % 3, on_experience=seen.append) as actors:
            eventually(lambda: actors.steps > 300)
        assert sum(len(each.env_ids) for each in seen) == actors.steps
    for each in seen:
        np.testing.assert_array_equal(each.obs[:, 0], each.env_ids)
        np.testing.assert_array_equal(each.action, each.obs.sum(1) % 3)
        np.testing.assert_array_equal(each.next_obs, np.add(each.obs, [0, 0, 1]))
        np.testing.assert_array_equal(each.reward, 10 * each.next_obs[:, 2] + each.action)


@needs_one_server
def test_first_ready_batches_feed_a_replay_true_transitions(client):
    replay = client.create_replay("first-ready", 1000)
    with client.open("countdown", 10, batch_size=4, workers=2, replay=replay) as pool:
        pool.async_reset()
        for _ in range(30):
            batch = pool.recv()
            pool.send(batch.buffer, batch.obs.sum(1) % 3)
        pool.drain()
    sample = replay.sample(100)
    assert len(replay) == 120
    np.testing.assert_array_equal(sample.next_obs, np.add(sample.obs, [0, 0, 1]))
    np.testing.assert_array_equal(sample.action, sample.obs.sum(1) % 3)
    replay.delete()


@needs_workers
def test_a_slow_reset_holds_up_no_other_buffer(client):
    with client.open("faulty", 2, workers=2, batch_size=1, label="late") as pool:
        pools = [each for each in client.status()["pools"] if each["label"] == "late"]
        os.kill(stopped := pools[0]["workers"][0]["pid"], signal.SIGSTOP)
        try:
            pool.async_reset()
            for step in range(20):
                batch = pool.recv()
                assert (batch.env_ids.tolist(), batch.obs[0, 0]) == ([1], step)
                pool.send(batch.buffer, [FINE])
        finally:
            os.kill(stopped, signal.SIGCONT)
        assert sorted(batch.obs[0, 0] for batch in pool.drain()) == [0, 20]
