"""A line: requests to one server, and their replies in the same order."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from envserver.protocol import messages as m
from envserver.protocol import wire
from envserver.protocol.errors import EnvServerError
from envserver.transports.handler import Outcome, PoolHandler
from envserver.transports.local import LocalTransport

Watch = Callable[[], None] | None


class Call(Struct, eq=False):
    """One request. Its frames never change, so that it can be sent again."""

    request: wire.Request
    frames: Sequence[bytes] = ()
    buffers: Sequence[int] = ()  # Those whose results its reply holds.
    ticket: int | None = None  # The mirror's ticket that those results complete.
    number: int | None = None  # For the line's own use.
    outcome: Outcome | None = None


class Session(Protocol):
    """The caller appends to `pending`, and pops a call once it has used the outcome.

    Ctrl-C may interrupt any method: calling it again neither loses nor repeats a request.
    """

    address: str
    transport: str
    pending: deque[Call]

    def transmit(self) -> None:
        """Start the calls that have been appended."""

    def settle(self, watch: Watch = None) -> Outcome:
        """Wait for the outcome of the oldest call. Raises if the server is lost."""

    def close(self) -> None:
        """Any thread may call it, at any time."""


def complete(line: Session, call: Call) -> Outcome:
    """Make one call and wait for it, dropping the outcomes of any before it."""
    line.pending.append(call)
    while line.pending:
        outcome = line.settle()
        line.pending.popleft()
    return outcome


class LocalSession:
    """See Session. It reaches a server on this machine, through shared memory."""

    transport = "shm"

    def __init__(self, link: LocalTransport, address: str) -> None:
        self.address = address
        self.pending: deque[Call] = deque()
        self._proxy = PoolHandler(link)
        self._board = link.board

    def transmit(self) -> None:
        for call in self.pending:
            if call.outcome:
                continue
            if isinstance(call.request, wire.Step | wire.Reset):
                if call.number is None:
                    call.number = self._board.ticket
                if call.number == self._board.ticket:  # The board says whether it has been rung.
                    self._attempt(call, self._proxy.ring, call.request, call.frames)
            elif isinstance(call.request, m.Order | m.Revive):
                call.outcome = m.Done(), ()  # It stands if this is interrupted: never twice.
                self._attempt(call, self._proxy.finish, call.request)

    def settle(self, watch: Watch = None) -> Outcome:
        self.transmit()
        call = self.pending[0]
        while not call.outcome:
            self._attempt(call, self._proxy.finish, call.request)
        return call.outcome

    def close(self) -> None:
        self._proxy.link.close()

    def _attempt(self, call: Call, work: Callable[..., Outcome | None], *arguments: Any) -> None:
        try:
            call.outcome = work(*arguments)
        except EnvServerError as error:
            call.outcome = m.Failure.of(error), ()
