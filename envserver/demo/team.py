"""Several trainer processes on one server, and their progress as one stream."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import IO

import msgspec

from envserver.demo.trainer import Progress

_Lines = queue.SimpleQueue[tuple[str, bytes]]


@contextlib.contextmanager
def running_trainers(
    address: str, seeds: Mapping[str, int], max_updates: int
) -> Iterator[Iterator[tuple[str, Progress]]]:
    """Start a trainer for each label in `seeds`; on leaving, end those that still run."""
    # The trainers' matrices are small: more BLAS threads would only take cores from the workers.
    environment = os.environ | {"ENVSERVER_ADDRESS": address, "OPENBLAS_NUM_THREADS": "1"}
    lines: _Lines = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        for label, seed in seeds.items():
            options = [f"--label={label}", f"--seed={seed}", f"--max-updates={max_updates}"]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "envserver.demo", "--json", *options],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                env=environment,
                process_group=0,  # Ctrl-C reaches this process alone, which ends the others.
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            arguments = (label, process.stdout, lines)
            threading.Thread(target=_forward, args=arguments, daemon=True).start()
        yield _decode(lines, len(seeds))


def _forward(label: str, output: IO[bytes], lines: _Lines) -> None:
    with output:
        for line in output:
            lines.put((label, line))
    lines.put((label, b""))


def _decode(lines: _Lines, running: int) -> Iterator[tuple[str, Progress]]:
    while running:
        label, line = lines.get()
        if line:
            yield label, msgspec.json.decode(line, type=Progress)
        else:
            running -= 1
