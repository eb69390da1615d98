"""The shared store by itself: the tree, the frame log, sampling, and writers that are killed."""

import itertools
import math
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.replay.ring import Ring, fork, kill_child

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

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
    log=st.sampled_from([None, 6, 20]),
    script=st.lists(operations, min_size=5, max_size=20),
)
def test_it_acts_as_a_dict_of_priorities_does(capacity, alpha, max_error, log, script):
    parameters = {"alpha": alpha, "max_error": max_error, "beta": 0.3, "beta_increment": 0.1}
    ring = Ring(capacity, 5 if log else 1, log, **parameters)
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
        assert rows.tolist() == ids.tolist()
        assert weights == pytest.approx([(model[id] / lowest) ** -beta for id in ids], rel=1e-6)
        assert ring.store.total() == pytest.approx(math.fsum(model.values()), rel=1e-14)
        assert ring.stats.size == len(model)


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_draws_follow_the_priorities(alpha):
    ring, errors = Ring(1000, alpha=alpha), np.random.default_rng(0).uniform(0.2, 5, 301)
    ring.add(range(301), errors)
    ids = [ring.sample(1).ids[0] for _ in range(10_000)]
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
        assert np.array_equal(rows, ids + 1)
        assert ((weights >= 0) & (weights <= 1)).all()


def test_the_root_stays_exact_through_ten_million_updates():
    capacity, rng = 50_001, np.random.default_rng(2)
    ring, exact = Ring(capacity, alpha=1, epsilon=1e-300), np.ones(capacity)
    ring.add(range(capacity))
    for _ in range(100):
        ids, errors = rng.integers(capacity, size=100_000), 10 ** rng.uniform(-8, 8, 100_000)
        ring.update(ids, errors)
        exact[ids] = errors
    assert np.array_equal(ring.priorities(), exact)
    assert ring.store.total() == pytest.approx(math.fsum(exact), rel=1e-12)
    ring.update(range(capacity), [1e-8] * capacity)  # Any error left over would now be all of it.
    assert ring.store.total() == pytest.approx(capacity * 1e-8, rel=1e-12)


def test_a_log_that_cannot_grow_drops_the_oldest_rows_early():
    ring = Ring(1000, words=8, log=100, grows=False)  # Room for 400 frames.
    for first in range(0, 5000, 50):
        ring.add(range(first, first + 50))
        size, written = ring.stats.size, first + 50
        assert min(written, 100) <= size <= 400
        assert sorted(ring.sample(size).numbers) == list(range(written - size, written))
    assert ring.stats.evicted == 5000 - size
    assert ring.update([0, 4999 - size, 5000 - size], [1, 1, 1]) == 2


@pytest.mark.parametrize(("words", "log"), [(1, None), (128, 400)])
def test_fifty_killed_writers_tear_no_row(words, log):
    ring, rng = Ring(1009, words, log), random.Random(3)
    ring.add(range(1009))

    def write():
        batches = [ring.prepare(os.getpid() * 10**6 + np.arange(300) * i) for i in (1, 9)]
        for batch in itertools.cycle(batches):
            ring.store.add(*batch, b"", 0, 0)

    for _ in range(25):
        before, writers = ring.stats.written, [fork(write), fork(write)]
        while ring.peek().written < before + 1200:
            time.sleep(0.0005)
        for pid in writers:
            time.sleep(rng.uniform(0, 0.001))
            kill_child(pid)
        size = ring.stats.size
        assert size == ring.store.total() == len(set(ring.sample(size).ids))
    assert ring.stats.repairs >= 5  # So the kills did fall while the lock was held.
    ring.add(range(1009))
    assert ring.stats.size == 1009


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_children_copy_large_samples_at_once():
    """Their sizes are on both sides of those at which helpers join, and stores pass the cache."""
    (ring := Ring(300, words=441)).add(range(300))

    def sample():
        for count in (1, 17, 20, 33, 90, 301) * 3:
            ring.sample(count)

    ring.sample(100)
    child = fork(lambda: sample() or os._exit(0))
    with ThreadPoolExecutor(3) as threads:
        for each in [threads.submit(sample) for _ in range(3)]:
            each.result()
    assert os.waitpid(child, 0)[1] == 0


def test_a_program_ends_cleanly_while_a_daemon_thread_is_in_native_code():
    program = """
import sys, threading, time
from tests.replay.ring import Ring

class SlowToEnd:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

def count(store):
    while True:
        store.counts()

threading.Thread(target=count, args=(Ring(8).store,), daemon=True).start()
sys.slow = SlowToEnd()
time.sleep(0.01)
"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert ended.returncode == 0


def test_no_sample_reads_a_frame_that_a_writer_overtakes():
    """The copy of a sample's frames takes far longer than a lap of the log."""
    ring = Ring(8, words=64, log=100)
    ring.add([0])

    def write():
        for batch in itertools.cycle([ring.prepare(range(n, n + 40)) for n in range(0, 4000, 40)]):
            ring.store.add(*batch, b"", 0, 0)
            time.sleep(0.0001)

    writer, samples, deadline = fork(write), 0, time.monotonic() + 20
    try:
        while samples < 30 or (ring.stats.written < 10_000 and time.monotonic() < deadline):
            ring.sample(2000)
            samples += 1
    finally:
        kill_child(writer)
    assert (ring.stats.batches, ring.stats.sampled) == (samples, 2000 * samples)


def test_an_add_that_is_killed_and_sent_again_stores_each_row_once():
    ring, count = Ring(500_000), 50_000
    for token in range(10):
        rows = ring.prepare(range(token * count, (token + 1) * count))

        def write(rows=rows, token=token):
            ring.store.add(*rows, b"", 9, token)
            time.sleep(60)

        pid = fork(write)
        while ring.peek().written == token * count:
            time.sleep(0.00001)
        kill_child(pid)
        for late in (0, 0, 1):  # The last is an earlier add that was held up.
            ring.store.add(*rows, b"", 9, token - late)
    assert np.array_equal(ring.sample(500_000).numbers, np.arange(500_000))
