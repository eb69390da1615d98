"""Gymnasium's and EnvPool's CartPole as contenders, in every mode that could be their best.

Each gets its actions in the dtype that it wants, and has its optional checks and copies off.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import envpool
import gymnasium
import numpy as np

from benchmarks.harness import Measure, random_actions, timed

CARTPOLE = "CartPole-v1"


@contextlib.contextmanager
def vector_env(envs: Any) -> Iterator[Measure]:
    """Time `step` of anything with the vector interface and discrete actions; close it after."""
    with contextlib.closing(envs):
        envs.reset(seed=0)
        actions = random_actions(envs.single_action_space.n, envs.num_envs)
        yield timed(lambda: envs.step(next(actions)), envs.num_envs)


def gymnasium_numpy(num_envs: int) -> contextlib.AbstractContextManager[Measure]:
    """Gymnasium's CartPole written over NumPy arrays."""
    return vector_env(gymnasium.make_vec(CARTPOLE, num_envs, "vector_entry_point"))


def gymnasium_looped(num_envs: int, mode: str) -> contextlib.AbstractContextManager[Measure]:
    """SyncVectorEnv ("sync") or AsyncVectorEnv ("async") over single CartPoles."""
    return vector_env(
        gymnasium.make_vec(
            CARTPOLE, num_envs, mode, vector_kwargs={"copy": False}, disable_env_checker=True
        )
    )


@contextlib.contextmanager
def envpool_modes(num_envs: int) -> Iterator[dict[str, Measure]]:
    """Synchronous and asynchronous (half the envs a batch), each with few threads and many."""
    cores = len(os.sched_getaffinity(0))
    batches = {"sync": num_envs} | ({"async": num_envs // 2} if num_envs > 1 else {})
    threads = sorted({min(count, cores, num_envs) for count in (1, 4, cores)})
    with contextlib.ExitStack() as stack:
        yield {
            f"EnvPool, {mode}, threads={count}": stack.enter_context(
                _envpool(num_envs, batch_size, count)
            )
            for mode, batch_size in batches.items()
            for count in threads
        }


@contextlib.contextmanager
def _envpool(num_envs: int, batch_size: int, threads: int) -> Iterator[Measure]:
    warnings.filterwarnings("ignore", ".*precision lowered")  # Of the bounds of its Box.
    envs = envpool.make_gymnasium(
        CARTPOLE, num_envs=num_envs, batch_size=batch_size, num_threads=threads
    )
    actions = random_actions(2, batch_size, np.int32)

    def step_ready_envs() -> None:
        info = envs.recv()[-1]
        envs.send(next(actions), info["env_id"])

    with contextlib.closing(envs):
        if batch_size == num_envs:
            envs.reset()
            yield timed(lambda: envs.step(next(actions)), num_envs)
        else:
            envs.async_reset()
            yield timed(step_ready_envs, batch_size)
