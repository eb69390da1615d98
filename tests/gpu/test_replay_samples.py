"""A replay's samples on a device, against those of a twin with the same seed on the host."""

import itertools
import threading

import numpy as np
import pytest
from msgspec import structs

from envserver import InvalidRequest, NotEnoughRows
from tests.gpu.rigs import checksum, fetched
from tests.replay_oracle import Journal, replay_maker
from tests.support import eventually, fixture_env, plain


@pytest.fixture
def twins(embedded):
    def make(env, **options):
        replays = [make_replay(200, n_step=2, seed=0) for _ in range(2)]
        for replay in replays:
            pool = embedded.open(fixture_env(env), 4, workers=0, options=options, replay=replay)
            Journal(pool, 2, 0.99, extras=True).play(20).close()
        return replays

    with replay_maker(embedded) as make_replay:
        yield make


@pytest.mark.parametrize(("env", "options"), [("melee", {}), ("film", {"side": 9})])
def test_every_field_arrives_and_errors_come_back(rig, twins, env, options):
    ours, twin = twins(env, **options)
    for draw in (
        lambda replay, **place: replay.sample(9, future=True, **place),
        lambda replay, **place: replay.sample_sequences(9, 4, **place),
    ):
        sample, truth = draw(ours, device=rig.device), draw(twin, device="cpu")
        fields = structs.asdict(sample)
        assert isinstance(fields.pop("ids"), np.ndarray)
        assert not any(isinstance(each, np.ndarray) for each in fields.values())
        assert isinstance(sample.extras["hidden"], rig.cupy.ndarray)
        assert plain(fetched(sample)) == plain(truth)
        errors = np.arange(9, dtype=np.float32)
        ours.update(sample.ids, rig.put_late(errors, rig.stream()))
        twin.update(truth.ids, errors)


@pytest.mark.parametrize("named", [False, True], ids=["any stream", "named stream"])
def test_slow_kernels_read_the_right_prefetched_samples(rig, twins, named):
    (ours, twin), count, stream = twins("film", side=9), 60, rig.stream()
    results = rig.results(count)
    samples = ours.prefetch(16, device=rig.device, stream=stream if named else None)
    for index, sample in enumerate(itertools.islice(samples, count)):
        rig.checksum_late([sample.obs, sample.next_obs, sample.reward], stream, results, index)
    samples.close()
    truths = (twin.sample(16) for _ in range(count))
    expected = [checksum([each.obs, each.next_obs, each.reward]) for each in truths]
    assert rig.collect(results) == expected


def test_a_pool_on_a_device_takes_extras_from_it(embedded, rig):
    with replay_maker(embedded) as make_replay:
        replay, hidden = make_replay(), np.arange(8, dtype=np.float32).reshape(4, 2)
        settings = {"device": rig.device, "staging": "trainer", "replay": replay}
        with embedded.open(fixture_env("countdown"), 4, workers=0, **settings) as pool:
            pool.reset()
            pool.step([0] * 4, extras={"hidden": rig.put_late(hidden, rig.stream())})
        assert np.array_equal(replay.sample(4).extras["hidden"], hidden)


def test_the_next_sample_is_drawn_while_this_one_is_in_use(embedded, twins):
    def sampled():
        return {each["name"]: each["sampled"] for each in embedded.status()["replays"]}[ours.name]

    ours, twin = twins("melee")
    samples = ours.prefetch(5, 3, min_size=10)
    for turn in (1, 2):
        assert plain(next(samples)) == plain(twin.sample_sequences(5, 3))
        eventually(lambda turn=turn: sampled() == 5 * (turn + 1))
    samples.close()
    assert not any("prefetch" in each.name for each in threading.enumerate())
    with pytest.raises(NotEnoughRows):
        next(ours.prefetch(5, min_size=200, timeout=0))
    with pytest.raises(InvalidRequest, match="future"):
        ours.prefetch(5, 3, future=True)
