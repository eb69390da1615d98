"""A contender in a process of its own: one line of JSON in, one line of JSON out.

Between requests the child is blocked on its input, so it takes no time from the others.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parent.parent


class Child:
    """The parent's end of a process that runs `answer_requests`."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def ask(self, **request: object) -> None:
        """Send the keyword arguments of one call."""
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def answer(self) -> float:
        """Wait for the result of the oldest call."""
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self._process.args!r} exited with {self._process.wait()}")
        return float(line)


@contextlib.contextmanager
def running_child(
    module: str,
    *arguments: str,
    python: Path = Path(sys.executable),
    cwd: Path | None = None,
    root: Path = _ROOT,
) -> Iterator[Child]:
    """Run `python -m module arguments`; it exits when its input is closed, on leaving."""
    inherited = os.environ.get("PYTHONPATH") if python == Path(sys.executable) else None
    with subprocess.Popen(
        [str(python), "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), inherited]))},
    ) as process:
        try:
            yield Child(process)
        finally:
            assert process.stdin is not None
            process.stdin.close()


def answer_requests(call: Callable[..., Any]) -> None:
    """The child's main loop."""
    for line in sys.stdin:
        print(float(call(**json.loads(line))), flush=True)
