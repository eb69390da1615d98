"""A replay, as a client on any transport sees it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import envserver
from envserver import CallOrderError, InvalidRequest, NotEnoughRows, OutOfCapacity
from tests.replay_oracle import (
    Journal,
    add_numbered,
    numbers_of,
    replay_maker,
    rows_of,
    status_of,
    stored,
    stored_sequences,
)
from tests.support import needs_a_shared_server, needs_one_server

pytestmark = [pytest.mark.native, needs_one_server]


@pytest.fixture
def make_replay(client):
    with replay_maker(client) as make:
        yield make


@needs_a_shared_server
def test_two_clients_write_at_once_and_a_third_reads(make_replay, where):
    replay, together = make_replay(n_step=3), threading.Barrier(2)

    def act(seed):
        with envserver.connect(**where) as client:
            pool = client.open("melee", 40, workers=1 + seed, replay=replay.name)
            together.wait(60)
            return Journal(pool, 3, 0.99, seed).play(50).close()

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(act, [0, 1])
    assert stored(replay) == first + second

    sample, copy = replay.sample(len(replay)), make_replay()
    fields = sample.obs, sample.action, sample.reward, sample.next_obs, sample.discount
    copy.add(*fields, sample.next_mask, player=sample.player)
    assert rows_of(copy.sample(len(copy))) == rows_of(sample)
    sample.obs["view"][:] = sample.weights[:] = 0  # The arrays are the caller's.


def test_frames_sequences_extras_and_futures(client, make_replay):
    replay, options = make_replay(1000, n_step=2), {"side": 9, "glitches": 0.2}
    journal = Journal(client.open("film", 5, options=options, replay=replay), 2, 0.99, extras=True)
    assert journal.play(20).close() == stored(replay)
    assert journal.sequences(4) == stored_sequences(replay, 4)
    sample = replay.sample(20_000, future=True)  # Enough for its memory to be used again.
    later = {
        (step.view.obs[2], view.obs[2])
        for chain in journal.chains
        for i, step in enumerate(chain.steps)
        for view in chain.views[i + 1 :]
    }
    kept = sample.future_obs[5:]
    expected, pairs = kept.copy(), zip(sample.obs, sample.future_obs, strict=True)
    assert {(obs.tobytes(), future.tobytes()) for obs, future in pairs} == later
    del sample, pairs
    for _ in range(3):
        replay.sample(20_000, future=True).future_obs[:] = 0
    assert np.array_equal(kept, expected)


@pytest.mark.parametrize("batch_size", [None, 4])
def test_actors_pass_on_the_extras_of_buffers_in_flight(client, make_replay, batch_size):
    def policy(batch):
        return batch.obs[:, 2] % 3, {"seen": batch.obs * 2, "env": batch.env_ids}

    replay = make_replay(n_step=2)
    with client.open("countdown", 12, batch_size=batch_size, replay=replay) as pool:
        with envserver.Actors(pool, policy):
            replay.sample(1, min_size=300)
        envserver.evaluate(pool, policy, 1)
    sample = replay.sample(len(replay))
    assert np.array_equal(sample.extras["seen"], sample.obs * 2)
    assert np.array_equal(sample.extras["env"], sample.obs[:, 0])
    assert np.array_equal(sample.action, sample.obs[:, 2] % 3)


def test_priorities_weights_and_stale_updates(client, make_replay):
    replay = make_replay(4, alpha=1, beta=0.5, beta_increment=0.5, epsilon=1e-12)
    add_numbered(replay, 0, 4, errors=[1, -4, 4, 7])
    sample = replay.sample(16)
    assert np.bincount(numbers_of(sample)).tolist() == [1, 4, 4, 7]
    assert sample.weights[:2] == pytest.approx([1, 0.5])
    first = sample.ids[0]
    add_numbered(replay, 4, 1)
    assert replay.update(first + np.array([0, 1, 1]), [100, 50, 2]) == 1
    for errors in ([3, np.nan], [np.inf, 3], [3]):
        with pytest.raises(InvalidRequest, match="errors must"):
            replay.update([first + 1, first + 2], errors)
    for ids in ([first + 1, first + 5], [first + 1, first - 1], [first + 1, -1], [1.0, 2.0]):
        with pytest.raises(InvalidRequest, match="ids must"):
            replay.update(ids, [3, 3])
    sample = replay.sample(20)
    assert np.bincount(numbers_of(sample)).tolist() == [0, 2, 4, 7, 7]
    assert sample.weights == pytest.approx(2 / np.array([0, 2, 4, 7, 7])[sample.ids - first])
    expected = {"size": 4, "added": 5, "sampled": 36, "updated": 2, "dropped_updates": 1, "beta": 1}
    assert expected.items() <= status_of(client, replay.name).items()


def test_one_error_of_zero_leaves_the_other_weights_alone(make_replay):
    add_numbered(replay := make_replay(beta=1, seed=0), 0, 1000)
    replay.update(replay.sample(1).ids, [0.0])
    assert replay.sample(64).weights.tolist() == [1] * 64


def test_the_ids_of_another_replay_are_refused(make_replay):
    replays = [make_replay(seed=seed) for seed in (0, 1)]
    for replay in replays:
        add_numbered(replay, 0, 10)
    for ours, theirs in (replays, replays[::-1]):
        with pytest.raises(InvalidRequest, match="this replay's samples"):
            ours.update(theirs.sample(5).ids, np.ones(5))


def test_a_seed_repeats_the_samples(make_replay):
    def draws(seed):
        add_numbered(replay := make_replay(seed=seed), 0, 5000)
        return [replay.sample(8).ids.tolist() for _ in range(2)]

    first = draws(2**64 - 1)
    assert first == draws(2**64 - 1) != draws(None)
    assert first[0] != first[1]


def test_an_empty_replay_waits_or_raises_as_asked(make_replay):
    replay = make_replay(100)
    assert replay
    assert len(replay) == replay.len() == 0
    for keywords in ({}, {"timeout": 0}, {"min_size": 3, "timeout": 0.05}):
        with pytest.raises(NotEnoughRows, match="has 0 rows"):
            replay.sample(1, **keywords)
    with pytest.raises(InvalidRequest, match="never"):
        replay.sample(1, min_size=101)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(replay.sample, 10, min_size=10)
        add_numbered(replay, 0, 9)
        time.sleep(0.1)
        assert not waiting.done()
        add_numbered(replay, 9, 1)
        assert numbers_of(waiting.result(30)).tolist() == list(range(10))


def test_more_rows_than_one_message_carries(make_replay):
    replay, count = make_replay(600_000, alpha=1), 600_000
    add_numbered(replay, 0, count, errors=np.full(count, 3))
    assert np.array_equal(numbers_of(sample := replay.sample(count)), np.arange(count))
    assert replay.update(sample.ids, np.arange(count) == count - 1) == 0
    assert np.median(numbers_of(replay.sample(9))) == count - 1


def test_names_parameters_and_deletion(client, make_replay, transport):
    replay = make_replay(10, n_step=2)
    name = replay.name
    assert client.create_replay(name, 10, 2, exist_ok=True).uid == client.replay(name).uid
    with pytest.raises(InvalidRequest, match="exists already"):
        client.create_replay(name, 10, 2)
    with pytest.raises(InvalidRequest, match="n_step=2, not 3"):
        client.create_replay(name, 10, 3, exist_ok=True)
    with pytest.raises(InvalidRequest, match=f"did you mean '{name}'"):
        client.open("CartPole-v1", replay=name[1:])
    with pytest.raises(OutOfCapacity, match=r"needs .* \(26,285,7[\d,]+ bytes\)"):
        make_replay(10**12)

    with client.open("CartPole-v1", replay=replay), pytest.raises(CallOrderError, match="close"):
        replay.delete()
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(replay.sample, 1, min_size=1)
        client.replay(name).delete()
        with pytest.raises(InvalidRequest, match="deleted"):
            waiting.result(30)
    namesake = client.create_replay(name, 5)
    for call in (replay.len, replay.save, lambda: client.open("CartPole-v1", replay=replay)):
        with pytest.raises(InvalidRequest, match="deleted"):
            call()
    replay.delete()
    assert client.replay(name).uid == namesake.uid
    if transport != "in_process":  # That server has no state directory.
        namesake.save()
    namesake.delete()
    assert not status_of(client, name)


def test_a_graph_is_stored_once_and_batched(client, make_replay):
    replay = make_replay(n_step=5, gamma=1)
    with client.open("MinVertexCover-v0", 8, options={"num_graphs": 5}, replay=replay) as pool:
        Journal(pool, 5, 1).play(30)
        edges = pool.get("graphs")
    with pytest.raises(InvalidRequest, match="graphs differ"):
        client.open("MinVertexCover-v0", options={"graph_seed": 1, "num_graphs": 5}, replay=replay)
    sample = replay.sample(20)
    batch = envserver.GraphSet(client.replay(replay.name).get("graphs")).batch(sample.next_obs)
    pairs, start = [], 0
    for row, graph in enumerate(sample.next_obs["graph"]):
        size = edges[graph].max() + 1
        assert batch.offsets[row : row + 2].tolist() == [start, start + size]
        assert batch.nodes[batch.rows == row].tolist() == list(range(size))
        assert np.array_equal(
            batch.picked[batch.rows == row], sample.next_obs["picked"][row, :size]
        )
        pairs += [(a + start, b + start) for a, b in [*edges[graph], *edges[graph][:, ::-1]]]
        start += size
    assert sorted(zip(*batch.edge_index, strict=True)) == sorted(pairs)
    uncovered = batch.edge_index[:, ~batch.picked[batch.edge_index].any(axis=0)]
    legal = np.flatnonzero(sample.next_mask[batch.rows, batch.nodes])
    assert set(uncovered.flat) == set(legal)
