"""Saves of a store by itself: what they write, and what a kill or a power cut leaves."""

import contextlib
import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envserver.replay.service import loading, saving
from tests.replay.ring import Ring, fork, kill_child

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Saves go in many small blocks, and skip the wait for the disk, which no kill can undo."""
    monkeypatch.setattr(saving, "_BLOCK_BYTES", 2000)
    monkeypatch.setattr(saving, "_KEEP_NS", 60 * 10**9)
    monkeypatch.setattr(os, "fdatasync", lambda _: None)
    return tmp_path / "r.replay"


def save(ring, path):
    saving.save(path, ring.contents, ring.store)


def load(path, capacity, words, log):
    ring = Ring(capacity, words, log, begin=False)
    loading.restore(path, ring.store, False)
    return ring


def contents_of(ring):
    """Its counts, priorities and rows. Reading the rows uses up the priorities."""
    stats, priorities = ring.stats, ring.priorities().tolist()
    ring.update(range(stats.oldest, stats.written), np.ones(stats.size))
    drawn = ring.sample(stats.size)
    return stats.oldest, stats.written, priorities, drawn.numbers[drawn.ids.argsort()].tolist()


@given(
    shape=st.sampled_from([(1, 5, 6), (50, 1, None), (50, 5, 6), (300, 5, 60)]),
    script=st.lists(
        st.tuples(st.integers(1, 120), st.sampled_from([1, 9]), st.booleans()), max_size=8
    ),
)
def test_any_history_of_saves_and_restarts_restores_the_last(path, shape, script):
    ring, rng = Ring(*shape), np.random.default_rng(0)
    for count, apart, restarts in script:  # Rows that are nine apart share no frames.
        written = ring.stats.written
        ring.add(np.arange(written, written + count) * apart, rng.random(count))
        ring.update(ring.sample(5).ids, rng.random(5))
        save(ring, path)
        loaded = load(path, *shape)
        assert contents_of(loaded) == contents_of(ring)
        ring = loaded if restarts else ring


def test_a_save_writes_only_what_is_new_and_the_file_stays_small(tmp_path):
    def written_by_a_save():
        before = psutil.Process().io_counters().write_chars
        save(ring, path)
        return psutil.Process().io_counters().write_chars - before

    path, shape = tmp_path / "r.replay", (4000, 882, None)  # Atari's frames, 28 MB of them.
    (ring := Ring(*shape)).add(range(4000))
    assert 28e6 < written_by_a_save() < 31e6
    for first in range(4000, 10_000, 400):
        if first == 6000:
            ring = load(path, *shape)
        ring.add(range(first, first + 400))
        ring.update(ring.sample(32).ids, np.arange(32))
        assert written_by_a_save() < 3.2e6
        assert path.stat().st_size < 42e6
    assert written_by_a_save() < 10_000
    assert contents_of(load(path, *shape)) == contents_of(ring)


@pytest.mark.parametrize("words", [1, 16])
def test_a_slow_writer_adds_no_page_with_each_save(tmp_path, monkeypatch, words):
    monkeypatch.setattr(os, "fdatasync", lambda _: None)
    path, ring = tmp_path / "r.replay", Ring(10_000, words)
    for number in range(200):
        ring.add([number])
        save(ring, path)
    assert path.stat().st_size < 200_000
    assert contents_of(load(path, 10_000, words, None)) == contents_of(ring)


def before_each_write(monkeypatch, work):
    """A save calls `work` with the number of each of its writes."""
    writes, pwrite = itertools.count(), os.pwrite

    def write(*arguments):
        work(next(writes))
        return pwrite(*arguments)

    monkeypatch.setattr(os, "pwrite", write)


RINGS = {"rows": (100, 1, None), "frames": (100, 5, 20), "frames that cannot grow": (999, 5, 20)}


@pytest.mark.parametrize("name", RINGS)
def test_a_save_is_full_though_a_writer_would_go_round_the_ring_at_each_write(
    path, monkeypatch, name
):
    ring, saved = Ring(*RINGS[name], grows=name != "frames that cannot grow"), []
    ring.add(range(1000))

    def write():
        while not saved:
            with contextlib.suppress(BlockingIOError):
                ring.add([ring.stats.written])

    def let_it_run(_):
        """For three laps, or until it stands still. Any other timing must pass too."""
        last, goal = None, ring.stats.written + 300
        while last != (last := ring.stats.written) and last < goal:
            time.sleep(0.002)

    before_each_write(monkeypatch, let_it_run)
    with ThreadPoolExecutor(1) as threads:
        writing = threads.submit(write)
        try:
            for _ in range(3):
                before = ring.stats.written
                save(ring, path)
                oldest, written, _, numbers = contents_of(load(path, *RINGS[name]))
                assert numbers == list(range(oldest, written))
                assert written >= before
                assert len(numbers) >= 100  # The log that cannot grow has 118 to 124.
        finally:
            saved.append(True)
    writing.result()


@pytest.mark.parametrize("words", [1, 5])
def test_a_writer_waits_for_a_save_only_once_it_is_a_whole_ring_ahead(path, monkeypatch, words):
    (ring := Ring(300, words)).add(range(300))

    def overtake(write):
        if write == 3:
            ring.add(range(300, 600))
            with pytest.raises(BlockingIOError):
                ring.add([600])
            assert ring.sample(300).numbers.min() == 300

    before_each_write(monkeypatch, overtake)
    save(ring, path)
    oldest, written, _, numbers = contents_of(load(path, 300, words, None))
    assert (written - oldest, numbers) == (300, list(range(oldest, written)))
    ring.add(range(600, 1250))
    save(ring, path)
    assert contents_of(load(path, 300, words, None)) == contents_of(ring)


def test_a_block_loses_only_the_rows_whose_frames_were_overwritten(path, monkeypatch):
    shape = 999, 5, 20
    (ring := Ring(*shape, grows=False)).add(range(1000))
    monkeypatch.setattr(saving, "_BLOCK_BYTES", 2**20)  # One block has all of its rows.
    export_frames = ring.store.export_frames

    def overwrite_first(*arguments):
        if ring.stats.written == 1000:
            for number in range(1000, 1010):
                ring.add([number])
        export_frames(*arguments)

    monkeypatch.setattr(ring.store, "export_frames", overwrite_first)
    held = ring.stats.size
    save(ring, path)
    oldest, written, _, numbers = contents_of(load(path, *shape))
    assert numbers == list(range(oldest, written))
    assert len(numbers) >= min(held, ring.stats.size)


def test_a_save_fits_the_memory_that_it_came_from_though_new_rows_share_fewer_frames(
    path, monkeypatch
):
    shape = 999, 5, 40  # The log has room for 250 rows that share frames, or 50 that do not.
    (ring := Ring(*shape, grows=False)).add(range(1000))
    keep = ring.store.keep

    def stay_ahead(serial, span_ns):
        keep(serial, span_ns)
        while (written := ring.stats.written) < serial + 45:
            ring.add([9 * written])

    monkeypatch.setattr(ring.store, "keep", stay_ahead)
    save(ring, path)
    loaded = Ring(999, 5, 44, grows=False, begin=False)  # A server leaves a tenth to spare.
    loading.restore(path, loaded.store, False)
    assert loaded.stats.size >= 45


def test_a_save_is_sound_though_a_killed_writer_took_all_of_its_rows(path, monkeypatch):
    (ring := Ring(10)).add(range(10))
    keep = ring.store.keep

    def claim_all(serial, span_ns):
        """As a writer does that dies before its commit."""
        keep(serial, span_ns)
        if serial:
            oldest_at = 8 + 8 * ring.stats.__struct_fields__.index("oldest")
            os.pwrite(ring._segment.fileno(), np.int64(serial).tobytes(), oldest_at)

    monkeypatch.setattr(ring.store, "keep", claim_all)
    save(ring, path)
    stats = load(path, 10, 1, None).stats
    assert (stats.oldest, stats.written, stats.size) == (10, 10, 0)


def test_a_save_that_stalls_lets_writers_go_on_and_leaves_the_last_one(path, monkeypatch):
    (ring := Ring(300)).add(range(300))
    save(ring, path)
    ring.add(range(300, 600))
    monkeypatch.setattr(saving, "_KEEP_NS", 10**6)
    before_each_write(monkeypatch, lambda write: write or ring.add(range(600, 1500)))
    with pytest.raises(OSError, match="stalled"):
        save(ring, path)
    assert contents_of(load(path, 300, 1, None))[3] == list(range(300))


def test_a_file_that_is_linked_to_another_is_replaced_and_not_changed(path):
    (ring := Ring(50)).add(range(10))
    save(ring, path)
    os.link(path, kept := path.with_name("kept"))
    ring.add(range(10, 20))
    save(ring, path)
    assert [load(each, 50, 1, None).stats.size for each in (kept, path)] == [10, 20]


@pytest.mark.parametrize("shape", [(3001, 1, None), (211, 16, 130)])
def test_fifty_kills_during_saves_amid_a_writer_each_leave_a_whole_file(path, shape):
    ring, rng, saves = Ring(*shape), random.Random(1), set()
    ring.add(range(100))
    save(ring, path)

    def write():
        while True:
            first = ring.stats.written
            with contextlib.suppress(BlockingIOError):
                ring.add(range(first, first + rng.choice([3, 40, 400])))
            time.sleep(rng.choice([0, 0.001]))

    def keep_saving():
        while True:
            save(ring, path)

    writer = fork(write)
    try:
        for _ in range(50):
            before, saver = ring.stats.saved_ns, fork(keep_saving)
            while ring.stats.saved_ns == before:
                assert not os.waitpid(saver, os.WNOHANG)[0]
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.005))
            kill_child(saver)
            oldest, written, _, numbers = contents_of(load(path, *shape))
            assert numbers == list(range(oldest, written))
            saves.add(written)
    finally:
        kill_child(writer)
    assert len(saves) > 10


def test_a_power_cut_at_any_moment_leaves_the_last_save_or_the_new_one(path, monkeypatch):
    """The disk has all that was synced, and any parts of the writes since, garbled or whole."""
    shape, rng, log = (60, 5, 12), random.Random(2), []
    ring, pwrite, cut = Ring(*shape), os.pwrite, path.with_name("cut")
    ring.add(range(50))
    save(ring, path)

    def record(descriptor, data, offset):
        log[-1].append((offset, bytes(data)))
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", record)
    monkeypatch.setattr(os, "fdatasync", lambda _: log.append([]))
    for first in range(50, 250, 25):
        disk, log[:] = path.read_bytes(), [[]]
        ring.add(range(first, first + 25))
        save(ring, path)
        found, stages = [], [list(writes) for writes in log]
        for stage, _ in itertools.product(range(len(stages)), range(3)):
            cut.write_bytes(disk)
            with cut.open("r+b") as file:
                for offset, data in itertools.chain(*stages[:stage]):
                    pwrite(file.fileno(), data, offset)
                for offset, data in stages[stage]:
                    pwrite(file.fileno(), rng.choice([data, b"", rng.randbytes(len(data))]), offset)
            oldest, written, _, numbers = contents_of(load(cut, *shape))
            assert numbers == list(range(oldest, written))
            found.append(written)
        assert (found[0], set(found), found[-1]) == (first, {first, first + 25}, first + 25)
