"""The memory that processes really use, and whether the kernel has killed any for lack of it.

Paths here are plain strings. pathlib interns each part of one, so every pid would add to the
interpreter's table of strings, from which Python 3.12 removes nothing.
"""

import contextlib
import math
import os
import re
import time

from envserver.server.machine import read

_RECENT_SECONDS = 5.0
# A line of /proc/PID/maps. The server's files have no name, which shows as "#", or have its own.
_ENVS_SHARED = re.compile(
    r"^(\w+)-(\w+) ...s .* /(?:dev/zero|SYSV|(?:dev/shm/|memfd:)(?!#|envserver-))", re.MULTILINE
)


def used_by(pid: int) -> int:
    """The bytes of a process and its descendants, with those that are swapped out."""
    family = [pid]
    for member in family:
        with contextlib.suppress(OSError):  # It has just ended.
            for thread in os.listdir(f"/proc/{member}/task"):
                family += map(int, read(f"/proc/{member}/task/{thread}/children").split())
    if len(family) == 1:
        return _used(pid, "status", "RssAnon|VmSwap", "RssShmem")
    # Forks share pages, which only this slower file counts once.
    return sum(_used(each, "smaps_rollup", "Pss_Anon|SwapPss", "Pss_Shmem") for each in family)


def _used(pid: int, file: str, private: str, shared: str) -> int:
    """With shared memory of the env's own. The server's segments are counted elsewhere."""
    path, spans = f"/proc/{pid}/{file}", _ENVS_SHARED.findall(read(f"/proc/{pid}/maps"))
    mapped = sum(int(end, 16) - int(start, 16) for start, end in spans)
    return (_add_up(path, private) << 10) + (mapped and min(mapped, _add_up(path, shared) << 10))


def sacrifice_first(pid: int) -> None:
    """When memory runs out, the kernel will pick this process or a child of it before others."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as file:
        file.write("1000")  # It fails where /proc is read-only.


class _OomKills:
    """The kernel counts them for the whole machine, and does not say whom it killed."""

    def __init__(self) -> None:
        self._count = _add_up("/proc/vmstat", "oom_kill")
        self._changed_at = -math.inf

    def refresh(self) -> None:
        """Call it every few seconds, so that an old kill does not look new."""
        if (count := _add_up("/proc/vmstat", "oom_kill")) != self._count:
            self._count, self._changed_at = count, time.monotonic()

    def any_recent(self) -> bool:
        self.refresh()
        return time.monotonic() - self._changed_at < _RECENT_SECONDS


def _add_up(path: str, fields: str) -> int:
    return sum(map(int, re.findall(rf"^(?:{fields}):?\s+(\d+)", read(path), re.MULTILINE)))


oom_kills = _OomKills()
