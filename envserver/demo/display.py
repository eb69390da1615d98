"""Trainers' progress for a person: live bars on a terminal, plain lines anywhere else."""

from collections.abc import Iterable, Iterator

import rich.progress
from rich.console import Console

from envserver.demo.trainer import BEST_RETURN, Progress

_UPDATES_PER_LINE = 5


def show(labels: Iterable[str], events: Iterable[tuple[str, Progress]]) -> dict[str, Progress]:
    """Display each (label, progress) as it comes; return the last one of each trainer."""
    console = Console()
    if not console.is_terminal:
        return dict(_with_lines(events))
    latest = dict(_with_bars(console, labels, events))
    for label, progress in latest.items():
        print_lines(label, progress)
    return latest


def print_lines(label: str, progress: Progress) -> None:
    """Print the transport at the start, then every few updates, and the verdict."""
    name = label if label.isprintable() else ascii(label)
    training = progress.state == "training"
    if training and progress.updates == 1:
        print(f"{name}: transport {progress.transport}", flush=True)
    if not training or progress.updates % _UPDATES_PER_LINE == 1:
        print(f"{name}: {progress.describe()}", flush=True)


def _with_lines(events: Iterable[tuple[str, Progress]]) -> Iterator[tuple[str, Progress]]:
    for event in events:
        print_lines(*event)
        yield event


def _with_bars(
    console: Console, labels: Iterable[str], events: Iterable[tuple[str, Progress]]
) -> Iterator[tuple[str, Progress]]:
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TextColumn("{task.fields[note]}", markup=False),
        console=console,
    ) as bars:
        tasks = {name: bars.add_task(name, total=BEST_RETURN, note="starting") for name in labels}
        for label, progress in events:
            if progress.state == "training":
                bars.update(tasks[label], completed=progress.mean_return, note=progress.describe())
            yield label, progress
