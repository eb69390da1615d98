"""Likely mistakes in an env that crash nothing and leave every value within its space."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from envserver.worker.checks.runs import Bench, doing
from envserver.worker.host import Host
from envserver.worker.hosts.c.host import CHost

_HIGH_ADDRESS = 1 << 46  # Below it, only the heap holds what an env points to.
_RUNNER_BYTES = 40  # Of an entry in snapshot.c, apart from its seats and its observation.


class WarningWatcher:
    """Watches a run for behaviour that is usually a mistake, but not always."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._changed = False
        self._before = {name: leaf.copy() for name, leaf in bench.leaves.items()}
        self._going = np.zeros(len(bench.ids), bool)  # The rows whose next step is a real one.
        self._subnormal: set[str] = set()

    def watch(self, step: int) -> None:
        """Call it after the reset and after each step."""
        rows = self._bench.rows
        for name, leaf in self._bench.leaves.items():
            if not self._changed:
                self._changed = bool((leaf != self._before[name])[self._going].any())
                self._before[name][...] = leaf
            early = leaf.dtype.kind == "f" and step < 100  # Later, a value may have decayed.
            if early and ((leaf != 0) & (np.abs(leaf) < np.finfo(leaf.dtype).tiny)).any():
                self._subnormal.add(name)
        self._going = (rows["terminated"] | rows["truncated"]) == 0

    def warnings(self, steps: int) -> Iterator[str]:
        if not self._changed:
            yield "no step changed an observation; does step write it?"
        for name in sorted(self._subnormal):
            yield f"{name} has subnormal values, as integers read as floats do; is .dtype right?"
        if not self._bench.runner.counters[1]:
            yield f"no episode ended in {steps:,} steps of random actions"


def unnamed_log(host: Host) -> Iterator[str]:
    if isinstance(host, CHost):
        for position, (_, count) in enumerate(host.library.take_log()):
            if count and position >= len(host.log_names):
                yield f"es_log writes to position {position}, which has no name in .log"


def saved_pointer(bench: Bench) -> Iterator[str]:
    """A word of a snapshot that is an address in this process means nothing in another."""
    if (spec := bench.spec).states == "none":
        return
    doing("save")
    (entry,) = bench.runner.save(bench.ids[:1].tobytes(), True)
    own = entry[_RUNNER_BYTES + 16 * spec.seats + 4 * (spec.seats > 1) + spec.observation.nbytes :]
    words = np.frombuffer(own, np.uint64, len(own) // 8)
    if any(inside.any() for inside in _within_memory(words)):
        yield (
            "its snapshots hold a pointer, which another process cannot follow; drop "
            ".plain_state, and if you want snapshots, have .save and .load copy what it points to"
        )


def _within_memory(words: NDArray[np.uint64]) -> Iterator[NDArray[np.bool_]]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, *_ = line.split()
        start, stop = (int(edge, 16) for edge in span.split(b"-"))
        inside = (start <= words) & (words < stop)
        if start >= _HIGH_ADDRESS and access.startswith(b"r"):
            yield inside
        elif line.endswith(b"[heap]"):  # A count may be as small, but is seldom so aligned.
            yield inside & (words % 16 == 0)
