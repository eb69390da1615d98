"""The loops that `envserver bench` times: random actions in, whole batches out."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np

import envserver

Policy = Callable[[envserver.Batch], Any]
Run = Callable[[float], int]  # Works until a `time.monotonic()` deadline, and says how much it did.

ROUNDS = 5
_TAPE_SLACK = 1024
_MAX_LOOPED_ENVS = 64  # SyncVectorEnv is no faster with more, and thousands take long to make.


def rate(run: Run, seconds: float) -> float:
    """Run for about `seconds`; return the work done in a second."""
    start = time.monotonic()
    return run(start + seconds) / (time.monotonic() - start)


def median_rates(runs: dict[Any, Run], seconds: float) -> dict[Any, float]:
    """Give each `seconds`, in alternating turns."""
    rounds = [{key: rate(runs[key], seconds / ROUNDS) for key in runs} for _ in range(ROUNDS)]
    return {key: statistics.median(rates[key] for rates in rounds) for key in runs}


def repeating(work: Callable[[], object], amount: int) -> Run:
    """Call `work`, which does `amount` each time, at least once."""

    def run_until(deadline: float) -> int:
        done = 0
        while not done or time.monotonic() < deadline:
            work()
            done += amount
        return done

    return run_until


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
        self._pool, self.policy = pool, policy
        pool.async_reset(seed=0)
        self._batches = [pool.recv() for _ in pool.buffer_slices]

    def run_until(self, deadline: float) -> int:
        """Step until `time.monotonic()` passes `deadline`; return the env steps received."""
        pool, policy = self._pool, self.policy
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
        return rate(self.run_until, seconds)


def vector_env_loop(envs: gymnasium.vector.VectorEnv[Any, Any, Any]) -> Run:
    """Step a Gymnasium vector env with the same kind of actions."""
    actions = action_windows(envs.single_action_space, envs.num_envs)
    envs.reset(seed=0)
    return repeating(lambda: envs.step(next(actions)), envs.num_envs)


def measure(env: str, pool: envserver.Pool, seconds: float, compare: bool) -> dict[str, Any]:
    """What `--json` prints. The peer is `gymnasium.make_vec`'s default, if it can be made here."""
    envs = peer = None
    if compare and (spec := gymnasium.registry.get(env.removeprefix("gym:"))):
        size = pool.num_envs if spec.vector_entry_point else min(pool.num_envs, _MAX_LOOPED_ENVS)
        with contextlib.suppress(gymnasium.error.DependencyNotInstalled):  # Only the server has it.
            envs = gymnasium.make_vec(spec, size)
    with contextlib.closing(envs) if envs else contextlib.nullcontext():
        runs: dict[str, Run] = {"pool": PoolLoop(pool, random_policy(pool)).run_until}
        if envs:
            runs["peer"] = vector_env_loop(envs)
        rates = median_rates(runs, seconds)
    if envs:
        kind = type(envs).__name__
        peer = {"vector_env": kind, "num_envs": envs.num_envs, "steps_per_second": rates["peer"]}
    return {
        "env": env,
        "num_envs": pool.num_envs,
        "buffers": len(pool.buffer_slices),
        "transport": pool.transport,
        "steps_per_second": rates["pool"],
        "gymnasium": peer,
    }
