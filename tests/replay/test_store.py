"""The shared store by itself: the tree, sampling, and writers that are killed."""

import math
import mmap
import os
import random
import signal
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from envserver._native.replay import Store
from envserver.protocol.replay_spec import Parameters
from envserver.replay.rows import segment_bytes
from envserver.replay.service.tally import Tally

pytestmark = pytest.mark.native


class Ring:
    """A store whose row is `words` copies of one int64."""

    def __init__(self, capacity, words=1, **parameters):
        self.capacity, self.words = capacity, words
        memory = mmap.mmap(-1, segment_bytes(capacity, 8 * words))
        parameters = Parameters(capacity=capacity, **parameters)
        self.store = Store(memory, parameters, [8 * words], 7, 20_000_000_000)
        self.store.begin([0] * 8)
        self.store.finish()

    @property
    def tally(self):
        return Tally(*self.store.counts())

    def add(self, values, errors=()):
        self.store.add(np.repeat(np.array(values, np.int64), self.words), np.array(errors, float))

    def update(self, ids, errors):
        return self.store.update(np.array(ids, np.int64), np.array(errors, float))

    def sample(self, k):
        out = np.zeros((2 + self.words) * k, np.int64)
        assert self.store.sample(k, 1, out, [0, 8 * k, 16 * k])
        return out[:k], out[k:].view(np.float32)[:k], out[2 * k :].reshape(k, self.words)

    def records(self):
        records = np.empty(self.capacity, [("priority", "f8"), ("row", "i8", (self.words,))])
        self.store.export(0, records.view(np.uint8))
        return records


errors = st.floats(-1e6, 1e6)
operations = st.one_of(
    st.tuples(st.just("add"), st.integers(1, 90)),
    st.tuples(st.just("add with errors"), st.lists(errors, min_size=1, max_size=90)),
    st.tuples(st.just("update"), st.lists(st.tuples(st.integers(0, 100), errors), max_size=300)),
)


@given(
    capacity=st.sampled_from([1, 2, 7, 8, 9, 64, 65]),
    alpha=st.sampled_from([0, 0.6, 1]),
    max_error=st.sampled_from([None, 0.5, 100]),
    script=st.lists(operations, min_size=5, max_size=20),
)
def test_it_acts_as_a_dict_of_priorities_does(capacity, alpha, max_error, script):
    ring = Ring(capacity, alpha=alpha, max_error=max_error, beta=0.3, beta_increment=0.1)
    model, written = {}, 0

    def priority(error):
        return min(abs(error) + 1e-7, max_error or math.inf) ** alpha

    for batches, (verb, argument) in enumerate([("add", 1), *script]):
        if verb == "update":
            pairs = [(max(0, written - 1 - age), error) for age, error in argument]
            dropped = ring.update([id for id, _ in pairs], [error for _, error in pairs])
            assert dropped == sum(id not in model for id, _ in pairs)
            model |= {id: priority(error) for id, error in pairs if id in model}
        else:
            highest = max(model.values(), default=min(1, max_error or 1) ** alpha)
            new = [highest] * argument if verb == "add" else [priority(e) for e in argument]
            ring.add(range(written, written + len(new)), () if verb == "add" else argument)
            model |= dict(enumerate(new, written))
            written += len(new)
            model = {id: p for id, p in model.items() if id >= written - capacity}
        ids, weights, rows = ring.sample(50)
        beta, lowest = min(1, 0.3 + 0.1 * batches), min(model[id] for id in ids)
        assert rows[:, 0].tolist() == ids.tolist()
        assert weights == pytest.approx([(model[id] / lowest) ** -beta for id in ids], rel=1e-6)
        assert ring.store.total() == pytest.approx(math.fsum(model.values()), rel=1e-14)
        assert ring.tally.size == len(model)


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_draws_follow_the_priorities(alpha):
    ring, errors = Ring(1000, alpha=alpha), np.random.default_rng(0).uniform(0.2, 5, 301)
    ring.add(range(301), errors)
    ids = [ring.sample(1)[0][0] for _ in range(30_000)]
    chances = (errors + 1e-7) ** alpha
    expected = chances / chances.sum() * len(ids)
    assert 0.001 < stats.chisquare(np.bincount(ids, minlength=301), expected).pvalue < 0.999


def test_each_draw_comes_from_its_own_slice():
    ring, errors = Ring(5000, alpha=1), np.random.default_rng(0).lognormal(0, 3, 5000)
    ring.add(range(5000), errors)
    stops = np.cumsum(errors + 1e-7)
    ids, bounds = ring.sample(777)[0], np.linspace(0, stops[-1], 778)
    assert (stops[ids] > bounds[:-1]).all()
    assert (stops[ids] - errors[ids] - 1e-7 < bounds[1:]).all()


def test_no_draw_finds_an_empty_row_however_wide_the_priorities():
    rng = np.random.default_rng(1)
    for size in range(1, 200):
        ring = Ring(4097, alpha=10, epsilon=1e-300)
        ring.add(range(1, size + 1), 10 ** rng.uniform(-20, 300 if size % 2 else 2, size))
        ids, weights, rows = ring.sample(2000)
        assert np.array_equal(rows[:, 0], ids + 1)
        assert ((weights >= 0) & (weights <= 1)).all()


def test_the_root_stays_exact_through_ten_million_updates():
    capacity, rng = 50_001, np.random.default_rng(2)
    ring, exact = Ring(capacity, alpha=1, epsilon=1e-300), np.ones(capacity)
    ring.add(range(capacity))
    for _ in range(100):
        ids, errors = rng.integers(capacity, size=100_000), 10 ** rng.uniform(-8, 8, 100_000)
        ring.update(ids, errors)
        exact[ids] = errors
    assert np.array_equal(ring.records()["priority"], exact)
    assert ring.store.total() == pytest.approx(math.fsum(exact), rel=1e-12)
    ring.update(range(capacity), [1e-8] * capacity)  # Any error left over would now be all of it.
    assert ring.store.total() == pytest.approx(capacity * 1e-8, rel=1e-12)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_hundred_killed_writers_tear_no_row():
    ring, rng = Ring(1009, words=128), random.Random(3)
    ring.add(range(1, 1010))

    def start_writer():
        if pid := os.fork():
            return pid
        try:
            batches = [np.repeat(os.getpid() * 10**6 + np.arange(300) + i, 128) for i in (0, 500)]
            for _ in range(100_000):
                for batch in batches:
                    ring.store.add(batch, b"")
        finally:
            os._exit(1)

    def kill(pid):
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL

    for _ in range(50):
        writers, before = [start_writer(), start_writer()], ring.tally.written
        while ring.tally.written < before + 3000:
            time.sleep(0.0005)
        for pid in writers:
            time.sleep(rng.uniform(0, 0.001))
            kill(pid)
        records = ring.records()
        live = records[records["priority"] > 0]
        assert (live["row"] == live["row"][:, :1]).all()
        assert ring.tally.size == len(live) == ring.store.total()
        assert set(ring.sample(2000)[2][:, 0]) <= set(live["row"][:, 0])
    assert ring.tally.repairs >= 10  # So the kills did fall while the lock was held.
    ring.add(range(300))
    assert ring.tally.size == 1009
