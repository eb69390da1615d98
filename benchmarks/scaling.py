"""From one worker to every core, and from one trainer to 16: `python -m benchmarks.scaling`.

Draws docs/images/scaling.png, and prints the two figures that size a deployment: what a step of
each built-in env costs one core, and how many bytes it moves. Actions are as in `benchmarks.core`.
"""

import functools
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing

import numpy as np
from matplotlib.axes import Axes

from benchmarks import plotting
from benchmarks.harness import Report, hardware
from benchmarks.serving import Server, doublings, running_server, running_trainers
from envserver.cli._bench_loop import random_policy
from envserver.server.catalog import builtin_envs
from envserver.worker.probe import bare_rate

Curves = dict[str, dict[int, float]]

_POOL_SIZES = {"CartPole-v1": 8192, "Acrobot-v1": 8192, "Catch-v0": 256}
_TRAINER_COUNTS = doublings(16)
_SIZING_ENVS = 1024
_SIZING_STEPS = 1000


def by_workers(report: Report, server: Server, env: str, counts: list[int]) -> dict[int, float]:
    """One trainer's rate. The pool grows with its workers, so that each has the same load."""
    with ExitStack() as stack:
        pools = {
            f"workers={count}": stack.enter_context(
                server.pool(env, _POOL_SIZES[env] * count, workers=count)
            )
            for count in counts
        }
        rates = report.compare(f"{env}, one trainer, {_POOL_SIZES[env]:,} envs a worker", pools)
    return dict(zip(counts, rates.values(), strict=True))


def by_trainers(report: Report, server: Server, env: str) -> dict[int, float]:
    """The total rate of several trainers, each with a pool of its own and default workers."""
    with running_trainers(server, max(_TRAINER_COUNTS), env, _POOL_SIZES[env]) as trainers:
        teams = {f"trainers={count}": trainers.first(count) for count in _TRAINER_COUNTS}
        section = f"{env}, in total, {_POOL_SIZES[env]:,} envs a trainer"
        contenders = {name: team.rate for name, team in teams.items()}
        rates = report.compare(section, contenders, rounds=3, seconds=0.3)
    name, team = teams.popitem()
    report.record(section, f"the slowest with {name}", 100 * team.slowest_share(), unit="%")
    return dict(zip(_TRAINER_COUNTS, rates.values(), strict=True))


def sizing(report: Report, server: Server) -> None:
    """Each built-in env's cost and traffic for one step."""
    libraries = builtin_envs()
    costs = {name: functools.partial(_nanoseconds, name) for name in libraries}
    report.compare("Cost of a step on one core, no server", costs, seconds=0.05, unit="ns")
    for name in libraries:
        report.record("Results of a step", name, _bytes_per_step(server, name), unit="bytes")


def _nanoseconds(env: str, seconds: float) -> float:
    return 1e9 / bare_rate(builtin_envs()[env], _SIZING_ENVS, seconds)


def _bytes_per_step(server: Server, env: str) -> float:
    """The size of the arrays that a trainer receives, ended episodes included, on average."""
    with closing(server.client.open(env, num_envs=64, buffers=1)) as pool:
        policy = random_policy(pool)
        batch, total = pool.reset(seed=0), 0
        for _ in range(_SIZING_STEPS):
            batch = pool.step(policy(batch))
            ended = batch.ended
            total += _size(batch.obs, batch.reward, batch.terminated, batch.truncated)
            total += _size(batch.mask, batch.player)
            total += _size(ended.env_ids, ended.obs, ended.mask, ended.returns, ended.lengths)
        return total / _SIZING_STEPS / pool.num_envs


def _size(*fields: object) -> int:
    return sum(
        _size(*field.values()) if isinstance(field, Mapping) else np.asarray(field).nbytes
        for field in fields
        if field is not None
    )


def draw(workers: Curves, trainers: Curves) -> None:
    """Both sweeps side by side."""
    figure = plotting.new_figure(10, 4)
    left, right = figure.subplots(1, 2, sharey=True)
    _draw_curves(left, workers, "One trainer", "workers")
    _draw_curves(right, trainers, "All trainers together", "trainers")
    left.set_ylabel("env steps a second")
    figure.legend(*left.get_legend_handles_labels(), loc="outside right center", frameon=False)
    plotting.save(figure, "scaling", hardware())


def _draw_curves(axes: Axes, curves: Curves, title: str, counted: str) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    for env, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=env)
        axes.set_xticks(list(curve), labels=[str(count) for count in curve])
    axes.yaxis.set_major_formatter(plotting.SHORT_TICKS)
    axes.set(title=title, xlabel=counted)
    axes.grid(axis="y", which="both", alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    """Measure, print, save and draw."""
    report = Report("scaling")
    counts = doublings(len(os.sched_getaffinity(0)))
    with running_server() as server:
        workers = {env: by_workers(report, server, env, counts) for env in _POOL_SIZES}
        trainers = {env: by_trainers(report, server, env) for env in _POOL_SIZES}
        sizing(report, server)
    report.finish()
    draw(workers, trainers)


if __name__ == "__main__":
    main()
