"""What `envserver bench` measures: a pool, and Gymnasium's vector env in turn with it."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium

import envserver
from envserver.cli._bench_loop import PoolLoop, VectorEnvLoop, random_policy

_ROUNDS = 5
_MAX_LOOPED_ENVS = 64  # SyncVectorEnv is no faster with more, and thousands take long to make.


@dataclass(frozen=True)
class Peer:
    """The median rate of Gymnasium's own vector env."""

    vector_env: str
    num_envs: int
    steps_per_second: float


@dataclass(frozen=True)
class Result:
    """A pool's median rate; `--json` prints these fields."""

    env: str
    num_envs: int
    buffers: int
    transport: str
    steps_per_second: float
    gymnasium: Peer | None

    def describe(self) -> str:
        """A few lines for a person."""
        lines = [
            f"{self.env!r} under random actions, median of {_ROUNDS} runs",
            f"  envserver {self.steps_per_second:>15,.0f} steps/s  "
            f"(num_envs={self.num_envs}, buffers={self.buffers}, transport {self.transport})",
        ]
        if peer := self.gymnasium:
            lines += [
                f"  Gymnasium {peer.steps_per_second:>15,.0f} steps/s  "
                f"(num_envs={peer.num_envs}, {peer.vector_env})",
                f"  ratio     {self.steps_per_second / peer.steps_per_second:>15,.2f}",
            ]
        return "\n".join(lines)


def measure(env: str, pool: envserver.Pool, seconds: float, compare: bool) -> Result:
    """Give the pool, and Gymnasium if it has this env, `seconds` each in alternating turns."""
    with _gymnasium_envs(env.removeprefix("gym:") if compare else "", pool.num_envs) as envs:
        loops: list[PoolLoop | VectorEnvLoop] = [PoolLoop(pool, random_policy(pool))]
        if envs is not None:
            loops.append(VectorEnvLoop(envs))
        rounds = [[loop.rate(seconds / _ROUNDS) for loop in loops] for _ in range(_ROUNDS)]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    peer = None if envs is None else Peer(type(envs).__name__, envs.num_envs, rates[1])
    return Result(env, pool.num_envs, len(pool.buffer_slices), pool.transport, rates[0], peer)


@contextlib.contextmanager
def _gymnasium_envs(
    name: str, num_envs: int
) -> Iterator[gymnasium.vector.VectorEnv[Any, Any, Any] | None]:
    """What `gymnasium.make_vec` gives by default, if that env can be made on this machine."""
    spec = gymnasium.registry.get(name)
    envs = None
    if spec is not None:
        size = num_envs if spec.vector_entry_point else min(num_envs, _MAX_LOOPED_ENVS)
        with contextlib.suppress(gymnasium.error.DependencyNotInstalled):  # Only the server has it.
            envs = gymnasium.make_vec(spec, size)
    with contextlib.nullcontext() if envs is None else contextlib.closing(envs):
        yield envs
