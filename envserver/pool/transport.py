"""How a Client reaches its server, and a Pool its workers, whatever lies between."""

import mmap
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from envserver._native.queue import CommandQueue
from envserver.protocol import calls
from envserver.protocol import messages as m
from envserver.protocol.replay_messages import Map
from envserver.shm.layout import Layout

Frame: TypeAlias = bytes | bytearray | memoryview  # Contiguous bytes.
Rows: TypeAlias = NDArray[np.uint8]  # One for each env that a call names.
Which: TypeAlias = int | tuple[int, ...] | None  # A batch's handle, some buffers, or all.
Done: TypeAlias = Callable[[int], Any]  # Waits up to so many nanoseconds; true if it is over.


class Reply(NamedTuple):
    """Every worker's answer to a call. Rows and items are in the order of its ids."""

    rows: Rows
    items: list[bytes]
    payloads: list[bytes]


# Waits for a call's reply. After Ctrl-C it may be called again, until another call starts.
Finish: TypeAlias = Callable[[], Reply]


class Transport(Protocol):
    """A command queue, and whatever answers the commands that are rung on it.

    Each slot of the layout is a worker, or a remote server whose results are mirrored here.
    Waits raise WorkerCrashed, StepTimeout or ServerUnavailable, and never hang.
    """

    name: str
    layout: Layout
    memory: mmap.mmap
    queue: CommandQueue
    direct: bool  # Workers follow the queue themselves; otherwise `flush` and `wait` move it.
    closed: bool

    def flush(self, together: bool) -> None:
        """Pass on the commands rung since the last call. `together`: they are awaited as one."""

    def wait(self, done: Done, which: Which) -> Any:
        """Return what `done` does, once that is true. It depends on no other buffers."""

    def start_call(self, call: calls.Call, rows: Rows | None, shape: tuple[int, int]) -> Finish:
        """Queue a call after the commands already rung. It sends or gets rows of `shape`."""

    def drop_rollout(self, number: int) -> None:
        """Have the workers stop this rollout after the step that they are in. It does not wait."""

    def revive(self) -> None:
        """After a failure, replace what died. Every command rung so far will then complete."""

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

    def map(self, request: Map) -> tuple[socket.socket, int] | None:
        """A stream that ends with the replay's process, and its segment's descriptor; or None."""

    def close(self) -> None:
        """Any thread may call it, at any time."""


class Backend(Protocol):
    """One server, or several that act as one. Any thread may call it."""

    address: str
    embedded: bool = False

    def open(self, request: m.Open) -> Transport:
        """Lease a pool."""

    def ask(self, request: m.GetStatus | m.ListEnvs) -> m.Reply:
        """A question about the server."""

    def replay_channel(self) -> Channel:
        """A new channel, which its caller must close."""

    def close(self) -> None:
        """Called after its pools have closed. Most have nothing of their own to close."""
        return
