"""What a tree of processes holds, and whether that has grown."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

_SHM = "/dev/shm/"
_STEADY_SECONDS = 0.5
_TIMEOUT_SECONDS = 20.0
# Python's and malloc's arenas fill unevenly.
_SLACK_BYTES = 4 << 20
_SLACK_SHARE = 0.1
# The coordinator starts asyncio's threads only as it needs them, up to this many.
_SLACK_COUNTS = {"threads": min(32, os.cpu_count() + 4)}


@dataclass
class Census:
    counts: dict
    memory: dict  # Private bytes, by process.
    names: dict
    holdings: list  # In words, to tell whose a leak is.

    def __str__(self):
        counts = ", ".join(f"{count:,} {name}" for name, count in self.counts.items())
        return f"{counts}, {sum(self.memory.values()) / 2**20:.1f} MiB of private memory"

    def growth_since(self, before):
        """In words. A process that was replaced meanwhile counts toward the total memory only."""
        grown = [
            f"{name} went from {before.counts[name]:,} to {count:,}"
            for name, count in self.counts.items()
            if count > before.counts[name] + _SLACK_COUNTS.get(name, 0)
        ]
        grown += [
            f"{self.names[each]} went from {before.memory[each]:,} to {size:,} bytes"
            for each, size in self.memory.items()
            if size > before.memory.get(each, size) + _SLACK_BYTES
        ]
        then, now = (sum(each.memory.values()) for each in (before, self))
        if now > then * (1 + _SLACK_SHARE):
            grown.append(f"memory went from {then:,} to {now:,} bytes")
        return grown and [*grown, "Before:", *before.holdings, "After:", *self.holdings]


def steady_census(root):
    """Of a psutil process and its descendants, once the counts have stopped changing."""
    deadline, census = time.monotonic() + _TIMEOUT_SECONDS, _take(root)
    while True:
        time.sleep(_STEADY_SECONDS)
        before, census = census, _take(root)
        if census.counts == before.counts:
            return census
        assert time.monotonic() < deadline, f"never at rest: {before}, then {census}"


def _take(root):
    """Segments have no names, so they last exactly as long as a process holds or maps them."""
    counts = dict.fromkeys(("processes", "threads", "descriptors"), 0)
    segments, memory, names, holdings = {}, {}, {}, []
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            counts["processes"] += 1
            counts["threads"] += process.num_threads()
            counts["descriptors"] += process.num_fds()
            names[process] = " ".join(process.cmdline()[1:5])
            usage = process.memory_info()
            memory[process] = usage.rss - usage.shared
            held = sorted(set(_segments(Path(f"/proc/{process.pid}"))))
            for inode, size in held:
                segments[inode] = max(size, segments.get(inode, 0))
            holdings.append(
                f"{names[process]}: {process.num_threads()} threads, {process.num_fds()} "
                f"descriptors, segments of {[size for _, size in held]} bytes"
            )
    counts["segments"], counts["shared bytes"] = len(segments), sum(segments.values())
    counts["names in /dev/shm"] = len(list(Path(_SHM).glob("envserver*")))
    return Census(counts, memory, names, holdings)


def _segments(proc):
    for link in (proc / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(_SHM):
                yield link.stat().st_ino, link.stat().st_size
    for line in (proc / "maps").read_text().splitlines():
        if _SHM in line:
            span, _, _, _, inode = line.split()[:5]
            start, end = (int(each, 16) for each in span.split("-"))
            yield int(inode), end - start
