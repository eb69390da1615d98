"""A server on this machine: pools in shared memory."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from envserver._native.queue import CommandQueue
from envserver.pool.transport import Backend, Channel, Done, Finish, Rows, Which
from envserver.protocol import calls
from envserver.protocol import messages as m
from envserver.protocol.errors import ServerUnavailable
from envserver.protocol.timeouts import SLICE_NS, Timeout
from envserver.shm import segment
from envserver.shm.layout import Layout
from envserver.shm.mailbox import Mailbox
from envserver.transports.caller import Caller
from envserver.transports.connection import Connection, NobodyListening
from envserver.transports.replay_channel import LocalChannel

_RETRY_SECONDS = 0.005
_START_SECONDS = 120.0  # Beyond the step timeouts of its two stages: the server gives up first.


class LocalBackend(Backend):
    """It keeps no connection of its own, so it outlives a restart of the server.

    If it `waits`, an absent server has the length of the timeout in which to start.
    """

    def __init__(
        self, path: str, timeout: float, *, waits: bool = False, embedded: bool = False
    ) -> None:
        self.address, self.embedded = f"ipc://{path}", embedded
        self._path, self._timeout, self._waits = path, timeout, waits

    def connect(self, watch: Callable[[], None] = lambda: None) -> Connection:
        """`watch` may raise, to end the wait."""
        limit = Timeout(self._timeout)
        while True:
            try:
                return Connection(self._path, self._timeout)
            except NobodyListening as error:
                watch()
                if not self._waits or limit.is_spent():
                    raise ServerUnavailable(*error.args) from None
            time.sleep(_RETRY_SECONDS)

    def open(self, request: m.Open) -> "LocalTransport":
        connection = self.connect()
        try:
            return LocalTransport(connection, request)
        except BaseException:
            connection.close()
            raise

    def ask(self, request: m.GetStatus | m.ListEnvs) -> m.Reply:
        with contextlib.closing(self.connect()) as connection:
            return connection.ask(request)

    def replay_channel(self) -> Channel:
        if self._waits:
            self.connect().close()
        return LocalChannel(self._path, self._timeout)


class LocalTransport:
    """See Transport. `descriptor` is the segment's, for a process that should map it too."""

    name = "shm"
    direct = True

    def __init__(self, connection: Connection, request: m.Open) -> None:
        self.closed = False
        self._connection = connection
        self._reserved: dict[str, int] = {}  # From the server's memory budget, by purpose.
        self._step_timeout = request.step_timeout
        self._start_timeout = 2 * request.step_timeout + _START_SECONDS
        self._alerts_checked = 0
        self._timeouts: dict[int, tuple[int, Timeout]] = {}  # By slot, with its progress then.
        self.layout = Layout(m.expect(connection.ask(request, self._start_timeout), m.Opened).plan)
        self.descriptor, mailbox = connection.descriptors(2)
        self.memory = segment.adopt(os.dup(self.descriptor))
        self.queue = CommandQueue(self.memory, self.layout)
        self._mailbox = Mailbox(os.dup(mailbox), self.layout.plan.slots)
        self._caller = Caller(self.layout, self.queue, self._mailbox)

    def flush(self, together: bool) -> None:
        pass

    def wait(self, done: Done, which: Which) -> Any:
        if self.layout.plan.batch_size:  # `done` may be true at once, without the late envs.
            self.check(self.queue.late(which))
        while not (result := done(SLICE_NS)):
            self.check(self.queue.late(which))
        return result

    def start_call(self, call: calls.Call, rows: Rows | None, shape: tuple[int, int]) -> Finish:
        self.reserve(call.memory_bytes(self.layout.plan), "the policy and its rollout")
        return self._caller.start(call, rows, shape, self._await_answers)

    def reserve(self, size: int, purpose: str) -> None:
        """Until the pool closes, the server counts the most that was asked for each purpose."""
        if size > self._reserved.get(purpose, 0):
            sizes = self._reserved | {purpose: size}
            request = m.Reserve(min(sum(sizes.values()), 2**63), purpose)
            m.expect(self._connection.ask(request), m.Done)
            self._reserved = sizes

    def check(self, late: list[int]) -> None:
        """Raise if the pool has failed, or if one of these slots has done nothing for too long."""
        if (alerts := self._connection.count_alerts()) != self._alerts_checked:
            m.expect(self._connection.ask(m.Check()), m.Done)
            self._alerts_checked = alerts
        if not self.queue.unanswered():
            self._caller.catch_up()
        progress, stuck = self.queue.progress(), []
        for slot in late:
            if slot not in self._timeouts or self._timeouts[slot][0] != progress[slot]:
                self._timeouts[slot] = progress[slot], Timeout(self._step_timeout)
            elif self._timeouts[slot][1].is_spent():
                stuck.append(slot)
                del self._timeouts[slot]
        if stuck:  # It raises StepTimeout, unless they are replacements that are still starting.
            m.expect(self._connection.ask(m.Abort(tuple(stuck))), m.Done)

    def drop_rollout(self, number: int) -> None:
        self._mailbox.drop_rollout(number)

    def revive(self) -> None:
        self._caller.catch_up()
        m.expect(self._connection.ask(m.Revive(), self._start_timeout), m.Done)

    def close(self) -> None:
        self.closed = True
        self._connection.close(m.Close())

    def _await_answers(self) -> None:
        while not self.queue.wait_for_answers(SLICE_NS):
            self.check(self.queue.unanswered())
