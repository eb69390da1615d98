"""How a Client reaches its server, and a Pool its workers, whatever lies between."""

import mmap
import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from envserver._native.board import CommandQueue
from envserver.protocol import messages as m
from envserver.shm.layout import Layout

SLICE_NS = 50_000_000  # A wait looks up this often, for signals and deaths.

Frame: TypeAlias = bytes | bytearray | memoryview  # Contiguous bytes.


class Transport(Protocol):
    """A board, and whatever answers the commands that are rung on it.

    Each slot of the layout is a worker, or a remote server whose results are mirrored here.
    Waits raise WorkerCrashed, StepTimeout or ServerUnavailable, and never hang.
    """

    transport: str
    layout: Layout
    memory: mmap.mmap
    board: CommandQueue
    direct: bool  # Workers ring the board themselves; otherwise only `flush` and `wait` move it.

    def flush(self) -> None:
        """Pass on the commands rung since the last call."""

    def wait(self, ticket: int, watch: Callable[[], None] | None = None) -> None:
        """Return once every slot has completed `ticket`. `watch` is called between slices."""

    def order(self, orders: Sequence[m.Order]) -> Sequence[m.Answer]:
        """Have each slot carry out its order, after the commands already rung."""

    def revive(self) -> None:
        """After a failure, replace what died. Every ticket rung so far will then complete."""

    def close(self) -> None:
        """Free the pool, and wait until the server has. Any thread may call it, at any time."""


class Channel(Protocol):
    """Requests about a server's replays, which whatever lies between may pass on unread.

    Each header says all that its request needs, so a new channel can take a lost one's place.
    """

    def call(self, header: bytes, frames: Sequence[Frame]) -> tuple[bytes, list[Frame]]:
        """One request and its reply, within the server's timeout; one thread at a time.

        A refusal is a reply like any other. It raises an EnvServerError if there is no reply.
        The frames that it returns are the caller's to keep.
        """

    def close(self) -> None:
        """Any thread may call it, at any time."""


class Backend(Protocol):
    """One server, or several that act as one. Any thread may call it."""

    address: str
    embedded: bool

    def open(self, request: m.Open) -> Transport:
        """Lease a pool."""

    def ask(self, request: m.GetStatus | m.ListEnvs) -> m.Reply:
        """A question about the server."""

    def replay_channel(self) -> Channel:
        """A new channel, which its caller must close."""

    def close(self) -> None:
        """Called after its links have closed."""


class Timeout:
    """A time limit that does not run while this process is suspended."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._looked_at = time.monotonic()

    def is_spent(self) -> bool:
        """Call it after each slice of a wait."""
        before, self._looked_at = self._looked_at, time.monotonic()
        self._left -= min(self._looked_at - before, 1.0)
        return self._left <= 0
