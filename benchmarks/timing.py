"""The timed loop and the source of actions that every contender shares.

This module needs NumPy alone, so that a peer in a virtual environment of its own can import it.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Measure = Callable[[float], float]
"""Works for about the given number of seconds, comes to rest, and returns its figure."""

_TAPE_SLACK = 16_384


def rate(call: Callable[[], object], items_per_call: int, seconds: float) -> float:
    """Repeat `call` for `seconds`, at least once, and return the items done per second."""
    clock = time.perf_counter
    calls, start = 0, clock()
    while True:
        call()
        calls += 1
        elapsed = clock() - start
        if elapsed >= seconds:
            return calls * items_per_call / elapsed


def timed(call: Callable[[], object], items_per_call: int = 1) -> Measure:
    """Make a contender of a call that leaves no work in flight."""
    return lambda seconds: rate(call, items_per_call, seconds)


def random_actions(choices: int, count: int, dtype: DTypeLike = np.int64) -> Iterator[NDArray[Any]]:
    """Yield `count` uniform actions below `choices`, different ones each time.

    Each batch is a window, at a newly drawn offset, on a tape of random actions. Drawing every
    action anew would take longer than stepping the faster envs, and so would time NumPy instead.
    """
    rng = np.random.default_rng(0)
    tape = rng.integers(choices, size=count + _TAPE_SLACK).astype(dtype)
    while True:
        for offset in rng.integers(_TAPE_SLACK, size=1024).tolist():
            yield tape[offset : offset + count]
