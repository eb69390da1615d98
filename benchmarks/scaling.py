"""From one worker to every core, and from one trainer to 16: `python -m benchmarks.scaling`.

It needs no peer, only ale-py's ROMs. Actions are random, and pools are double-buffered.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack

from benchmarks.harness import Measure, Report, counted
from benchmarks.serving import Server, doublings, running_server, running_trainers

SIZES = {"CartPole-v1": 8192, "Acrobot-v1": 8192, "HalfCheetah-v5": 256, "ALE/Pong-v5": 32}
"""The envs for each worker, or for each trainer."""

_SHARED = ("CartPole-v1", "HalfCheetah-v5")
_TRAINER_COUNTS = doublings(16)


def by_workers(report: Report, server: Server, env: str, copy: bool = True) -> None:
    """One trainer's rate. The pool grows with its workers, so that each has the same load."""
    with ExitStack() as stack:
        pools = {
            count: stack.enter_context(
                server.pool(env, SIZES[env] * count, workers=count, copy=copy)
            )
            for count in doublings(len(os.sched_getaffinity(0)))
        }
        _sweep(report, env, "worker", pools, "" if copy else ", copy=False")


def by_trainers(report: Report, server: Server, env: str) -> None:
    """The total rate of several trainers, each with a pool of its own and default workers."""
    with running_trainers(server, max(_TRAINER_COUNTS), env, SIZES[env]) as trainers:
        teams = {count: trainers.first(count) for count in _TRAINER_COUNTS}
        _sweep(report, env, "trainer", {count: team.rate for count, team in teams.items()})
    most, team = teams.popitem()
    report.record(f"The slowest of {most} trainers", env, 100 * team.slowest_share(), unit="%")


def _sweep(
    report: Report, env: str, noun: str, measures: Mapping[int, Measure], setting: str = ""
) -> None:
    """The row has the highest count against the lowest, and `benchmarks.chart` draws them all."""
    contenders = {counted(count, noun): each for count, each in measures.items()}
    names = list(report.compare(f"{env}{setting}, by {noun}s", contenders))
    case = f"`{env}`{setting}, {names[-1]} of {SIZES[env]:,} envs"
    report.row(case, ours=names[-1], peers=tuple(names[:-1][:1]))


def main() -> None:
    report = Report("scaling")
    with running_server() as server:
        for env in SIZES:
            by_workers(report, server, env)
        by_workers(report, server, "ALE/Pong-v5", copy=False)
        for env in _SHARED:
            by_trainers(report, server, env)
    report.finish()


if __name__ == "__main__":
    main()
