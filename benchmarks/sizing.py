"""What a remote pool costs the trainer's process: `python -m benchmarks.sizing`.

These are the constants in the formulas of docs/guides/scaling.md, in CPU time. A message of one
env gives the cost of a message, and a large one the cost of a step.
"""

import time
from collections.abc import Callable

import envserver
from benchmarks.harness import Measure, Report
from benchmarks.serving import remote_client
from benchmarks.trainer import random_loop

_ENV, _MANY = "HalfCheetah-v5", 4096


def _other_threads_time() -> float:
    return time.process_time() - time.thread_time()


def _cost(pool: envserver.Pool, clock: Callable[[], float], scale: float) -> Measure:
    loop = random_loop(pool)

    def measure(seconds: float) -> float:
        before = clock()
        steps = loop.run_until(time.monotonic() + seconds)
        return scale * (clock() - before) / steps

    return measure


def main() -> None:
    report = Report("sizing")
    with remote_client(encrypted=True) as client:
        for case, envs, clock, scale, unit in (
            ("The trainer's thread, for a message", 1, time.thread_time, 1e6, "µs"),
            (f"The trainer's thread, for a step of `{_ENV}`", _MANY, time.thread_time, 1e9, "ns"),
            ("The connection's thread, for such a step", _MANY, _other_threads_time, 1e9, "ns"),
        ):
            with client.open(_ENV, envs, buffers=1, workers=1) as pool:
                report.compare(case, {"envserver": _cost(pool, clock, scale)}, unit=unit)
            report.row()
    report.finish()


if __name__ == "__main__":
    main()
