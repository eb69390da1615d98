"""Calls to the workers of a segment on this machine, through its mailbox."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from envserver._native.queue import CommandQueue
from envserver.pool.transport import Finish, Reply, Rows
from envserver.protocol import calls
from envserver.protocol import messages as m
from envserver.shm.layout import Layout
from envserver.shm.mailbox import Mailbox
from envserver.transports.routing import Routes

_NO_ROWS = np.empty((0, 0), np.uint8)

_Answers = dict[int, m.Answer | m.Failure]  # By slot.


class Caller:
    def __init__(self, layout: Layout, queue: CommandQueue, mailbox: Mailbox) -> None:
        self._routes, self._queue, self._mailbox = Routes(layout), queue, mailbox
        self._unjournaled: tuple[calls.Call, Rows, dict[int, int]] | None = None

    def start(
        self, call: calls.Call, rows: Rows | None, shape: tuple[int, int], wait: Callable[[], None]
    ) -> Finish:
        """See Transport. `wait` returns once every call so far has been answered."""
        mailbox, slots = self._mailbox, self._routes.slots(call.ids)
        wait()  # An interrupted call may still be using the mailbox.
        self.catch_up()
        table = np.frombuffer(mailbox.post(call, shape[0] * shape[1]), np.uint8).reshape(shape)
        if rows is not None:
            table[...] = rows
        numbers = {slot: self._queue.next_call(slot) for slot in slots}
        self._unjournaled = (call, table, numbers) if call.lasting else None
        self._queue.call(slots)
        taken = None

        def finish() -> Reply:
            nonlocal taken
            if not taken:
                wait()
                given = self._answers(numbers)
                whole = rows is None and all(isinstance(a, m.Answer) for a in given.values())
                taken = given, table.copy() if whole else _NO_ROWS
            answers, returned = taken
            if call.lasting:
                self._journal(call, table, answers)
            mailbox.finish()
            if failures := [each for each in answers.values() if isinstance(each, m.Failure)]:
                raise max(failures, key=lambda each: each.kind == "WorkerCrashed").error()
            return self._routes.join(call.ids, answers, returned)  # type: ignore[arg-type]

        return finish

    def catch_up(self) -> None:
        """Journal a lasting call that was interrupted, for the workers that have answered it."""
        if self._unjournaled:
            call, table, numbers = self._unjournaled
            self._journal(call, table, self._answers(numbers))

    def _answers(self, numbers: dict[int, int]) -> _Answers:
        return {slot: self._mailbox.take_answer(slot, number) for slot, number in numbers.items()}

    def _journal(self, call: calls.Call, table: Rows, answers: _Answers) -> None:
        """Only for the envs that took it: a refused value must not replace the one in force."""
        whole = [slot for slot, answer in answers.items() if isinstance(answer, m.Answer)]
        if len(whole) < len(answers):
            took = np.isin(self._routes.owners(call.ids), whole)
            for answer in answers.values():
                took[list(answer.accepted if isinstance(answer, m.Failure) else ())] = True
            items = tuple(call.items[each] for each in np.flatnonzero(took)) if call.items else ()
            call = replace(call, ids=self._routes.ids(call.ids)[took].tobytes(), items=items)
            table = table[took]
        if len(table):
            self._mailbox.remember((call, bytearray(table)))
        self._unjournaled = None
