"""First-ready batches, states, calls and workers=0: `python -m benchmarks.calls [CASE...]`."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import envpool
import gymnasium
import numpy as np

import envserver
from benchmarks import peers
from benchmarks.harness import (
    Measure,
    Report,
    chosen_cases,
    counted,
    lowest,
    random_actions,
    rate,
    timed,
)


class Uneven(gymnasium.Wrapper[Any, Any, Any, Any]):
    """CartPole, one of whose steps in 20 sleeps for 100 ms."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))  # Naming `peers` would load EnvPool too.

    def step(self, action: Any) -> Any:
        if self.np_random.random() < 1 / 20:
            time.sleep(0.1)
        return super().step(action)


def _overlapped(pool: envserver.Pool, size: int) -> Measure:
    actions = random_actions(int(pool.action_space.n), size)  # type: ignore[attr-defined]

    def measure(seconds: float) -> float:
        pool.async_reset()
        figure = rate(lambda: pool.send(pool.recv().buffer, next(actions)), size, seconds)
        pool.drain()
        return figure

    return measure


def uneven(report: Report) -> None:
    """No more than 1,600 steps a second are possible."""
    with envserver.connect() as client:
        contenders = {
            "buffers=2": _overlapped(client.open(Uneven, 8, workers=8), 4),
            "batch_size=2": _overlapped(client.open(Uneven, 8, workers=8, batch_size=2), 2),
        }
        rates = report.compare("8 envs that sometimes sleep", contenders, rounds=3, seconds=3)
    report.row("8 envs that sometimes sleep, `batch_size=2`", ours="batch_size=2")
    report.at_least("uneven steps, batch_size=2", rates["batch_size=2"], 1200, " steps/s")


def slow_resets(report: Report) -> None:
    """Breakout under random actions ends often, and its reset costs about 20 steps.

    Our own emulator is the faster, so EnvPool's also runs under our pool, to compare the two
    schedulers alone.
    """
    theirs = envpool.make("Breakout-v5", "gymnasium", num_envs=32, batch_size=8)
    actions = random_actions(4, 8, np.int32)

    def step_theirs() -> None:
        theirs.send(next(actions), theirs.recv()[-1]["env_id"])

    theirs.async_reset()
    with envserver.connect() as client:
        ours = _overlapped(client.open("ALE/Breakout-v5", 32, batch_size=8), 8)
        hosted = _overlapped(client.open("envpool:Breakout-v5", 32, batch_size=8), 8)
        contenders = {"EnvPool": timed(step_theirs, 8), "envserver": ours, "hosted": hosted}
        report.compare("Breakout, the first 8 of 32 envs", contenders, rounds=3, seconds=1)
    report.row(peers=("EnvPool",), target=1)
    case = "`envpool:Breakout-v5`, the first 8 of 32 envs"
    report.row(case, ours="hosted", peers=("EnvPool",))


def expansions(report: Report) -> None:
    """What a tree search does for each node: set_state, step and get_state."""

    def expander(pool: envserver.Pool) -> Measure:
        pool.reset(seed=0)
        actions = random_actions(7, 4096)
        for _ in range(5):
            pool.step(next(actions))
        states = pool.get_state()

        def expand() -> None:
            pool.set_state(states)
            pool.step(next(actions))
            pool.get_state()

        return timed(expand, 4096)

    with envserver.connect() as client:
        contenders = {
            f"workers={workers}": expander(client.open("ConnectFour-v0", 4096, workers=workers))
            for workers in (None, 0, 2)
        }
        rates = report.compare("ConnectFour, 4,096 envs", contenders, unit="expansions/s")
    for name, figure in rates.items():
        report.row(f"ConnectFour: `set_state`, `step`, `get_state`, `{name}`", ours=name, peers=())
        report.at_least(f"expansions a second, {name}", figure, 10e6, "")


def small_calls(report: Report) -> None:
    """One value of one env."""

    def microseconds(call: Callable[[], object]) -> Measure:
        return lambda seconds: 1e6 / rate(call, 1, seconds)

    with envserver.connect() as client:
        pool, python = client.open(peers.CARTPOLE, 64), client.open(f"gym:{peers.CARTPOLE}", 64)
        pool.reset(), python.reset()
        contenders = {
            "get": microseconds(lambda: pool.get("state", [5])),
            "put": microseconds(lambda: pool.put("state", [0.0] * 4, [5])),
            "get_attr": microseconds(lambda: python.get_attr("gravity", [5])),
        }
        for name, figure in report.compare("One small call", contenders, unit="us").items():
            report.under(name, figure, 150, " us")


def in_process(report: Report) -> None:
    """Python envs in the trainer's own process."""
    rows = []
    for size in (1, 4, 16):
        with ExitStack() as stack:
            ours = envserver.make_vec(f"gym:{peers.CARTPOLE}", size, workers=0)
            contenders = {
                "SyncVectorEnv": stack.enter_context(peers.gymnasium_looped(size, "sync")),
                "workers=0": stack.enter_context(peers.vector_env(ours)),
            }
            report.compare(f"`gym:{peers.CARTPOLE}`, {counted(size)}, `workers=0`", contenders)
        rows.append(report.versus(ours="workers=0", target=1))
    report.publish(lowest(rows))


CASES = {each.__name__: each for each in (uneven, slow_resets, expansions, small_calls, in_process)}


def main() -> None:
    """Run the named cases, or all."""
    names = chosen_cases("calls", CASES)
    report = Report("calls", *names)
    for name in names or CASES:
        CASES[name](report)
    report.finish()


if __name__ == "__main__":
    main()
