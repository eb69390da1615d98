"""The process that `benchmarks.pufferlib_peer` starts, in PufferLib's own virtual environment."""

import contextlib
import multiprocessing

import pufferlib.vector

from benchmarks.child import answer_requests
from benchmarks.pufferlib_classes import class_of
from benchmarks.timing import random_actions, rate

# Its default, 1, would gather the log on every step.
_SETTINGS = {"cartpole": {"report_interval": 128}}
_WARM_UP_S = 0.03


def measure(env: str, num_envs: int, workers: int, seconds: float) -> float:
    """Open, time and close the envs: left open, the workers would spin through others' turns."""
    settings = {"num_envs": num_envs // max(workers, 1), **_SETTINGS.get(env, {})}
    if workers == 0:
        envs = class_of(env)(**settings)
    else:
        envs = pufferlib.vector.make(
            class_of(env),
            env_kwargs=settings,
            backend="Multiprocessing",
            num_envs=workers,
            num_workers=workers,
            batch_size="auto",  # Double-buffered, given two workers.
            overwork=True,
        )
    rows = envs.num_envs if workers else num_envs
    actions = random_actions(envs.single_action_space.n, rows, envs.actions.dtype)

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
