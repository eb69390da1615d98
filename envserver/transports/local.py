"""A server on this machine: pools in shared memory."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Sequence

from envserver._native.board import CommandQueue
from envserver.pool.batch import Batch, Ended
from envserver.pool.transport import SLICE_NS, Channel, Timeout
from envserver.protocol import messages as m
from envserver.shm import segment
from envserver.shm.layout import Layout
from envserver.transports.connection import Connection, NobodyListening
from envserver.transports.replay_channel import LocalChannel

_RETRY_SECONDS = 0.005
_START_SECONDS = 120.0  # Beyond the step timeouts of its two stages: the server gives up first.


class LocalBackend:
    """See Backend. It keeps no connection of its own, so it outlives a restart of the server."""

    embedded = False

    def __init__(self, path: str, timeout: float) -> None:
        self.path = path
        self.address = f"ipc://{path}"
        self.timeout = timeout

    def await_server(self, watch: Callable[[], None] = lambda: None) -> None:
        """Give a server that is just starting the length of the timeout."""
        patience = Timeout(self.timeout)
        while True:
            try:
                return Connection(self.path, self.timeout).close()
            except NobodyListening:
                watch()
                if patience.is_spent():
                    raise
            time.sleep(_RETRY_SECONDS)

    def open(self, request: m.Open) -> "LocalTransport":
        connection = Connection(self.path, self.timeout)
        try:
            return LocalTransport(connection, request)
        except BaseException:
            connection.close()
            raise

    def ask(self, request: m.GetStatus | m.ListEnvs) -> m.Reply:
        with contextlib.closing(Connection(self.path, self.timeout)) as connection:
            return connection.ask(request)

    def replay_channel(self) -> Channel:
        return LocalChannel(self.path, self.timeout)

    def close(self) -> None:
        pass


class LocalTransport:
    """See Transport. `descriptor` is the segment's, for a process that should map it too."""

    transport = "shm"
    direct = True

    def __init__(self, connection: Connection, request: m.Open) -> None:
        self._connection = connection
        self._step_timeout = request.step_timeout
        self._start_timeout = 2 * request.step_timeout + _START_SECONDS
        self._order_numbers = itertools.count(1)
        self.layout = Layout(m.expect(connection.ask(request, self._start_timeout), m.Opened).plan)
        self.descriptor = connection.segment_descriptor()
        self.memory = segment.adopt(os.dup(self.descriptor))
        self.board = CommandQueue(self.memory, self.layout, Batch, Ended)

    def flush(self) -> None:
        pass

    def wait(self, ticket: int, watch: Callable[[], None] | None = None) -> None:
        patience = Timeout(self._step_timeout)
        while not self.board.wait(ticket, SLICE_NS):
            if self._connection.take_alert():
                m.expect(self._connection.ask(m.Check()), m.Done)
            if watch:
                watch()
            if patience.is_spent() and self.board.late(ticket):
                self._abort(ticket)
                patience = Timeout(self._step_timeout)

    def order(self, orders: Sequence[m.Order]) -> Sequence[m.Answer]:
        self.wait(self.board.ticket)
        # The message goes first: a worker that has been rung waits for it, come what may.
        number = next(self._order_numbers)
        posted = self._connection.post(m.Orders(number, tuple(orders)))
        ticket = self.board.order(number)
        timeout = self._step_timeout
        while not (reply := self._connection.reply_to(posted, timeout)) and self.board.late(ticket):
            self._abort(ticket)
        return m.expect(reply or self._connection.await_reply(posted), m.Answers).answers

    def revive(self) -> None:
        m.expect(self._connection.ask(m.Revive(), self._start_timeout), m.Done)

    def close(self) -> None:
        self._connection.close(m.Close())

    def _abort(self, ticket: int) -> None:
        """Raises StepTimeout, unless the late workers are replacements that are still starting."""
        m.expect(self._connection.ask(m.Abort(tuple(self.board.late(ticket)))), m.Done)
