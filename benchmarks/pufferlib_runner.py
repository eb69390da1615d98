"""The process that `benchmarks.pufferlib_peer` starts, in PufferLib's own virtual environment."""

import contextlib
import multiprocessing

import pufferlib.vector
from pufferlib.ocean.cartpole.cartpole import Cartpole

from benchmarks.child import answer_requests
from benchmarks.timing import random_actions, rate

_REPORT_INTERVAL = 128  # Its default, 1, would gather the log on every step.
_WARM_UP_S = 0.03


def measure(num_envs: int, workers: int, seconds: float) -> float:
    """Open, time and close the envs: left open, the workers would spin through others' turns."""
    settings = {"num_envs": num_envs // max(workers, 1), "report_interval": _REPORT_INTERVAL}
    if workers == 0:
        envs = Cartpole(**settings)
        actions = random_actions(2, num_envs, envs.actions.dtype)
    else:
        envs = pufferlib.vector.make(
            Cartpole,
            env_kwargs=settings,
            backend="Multiprocessing",
            num_envs=workers,
            num_workers=workers,
            batch_size="auto",  # Double-buffered, given two workers.
            overwork=True,
        )
        actions = random_actions(2, envs.num_envs, envs.actions.dtype)

    def step() -> None:
        envs.step(next(actions))

    with contextlib.closing(envs):
        observations, _ = envs.reset(seed=0)
        rate(step, len(observations), _WARM_UP_S)
        result = rate(step, len(observations), seconds)
    for process in multiprocessing.active_children():
        process.join()
    return result


if __name__ == "__main__":
    answer_requests(measure)
