"""No batch is torn, stale or overwritten early, and each wait is needed for that."""

import functools

import numpy as np
import pytest

from envserver import InvalidRequest
from tests.gpu.rigs import checksum, device_fields
from tests.support import fixture_env

MIRROR = fixture_env("mirror")
STAGINGS = ["copier", "trainer"]


def play(pool, count, look, told=lambda index: {}):
    """Show `look` each batch of one fixed run, and drop it.

    The actions come from the host, or the wait for them would hide a missing wait for the kernels.
    """
    rng, shape = np.random.default_rng(0), pool.action_space.shape
    pool.async_reset(seed=0)
    for index in range(count):
        batch = pool.recv(**told(index))
        look(index, device_fields(batch))
        buffer, rows = batch.buffer, len(batch.env_ids)
        del batch
        if index % 50 == 49:
            pool.async_reset(seed=index)
        else:
            pool.send(buffer, rng.integers(3, size=(rows, *shape)), **told(index))


@functools.cache
def host_checksums(client, env, num_envs, count):
    checksums = []
    with client.open(env, num_envs, workers=1) as pool:
        play(pool, count, lambda _, arrays: checksums.append(checksum(arrays)))
    return checksums


def wrong_batches(client, rig, count, env=MIRROR, num_envs=70, named=False, **settings):
    """How many checksums, taken by slow kernels, differ from those of a pool on the host."""
    results, two = rig.results(count), [rig.stream(), rig.stream()]
    streams = [two[each] for each in np.random.default_rng(1).integers(2, size=count)]

    def look(index, arrays):
        rig.checksum_late(arrays, streams[index], results, index)

    with client.open(env, num_envs, workers=2, device=rig.device, **settings) as pool:
        play(pool, count, look, lambda index: {"stream": streams[index]} if named else {})
        found = rig.collect(results)
    expected = host_checksums(client, env, num_envs, count)
    return sum(a != b for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("named", [False, True], ids=["any stream", "named stream"])
@pytest.mark.parametrize("copy", [False, True], ids=["views", "copies"])
@pytest.mark.parametrize("staging", STAGINGS)
def test_slow_kernels_read_the_right_batches(embedded, rig, staging, copy, named):
    count = 1000 if rig.real else 200
    assert wrong_batches(embedded, rig, count, named=named, staging=staging, copy=copy) == 0


@pytest.mark.parametrize("staging", STAGINGS)
def test_long_copies_are_whole(embedded, rig, staging):
    count, num_envs = (300, 128) if rig.real else (60, 8)
    settings = {"staging": staging, "copy": False}
    assert wrong_batches(embedded, rig, count, "Catch-v0", num_envs, **settings) == 0


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("copy", [False, True], ids=["views", "copies"])
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("simulated", marks=pytest.mark.slow),
        pytest.param("real", marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_a_hundred_thousand_batches(embedded, request, kind, copy):
    assert wrong_batches(embedded, request.getfixturevalue(kind), 100_000, copy=copy) == 0


@pytest.mark.parametrize(
    "function, settings",
    [
        ("has_landed", {"staging": "copier", "copy": False}),
        ("finish", {"staging": "trainer", "copy": False}),
        ("release", {"staging": "copier", "copy": False}),
        ("release", {"staging": "copier", "copy": False, "named": True}),
        ("release", {"staging": "trainer", "copy": False}),
        ("_behind_readers", {"staging": "trainer", "copy": True}),
        ("copies", {"staging": "trainer", "copy": True}),
    ],
    ids=str,
)
def test_removing_a_wait_gives_wrong_batches(embedded, simulated, monkeypatch, function, settings):
    monkeypatch.setenv("SIMULATED_NO_WAIT_IN", function)
    assert wrong_batches(embedded, simulated, 100, **settings) > 0


def step_with_late_actions(client, rig, named):
    with client.open(
        fixture_env("countdown"), 5, device=rig.device, staging="trainer", options={"period": 1}
    ) as pool:
        pool.reset()
        rng, stream = np.random.default_rng(0), rig.stream()
        for actions in rng.integers(3, size=(30, 5)):
            batch = pool.step(rig.put_late(actions, stream), stream=stream if named else None)
            assert batch.reward.get().tolist() == (10 + actions).tolist()


@pytest.mark.parametrize("named", [False, True])
def test_actions_are_read_once_their_kernel_has_run(embedded, rig, named):
    step_with_late_actions(embedded, rig, named)


def test_removing_the_wait_for_actions_gives_stale_ones(embedded, simulated, monkeypatch):
    monkeypatch.setenv("SIMULATED_NO_WAIT_IN", "fetch")
    with pytest.raises(InvalidRequest, match="action 99"):
        step_with_late_actions(embedded, simulated, named=False)


def test_a_view_received_for_one_stream_and_sent_from_another_waits_for_both(embedded, rig):
    with embedded.open("CartPole-v1", 8, buffers=1, device=rig.device, copy=False) as pool:
        pool.reset(seed=0)
        reader, writer, results, expected = rig.stream(), rig.stream(), rig.results(40), []
        for index in range(40):
            pool.send(0, [index % 2] * 8, stream=writer)
            batch = pool.recv(stream=reader)
            expected.append(checksum([batch.obs.get()]))
            rig.checksum_late([batch.obs], reader, results, index)
        assert rig.collect(results) == expected
