"""Calls to the workers of a segment on this machine, through its mailbox."""

from collections.abc import Callable

import numpy as np

from envserver._native.queue import CommandQueue
from envserver.pool.transport import Reply, Rows
from envserver.protocol import calls
from envserver.protocol import messages as m
from envserver.shm.layout import Layout
from envserver.shm.mailbox import Mailbox
from envserver.transports.routing import Routes

_NO_ROWS = np.empty((0, 0), np.uint8)


class Caller:
    def __init__(self, layout: Layout, queue: CommandQueue, mailbox: Mailbox) -> None:
        self._routes, self._queue, self._mailbox = Routes(layout), queue, mailbox

    def call(
        self, call: calls.Call, rows: Rows | None, shape: tuple[int, int], wait: Callable[[], None]
    ) -> Reply:
        """See Transport. `wait` returns once every call so far has been answered."""
        mailbox, slots = self._mailbox, self._routes.slots(call.ids)
        wait()  # An interrupted call may still be using the mailbox.
        table = np.frombuffer(mailbox.post(call, shape[0] * shape[1]), np.uint8).reshape(shape)
        if rows is not None:
            table[...] = rows
        self._queue.call(slots)
        wait()
        returned = table.copy() if rows is None else _NO_ROWS
        answers = {slot: mailbox.take_answer(slot) for slot in slots}
        failures = [each for each in answers.values() if isinstance(each, m.Failure)]
        crashes = [each for each in failures if each.kind == "WorkerCrashed"]
        if call.lasting and not crashes:  # A refusal by some envs leaves the others set.
            mailbox.remember((call, bytearray(table)))
        mailbox.finish()
        if failures:
            raise (crashes or failures)[0].error()
        return self._routes.join(call.ids, answers, returned)  # type: ignore[arg-type]
