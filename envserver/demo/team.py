"""Several trainer processes on one server, and their progress on the screen."""

import contextlib
import os
import select
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import rich.progress

from envserver.demo.trainer import BEST_RETURN, Progress


def run_trainers(address: str, seeds: Mapping[str, int], max_updates: int) -> dict[str, Progress]:
    """Run and show a trainer for each label in `seeds`; return the last progress of each."""
    # The trainers' matrices are small: more BLAS threads would only take cores from the workers.
    environment = os.environ | {"ENVSERVER_ADDRESS": address, "OPENBLAS_NUM_THREADS": "1"}
    labels = {}  # By each trainer's output.
    with contextlib.ExitStack() as stack:
        for label, seed in seeds.items():
            options = [f"--label={label}", f"--seed={seed}", f"--max-updates={max_updates}"]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "envserver.demo", "--json", *options],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                bufsize=0,  # `select` would not see a line in a buffer.
                env=environment,
                process_group=0,  # Ctrl-C reaches this process alone, which ends the others.
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            labels[process.stdout] = label
        return _show(seeds, _follow(labels))


def _follow(labels: dict[Any, str]) -> Iterator[tuple[str, Progress]]:
    """Each trainer's reports as they come, until every output has ended."""
    while labels:
        for output in select.select(list(labels), [], [])[0]:
            if line := output.readline():
                yield labels[output], msgspec.json.decode(line, type=Progress)
            else:
                del labels[output]


def _show(labels: Iterable[str], events: Iterable[tuple[str, Progress]]) -> dict[str, Progress]:
    """Live bars on a terminal, and plain lines anywhere else."""
    latest: dict[str, Progress] = {}
    if not rich.get_console().is_terminal:
        for label, progress in events:
            latest[label] = progress
            progress.print_lines(label)
        return latest
    with rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TextColumn("{task.fields[note]}", markup=False),
    ) as bars:
        tasks = {name: bars.add_task(name, total=BEST_RETURN, note="starting") for name in labels}
        for label, progress in events:
            latest[label] = progress
            if progress.state == "training":
                bars.update(tasks[label], completed=progress.mean_return, note=progress.describe())
    for label, progress in latest.items():
        progress.print_lines(label)
    return latest
