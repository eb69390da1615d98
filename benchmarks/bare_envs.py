"""Python envs in a plain loop on each core, with no trainer: the most that any runner could get."""

import contextlib
import itertools
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium

from benchmarks.child import answer_requests, running_child
from benchmarks.timing import Measure, timed

_ACTIONS = 101


@contextlib.contextmanager
def bare_loops(factory: str, num_envs: int) -> Iterator[Measure]:
    """`factory` is MODULE:NAME, and makes a Gymnasium env or a PettingZoo parallel one."""
    cores = os.sched_getaffinity(0)
    count = str(max(num_envs // len(cores), 1))
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(running_child(__name__, factory, count, str(core)))
            for core in cores
        ]

        def measure(seconds: float) -> float:
            for child in children:
                child.ask(seconds=seconds)
            return sum(child.answer() for child in children)

        yield measure


def _gymnasium_step(env: Any) -> Callable[[], None]:
    actions = itertools.cycle([env.action_space.sample() for _ in range(_ACTIONS)])

    def step() -> None:
        _, _, terminated, truncated, _ = env.step(next(actions))
        if terminated or truncated:
            env.reset()

    return step


def _parallel_step(env: Any) -> Callable[[], None]:
    spaces = {name: env.action_space(name) for name in env.possible_agents}
    actions = itertools.cycle(
        [{name: space.sample() for name, space in spaces.items()} for _ in range(_ACTIONS)]
    )

    def step() -> None:
        env.step(next(actions))
        if not env.agents:
            env.reset()

    return step


def main(factory: str, count: str, core: str) -> None:
    os.sched_setaffinity(0, {int(core)})
    envs = [pkgutil.resolve_name(factory)() for _ in range(int(count))]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    is_single = isinstance(envs[0], gymnasium.Env)
    steps = list(map(_gymnasium_step if is_single else _parallel_step, envs))

    def step_all() -> None:
        for step in steps:
            step()

    rows = len(envs) * (1 if is_single else len(envs[0].possible_agents))
    answer_requests(timed(step_all, rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
