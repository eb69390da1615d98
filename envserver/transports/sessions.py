"""A session: requests to one server, and their replies in the same order."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from msgspec import Struct

from envserver.protocol import calls, wire
from envserver.protocol import messages as m
from envserver.protocol.errors import EnvServerError, WorkerCrashed
from envserver.protocol.timeouts import SLICE_NS
from envserver.transports.handler import Awaited, Command, Outcome, PoolHandler
from envserver.transports.local import LocalTransport


class Request(Struct, eq=False):
    """Its frames never change, so that it can be sent again."""

    message: wire.Request
    frames: Sequence[bytes] = ()
    number: int | None = None  # For the session's own use.
    finish: Callable[[], Outcome] | None = None  # The same.
    outcome: Outcome | None = None


class Session(Protocol):
    """The caller appends to `pending`, and pops a request once it has used the outcome.

    Ctrl-C may interrupt any method: calling it again neither loses nor repeats a request.
    """

    address: str
    transport: str
    pending: deque[Request]

    def transmit(self) -> None:
        """Start the requests that have been appended."""

    def settle(self, wait_ms: int | None = None) -> Outcome | None:
        """The oldest request's outcome, if it comes in time. Raises if the server is lost."""

    def drop_rollout(self, number: int) -> None:
        """See Transport. It takes effect ahead of the pending requests."""

    def close(self) -> None:
        """Any thread may call it, at any time."""


def complete(session: Session, request: Request) -> Outcome:
    """Make one request and wait for it, dropping the outcomes of any before it."""
    session.pending.append(request)
    while session.pending:
        session.settle()
        session.pending.popleft()
    assert request.outcome
    return request.outcome


class LocalSession:
    """See Session. It reaches a server on this machine, through shared memory."""

    transport = "shm"

    def __init__(self, transport: LocalTransport, address: str) -> None:
        self.address = address
        self.pending: deque[Request] = deque()
        self._handler = PoolHandler(transport, network=False)
        self._queue = transport.queue

    def transmit(self) -> None:
        for request in self.pending:
            if request.outcome:
                continue
            in_turn = request is self.pending[0] and request.number is None
            if in_turn and isinstance(request.message, calls.Call):
                request.number = 0  # It is begun at most once.
                with self._noting_failure(request):
                    request.finish = self._handler.start_call(request.message, request.frames)
            if not isinstance(request.message, Awaited):
                return  # `settle` carries it out in its turn, and nothing may overtake it.
            if isinstance(request.message, Command):
                if request.number is None:
                    request.number = self._queue.turns
                if request.number == self._queue.turns:  # The queue says whether it has been rung.
                    with self._noting_failure(request):
                        self._handler.ring(request.message, request.frames)

    def settle(self, wait_ms: int | None = None) -> Outcome | None:
        self.transmit()
        request, mark = self.pending[0], self._queue.taken
        if request.outcome:
            return request.outcome
        try:
            with self._noting_failure(request):
                if request.finish:
                    request.outcome = request.finish()
                elif isinstance(message := request.message, calls.Call):  # It may have begun.
                    raise WorkerCrashed("a call was interrupted")
                elif wait_ms is not None and isinstance(message, Awaited):
                    request.outcome = self._handler.poll(message, min(wait_ms * 10**6, SLICE_NS))
                else:
                    request.outcome = self._handler.finish(message)  # type: ignore[arg-type]
        except BaseException:
            if not request.outcome:
                self._queue.put_back(mark)
            raise
        return request.outcome

    def drop_rollout(self, number: int) -> None:
        self._handler.transport.drop_rollout(number)

    def close(self) -> None:
        self._handler.transport.close()

    @contextlib.contextmanager
    def _noting_failure(self, request: Request) -> Iterator[None]:
        try:
            yield
        except EnvServerError as error:
            request.outcome = m.Failure.of(error), ()
