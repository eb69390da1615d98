"""The loops that `envserver bench` times: random actions in, whole batches out."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

import envserver

Policy = Callable[[envserver.Batch], Any]

_TAPE_SLACK = 1024


def action_windows(space: gymnasium.Space[Any], rows: int) -> Iterator[Any]:
    """Yield `rows` random actions at a time, as windows at random offsets on one drawn tape.

    Drawing every action anew would take longer than stepping the faster envs.
    """
    tape = gymnasium.vector.utils.batch_space(space, rows + _TAPE_SLACK).sample()
    windows = [_window(tape, slice(offset, offset + rows)) for offset in range(_TAPE_SLACK)]
    rng = np.random.default_rng()
    while True:
        yield from map(windows.__getitem__, rng.integers(_TAPE_SLACK, size=_TAPE_SLACK).tolist())


def _window(tape: Any, rows: slice) -> Any:
    if isinstance(tape, dict):
        return {name: _window(part, rows) for name, part in tape.items()}
    return tuple(_window(part, rows) for part in tape) if isinstance(tape, tuple) else tape[rows]


def random_policy(pool: envserver.Pool) -> Policy:
    """Uniform over the action space, or over the legal actions where the env has masks."""
    rng = np.random.default_rng()
    windows = [action_windows(pool.action_space, x.stop - x.start) for x in pool.buffer_slices]

    def choose(batch: envserver.Batch) -> Any:
        if batch.mask is None:
            return next(windows[batch.buffer or 0])
        return envserver.sample_legal(batch.mask, rng=rng, space=pool.action_space)[0]

    return choose


class PoolLoop:
    """Steps a pool's buffers in turn, as a trainer does, and leaves it idle between runs."""

    def __init__(self, pool: envserver.Pool, policy: Policy) -> None:
        self._pool = pool
        self._policy = policy
        pool.async_reset(seed=0)
        self._batches = [pool.recv() for _ in pool.buffer_slices]

    def run_until(self, deadline: float) -> int:
        """Step until `time.monotonic()` passes `deadline`; return the env steps received."""
        pool, policy = self._pool, self._policy
        for batch in self._batches:
            pool.send(batch.buffer, policy(batch))
        rounds = 1
        while time.monotonic() < deadline:
            for _ in self._batches:
                batch = pool.recv()
                pool.send(batch.buffer, policy(batch))
            rounds += 1
        self._batches = [pool.recv() for _ in self._batches]
        return rounds * pool.num_envs

    def rate(self, seconds: float) -> float:
        """Step for about `seconds`; return env steps per second."""
        start = time.monotonic()
        steps = self.run_until(start + seconds)
        return steps / (time.monotonic() - start)


class VectorEnvLoop:
    """Steps a Gymnasium vector env with the same kind of actions."""

    def __init__(self, envs: gymnasium.vector.VectorEnv[Any, Any, Any]) -> None:
        self._envs = envs
        self._actions = action_windows(envs.single_action_space, envs.num_envs)
        envs.reset(seed=0)

    def rate(self, seconds: float) -> float:
        """Step for about `seconds`, at least once; return env steps per second."""
        start, steps = time.monotonic(), 0
        while not steps or time.monotonic() < start + seconds:
            self._envs.step(next(self._actions))
            steps += self._envs.num_envs
        return steps / (time.monotonic() - start)
