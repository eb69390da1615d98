"""A store in this process, for tests that need no server."""

import os
import signal
import weakref
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from envserver.protocol.replay_spec import Contents, Parameters, Schema
from envserver.protocol.spec import Space
from envserver.replay import stats
from envserver.replay.client.samples import unpack
from envserver.replay.layout import OpenStore, StoreLayout
from envserver.shm import segment

STACK = 4


class Ring:
    """Row n's observation is frames n to n + 3, and its next one n + 1 to n + 4.

    Frame n is `words` copies of n. With one word, the rows hold their observations themselves.
    `log` replaces the frame log's size with so many chunks of 256 bytes, and `grows` lets it grow.
    """

    def __init__(self, capacity, words=1, log=None, grows=True, begin=True, **parameters):
        self.capacity, self.words = capacity, words
        observation = Space("box", "int64", (STACK, words))
        schema = Schema(observation, Space("box", "int64"), 0, False, frame_stack=STACK)
        self.contents = Contents("uid", Parameters(capacity=capacity, **parameters), 7, schema)
        self.layout = layout = StoreLayout(schema, self.contents.parameters)
        if log:
            layout.chunk_shift, layout.least_chunks = 8, log
            layout.most_chunks = log + capacity * 2 * observation.nbytes // 256 + 2
        self._segment = segment.create(layout.segment_bytes)
        weakref.finalize(self, self._segment.close)
        stats.allow(self._segment, 2**40 * grows)
        self.store = OpenStore(self._segment.fileno(), layout, self.contents, 20)
        if begin:
            self.store.begin(astuple(stats.ReplayStats()), [])
            self.store.finish()

    @property
    def stats(self):
        return self.store.stats()

    def peek(self):
        """The stats, with no wait for the lock."""
        return stats.peek(self._segment)

    def observations(self, numbers):
        frames = np.add.outer(np.asarray(numbers, np.int64), np.arange(STACK))
        return np.repeat(frames[..., None], self.words, axis=2)

    def prepare(self, numbers):
        numbers = np.array(numbers, np.int64)
        obs, zeros = self.observations(numbers), np.zeros(len(numbers), np.float32)
        return len(numbers), self.layout.columns, [obs, numbers, obs + 1, zeros, zeros], 0

    def add(self, numbers, errors=(), receipt=(0, 0)):
        self.store.add(*self.prepare(numbers), np.array(errors, float), *receipt)

    def update(self, ids, errors):
        return self.store.update(np.array(ids, np.int64), np.array(errors, float))

    def sample(self, k):
        """Whole rows, or it fails."""
        layout = self.layout.sample(k, 0, False, False)
        out = np.empty(layout.size, np.uint8)
        assert self.store.draw(layout, 1, False, out)
        sample = unpack(out, layout)
        assert np.array_equal(sample.obs, self.observations(sample.action))
        assert np.array_equal(sample.next_obs, sample.obs + 1)
        return Drawn(sample.ids, sample.weights, sample.action)

    def priorities(self):
        """Oldest first."""
        states = np.empty(12 * self.capacity, np.uint8)
        first, stop, *_ = self.store.export_rows(0, 2**62, states, bytearray())
        return states[: 8 * (stop - first)].view(np.float64)


class Drawn(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray
    numbers: np.ndarray


def fork(work):
    """Run `work` in a child, which is to be killed."""
    if pid := os.fork():
        return pid
    try:
        work()
    finally:
        os._exit(1)


def kill_child(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
