"""From one worker to every core, and from one trainer to 16: `python -m benchmarks.scaling`.

It also measures the costs that size a deployment (`benchmarks.sizing`). It draws
docs/images/scaling.png, prints its tables, and writes them into docs/scaling.md. Actions are as in
`benchmarks.core`.
"""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack

from matplotlib.axes import Axes

from benchmarks import plotting, sizing
from benchmarks.harness import ROOT, Report, hardware, short
from benchmarks.remote import remote_client
from benchmarks.serving import Server, doublings, running_server, running_trainers

Curves = dict[str, dict[int, float]]

_POOL_SIZES = {"CartPole-v1": 8192, "Acrobot-v1": 8192}
_TRAINER_COUNTS = doublings(16)
_PAGE = ROOT / "docs" / "scaling.md"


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


def sweeps_table(workers: Curves, trainers: Curves) -> str:
    """As Markdown."""
    rows = [
        [f"{count} {noun}{'s' * (count > 1)}", *(short(each[count]) for each in curves.values())]
        for noun, curves in (("worker", workers), ("trainer", trainers))
        for count in next(iter(curves.values()))
    ]
    return sizing.table(["Steps a second", *(f"`{env}`" for env in workers)], rows)


def publish(parts: Mapping[str, str]) -> None:
    """Print each part, and put it between the page's <!-- NAME --> and <!-- /NAME -->."""
    page = _PAGE.read_text("utf-8")
    for name, text in parts.items():
        print(f"\n{name.capitalize()}:\n{text}")
        before, _, after = re.split(f"<!-- /?{name} -->", page)
        page = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
    _PAGE.write_text(page, "utf-8")
    print(f"\nSaved {_PAGE.relative_to(ROOT)}")


def draw(workers: Curves, trainers: Curves) -> None:
    """Both sweeps side by side."""
    figure = plotting.new_figure(10, 4)
    left, right = figure.subplots(1, 2, sharey=True)
    _draw_curves(left, workers, "One trainer", "workers")
    _draw_curves(right, trainers, "All trainers together", "trainers")
    left.set(ylabel="env steps a second", ylim=(0, None))
    figure.legend(*left.get_legend_handles_labels(), loc="outside right center", frameon=False)
    plotting.save(figure, "scaling", hardware())


def _draw_curves(axes: Axes, curves: Curves, title: str, counted: str) -> None:
    axes.set_xscale("log", base=2)
    for env, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=env)
        axes.set_xticks(list(curve), labels=[str(count) for count in curve])
    axes.yaxis.set_major_formatter(plotting.SHORT_TICKS)
    axes.set(title=title, xlabel=counted)
    axes.grid(axis="y", alpha=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    """Measure, print, save and draw."""
    report = Report("scaling")
    cores = len(os.sched_getaffinity(0))
    counts = doublings(cores)
    with running_server() as server:
        workers = {env: by_workers(report, server, env, counts) for env in _POOL_SIZES}
        trainers = {env: by_trainers(report, server, env) for env in _POOL_SIZES}
        with remote_client(encrypted=True) as remote:
            costs = {x: sizing.measure(report, server.client, remote, x) for x in sizing.SUBJECTS}
    report.finish()
    draw(workers, trainers)
    publish(
        {
            "hardware": f"{hardware()}.\nNothing was measured on more than {cores} cores, or over "
            "any link but loopback.",
            "sweeps": sweeps_table(workers, trainers),
            "measured": sizing.measured_table(costs),
            "computed": sizing.computed_table(costs),
        }
    )


if __name__ == "__main__":
    main()
