"""Contenders -> interleaved rounds -> medians -> ratios beside targets -> a table and JSON.

    report = Report("example", *cases_named_on_the_command_line)
    rates = report.compare("CartPole, 256 envs", {"envserver": timed(step, 256), "EnvPool": peer})
    report.row(target=4)
    report.finish()

`compare` and `record` keep figures in sections. `row` makes a row of the benchmark's table in
docs/performance.md from the latest section: our best figure, the best peer's, and their ratio.
Only rows are published, so declare few, and among them each case that a peer wins. `versus` is the
same, unpublished: for a target alone, or for the `geometric_mean` or `lowest` of many cases, which
`publish` then adds. `at_least` and `under` note any other target. `python -m benchmarks.publish`
writes the rows that `finish` saved between the page's <!-- example --> and <!-- /example -->.
Until then, all that has been measured is in build/benchmarks/unfinished/, in case the run fails.

A contender is a `Measure`: given seconds, it works that long and returns its figure. It must then
be at rest; one that spins while idle has to be stopped (SIGSTOP) or closed between its turns.
"""

import argparse
import contextlib
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.table import Column, Table

from benchmarks.timing import Measure, random_actions, rate, timed

__all__ = [
    "OURS",
    "ROOT",
    "Measure",
    "Report",
    "Row",
    "chosen_cases",
    "counted",
    "cpu_seconds",
    "geometric_mean",
    "interleave",
    "lowest",
    "random_actions",
    "rate",
    "short",
    "timed",
    "times",
]

OURS = "envserver"
ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "build" / "benchmarks"

_REST_WINDOW_S = 0.01
_REST_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class Figure:
    """The median of a contender's samples."""

    value: float
    unit: str
    samples: list[float]


@dataclass(frozen=True)
class Row:
    """A line of a published table."""

    case: str
    ours: Figure
    peer: str = ""
    theirs: Figure | None = None
    ratio: float = 0  # How many times better ours is, given a peer.
    headline: str = ""  # Its label in the README's chart, if it belongs there.


@dataclass(frozen=True)
class Target:
    """A measured value beside the bound that it should keep."""

    claim: str
    value: float
    bound: str
    target: float
    unit: str
    met: bool


class Report:
    """Prints figures as they are measured; `finish` prints the targets and saves everything."""

    def __init__(self, benchmark: str, *cases: str) -> None:
        """A run of some cases is saved apart from a whole one, as BENCHMARK-CASE-CASE."""
        self._name = "-".join([benchmark, *cases])
        self._command = " ".join([f"python -m benchmarks.{benchmark}", *sys.argv[1:]])
        self._hardware = hardware()
        self._sections: dict[str, dict[str, Figure]] = {}
        self._latest = ""
        self._rows: list[Row] = []
        self._targets: list[Target] = []
        self._console = Console(markup=False, highlight=False, emoji=False, width=100)
        self._console.print(self._hardware)

    def compare(
        self,
        section: str,
        contenders: Mapping[str, Measure],
        *,
        rounds: int = 5,
        seconds: float = 0.2,
        unit: str = "steps/s",
    ) -> dict[str, float]:
        """Measure the contenders in turn, print their medians, and return those by name."""
        samples = interleave(contenders, rounds=rounds, seconds=seconds)
        return {name: self.record(section, name, *row, unit=unit) for name, row in samples.items()}

    def record(self, section: str, name: str, *samples: float, unit: str) -> float:
        """Keep and print a figure measured some other way; return the samples' median."""
        if section not in self._sections:
            self._console.print(f"\n{section}", style="bold")
        value, self._latest = statistics.median(samples), section
        self._sections.setdefault(section, {})[name] = Figure(value, unit, list(samples))
        spread = f"({short(min(samples))} to {short(max(samples))})" if len(samples) > 1 else ""
        self._console.print(f"  {name:<52} {short(value):>8} {unit}  {spread}".rstrip())
        self._save()
        return value

    def versus(
        self,
        case: str = "",
        *,
        ours: str = OURS,
        peers: str | tuple[str, ...] = "",
        target: float | None = None,
    ) -> Row:
        """The latest section as a row, by default under its own title, with a target for its ratio.

        Ours is the figure named `ours`, or else the best whose name starts so. The peer's is the
        best whose name starts with `peers`: by default any that is not ours, and with () none. The
        best is the highest of a unit that ends in "/s", and else the lowest. A peer is named up to
        its first comma.
        """
        case, figures = case or self._latest, self._sections[self._latest]
        named = [ours] if ours in figures else [x for x in figures if x.startswith(ours)]
        mine = [figures[name] for name in named]
        unit = mine[0].unit
        power = 1 if unit.endswith("/s") else -1
        best = max((x for x in mine if x.unit == unit), key=lambda x: power * x.value)
        others = {
            name: figure
            for name, figure in figures.items()
            if figure.unit == unit
            and name.startswith(peers)
            and name not in named
            and (peers or not name.startswith((ours, OURS)))
        }
        if not (others or peers or target):
            return Row(case, best)
        peer = max(others, key=lambda name: power * others[name].value)
        ratio = (best.value / others[peer].value) ** power
        row = Row(case, best, peer.partition(",")[0], others[peer], ratio)
        if target:
            self.at_least(f"{case} / {row.peer}", ratio, target)
        return row

    def each_versus(self, **peers_and_target: Any) -> list[Row]:
        """`versus` for each of the latest section's figures that is named "envserver..."."""
        figures = self._sections[self._latest]
        return [
            self.versus(self._latest + name.removeprefix(OURS), ours=name, **peers_and_target)
            for name in figures
            if name.startswith(OURS)
        ]

    def row(self, case: str = "", **sides_and_target: Any) -> Row:
        """Publish what `versus` gives."""
        return self.publish(self.versus(case, **sides_and_target))

    def publish(self, row: Row, **changes: str) -> Row:
        """Add a row to the table, perhaps under another `case`, or with a `headline`."""
        self._rows.append(replace(row, **changes))
        self._save()
        return row

    def at_least(self, claim: str, value: float, target: float, unit: str = "x") -> None:
        """Note a value that should reach `target`."""
        self._targets.append(Target(claim, value, "at least", target, unit, bool(value >= target)))

    def under(self, claim: str, value: float, target: float, unit: str = "x") -> None:
        """Note a value that should stay below `target`."""
        self._targets.append(Target(claim, value, "under", target, unit, bool(value < target)))

    def finish(self) -> bool:
        """Print the targets, save build/benchmarks/NAME.json, and say whether all were met."""
        table = Table("", Column("measured", justify="right"), "target", "", box=None)
        for row in self._targets:
            measured, target = (f"{short(x)}{row.unit}" for x in (row.value, row.target))
            verdict, style = ("met", None) if row.met else ("MISSED", "red")
            table.add_row(row.claim, measured, f"{row.bound} {target}", verdict, style=style)
        if self._targets:
            self._console.print("", table)
        path = self._save().replace(RESULTS / f"{self._name}.json")
        self._console.print(f"\nSaved {path.relative_to(ROOT)}")
        return all(target.met for target in self._targets)

    def _save(self) -> Path:
        results = {
            "command": self._command,
            "hardware": self._hardware,
            "rows": [asdict(row) for row in self._rows],
            "sections": {
                section: {name: asdict(figure) for name, figure in figures.items()}
                for section, figures in self._sections.items()
            },
            "targets": [asdict(target) for target in self._targets],
        }
        path = RESULTS / "unfinished" / f"{self._name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")
        return path


def chosen_cases(benchmark: str, cases: Collection[str]) -> list[str]:
    """Those that the command line names, which may be none."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{benchmark}")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    names: list[str] = parser.parse_args().cases
    if unknown := set(names) - set(cases):
        parser.error(f"no case {', '.join(sorted(unknown))}; choose from {', '.join(cases)}")
    return names


def geometric_mean(case: str, rows: Sequence[Row]) -> Row:
    """Of the rows' medians. Its range is from the mean of their lowest turns to the highest's."""

    def mean(figures: list[Any]) -> Figure:
        ranks = zip(*(sorted(each.samples) for each in figures), strict=True)
        value = statistics.geometric_mean(each.value for each in figures)
        return Figure(value, figures[0].unit, [*map(statistics.geometric_mean, ranks)])

    peer = " or ".join(sorted({row.peer for row in rows}))
    ratio = statistics.geometric_mean(row.ratio for row in rows)
    return Row(case, mean([x.ours for x in rows]), peer, mean([x.theirs for x in rows]), ratio)


def lowest(rows: Sequence[Row]) -> Row:
    """The row in which we do worst."""
    return min(rows, key=lambda row: row.ratio)


def interleave(
    contenders: Mapping[str, Measure], *, rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Warm each contender up, then give each one turn a round, so that noise falls on all."""
    for measure in contenders.values():
        measure(seconds / 4)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            _await_rest()
            samples[name].append(float(measure(seconds)))
    return samples


def cpu_seconds(pid: int) -> float:
    """The processor time of all a process's threads, finer than the ticks that /proc reports."""
    return time.clock_gettime((~pid << 3) | 2)  # Linux's clock_getcpuclockid.


def _await_rest() -> None:
    """Wait until this process and its descendants are idle: a busy one slows the next turn."""
    deadline = time.monotonic() + _REST_TIMEOUT_S
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    while True:
        before = _cpu_seconds_by_pid(pids)
        time.sleep(_REST_WINDOW_S)
        after = _cpu_seconds_by_pid(pids)
        busy = [pid for pid in after if after[pid] - before.get(pid, 0) > _REST_WINDOW_S / 4]
        if not busy:
            return
        if time.monotonic() > deadline:
            raise RuntimeError(f"processes {busy} spin while idle; stop them between their turns")


def _cpu_seconds_by_pid(pids: list[int]) -> dict[int, float]:
    used = {}
    for pid in pids:
        with contextlib.suppress(OSError):  # It has exited.
            used[pid] = cpu_seconds(pid)
    return used


def hardware() -> str:
    """Describe this machine in one line."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    flags = cpu.get("flags", "").split()
    parts = [
        f"{len(os.sched_getaffinity(0))} cores of {cpu.get('model name', platform.machine())}",
        "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "",
        "virtual machine" if "hypervisor" in flags else "",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        f"Python {platform.python_version()}",
    ]
    return ", ".join(filter(None, parts))


def counted(count: int, noun: str = "env") -> str:
    """As in "1 env" and "1,024 envs"."""
    return f"{count:,} {noun}{'s' * (count > 1)}"


def short(value: float) -> str:
    """Three significant digits with a suffix: 1.23M."""
    rounded = float(f"{value:.3g}")
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(rounded) < float("inf"):
            return f"{rounded / size:.3g}{suffix}"
    return f"{rounded:.3g}"


def times(ratio: float) -> str:
    """Two significant digits, but three near 1, where a few percent decide who wins."""
    return f"{ratio:.2f}x" if 0.1 <= ratio < 2 else f"{short(float(f'{ratio:.2g}'))}x"
