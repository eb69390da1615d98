"""Ends all that a worker has started, even what has left its process group and lost its parent.

Each worker gets a mark that its descendants inherit: a value of RLIMIT_LOCKS, which Linux keeps
and no longer enforces. Unlike a variable of the environment, no launcher drops it.

`python -m envserver.server.descendants SERVER` does the same for a server that was killed.
"""

import contextlib
import os
import resource
import secrets
import signal
import subprocess
import sys
from collections.abc import Container

from envserver.protocol.processes import python_command

_RLIMIT_LOCKS = 10
_PIDS = 1 << 22  # Linux has no more.
_SERVER = (1 << 62) + secrets.randbits(40) * _PIDS  # A mark is this plus a worker's pid.


class _Watcher:
    """While there are workers, a shell waits for this process to die, and then ends the marked."""

    def __init__(self) -> None:
        self._workers = 0

    def __enter__(self) -> None:
        if not self._workers:
            sweep = python_command(__name__, str(_SERVER))
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", 'read _; exec "$@"', "envserver-watcher", *sweep],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        self._workers += 1

    def __exit__(self, *_: object) -> None:
        self._workers -= 1
        if not self._workers:
            with self._shell:
                self._shell.kill()


watcher = _Watcher()


def mark(worker: int) -> None:
    """Call it before the worker runs any env code."""
    with contextlib.suppress(OSError, ValueError):  # Then only its process group ends with it.
        hard = resource.prlimit(worker, _RLIMIT_LOCKS)[1]
        resource.prlimit(worker, _RLIMIT_LOCKS, (_SERVER + worker, hard))


def kill(worker: int) -> None:
    """Call it before the worker is reaped, while no other can have its pid."""
    _kill_marked([_SERVER + worker])


def _kill_marked(marks: Container[int]) -> None:
    killed: set[int] = set()
    while found := {pid for pid in _pids() - killed if _kill_if_marked(pid, marks)}:
        killed |= found  # One may have forked since they were listed, so look again.


def _pids() -> set[int]:
    return set(map(int, filter(str.isdigit, os.listdir("/proc"))))


def _kill_if_marked(pid: int, marks: Container[int]) -> bool:
    """The signal follows the check at once, so that the pid has no time to pass to another."""
    with contextlib.suppress(OSError):  # It has ended, or is another user's.
        if resource.prlimit(pid, _RLIMIT_LOCKS)[0] in marks:
            os.kill(pid, signal.SIGKILL)
            return True
    return False


if __name__ == "__main__":
    _kill_marked(range(int(sys.argv[1]), int(sys.argv[1]) + _PIDS))
