"""The cores and memory that this process may really use, under cgroup v1 or v2."""

import os
from collections.abc import Iterator
from pathlib import Path

_MEMORY_SHARE = 0.8  # The rest is left for the trainers and the system.


def core_budget(root: Path = Path("/")) -> int:
    """The smaller of the CPU affinity and the quota, in whole cores and at least one."""
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups(root, "cpu"):
        v1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        limit = _numbers(group / "cpu.max") or v1
        if len(limit) == 2:
            cores = min(cores, limit[0] // limit[1])
    return max(1, cores)


def memory_budget(root: Path = Path("/")) -> int:
    """Most of the smaller of physical memory and the cgroup's limit, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return int(min(limits) * _MEMORY_SHARE)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, any of which may hold the limit."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each


def _numbers(path: Path) -> list[int]:
    """Without "max" and -1, which mean no limit."""
    return [int(word) for word in read(path).split() if word.isdigit()]


def read(path: Path | str) -> str:
    """A file of the kernel's, or nothing if it lacks that one."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
