"""The pool's board -> a line to each server -> their results, in a private copy of the segment.

Pool sees the same board as on shared memory, with a server in each worker's place. So its checks,
its batches and its errors are the same code on every transport.
"""

import contextlib
import mmap
from collections.abc import Sequence

from msgspec.structs import replace

from envserver._native.board import CommandQueue
from envserver.pool.batch import Batch, Ended
from envserver.protocol import messages as m
from envserver.protocol import wire
from envserver.protocol.errors import (
    EnvServerError,
    InvalidRequest,
    ServerUnavailable,
    StepTimeout,
    WorkerCrashed,
)
from envserver.protocol.spec import Plan
from envserver.shm.layout import TICKETS, Layout
from envserver.shm.results import Unpacker, frame_bytes, span
from envserver.transports.sessions import Call, Session, Watch, complete

# Below this, a message costs more than its bytes, so a whole pool's step travels as one.
_ONE_MESSAGE_BYTES = 1 << 17
# These orders write no result column. After any other, the mirror is refreshed.
_READ_ONLY_VERBS = {"pass", "get", "table", "log", "last_episodes", "render", "snapshot", "record"}
_READ_ONLY_VERBS |= {"call", "get_attr", "has_attr", "is_wrapped"}
_READ_ONLY_VERBS |= {"set_attr", "notes", "reset_options"}


class MirrorTransport:
    """See Transport. `plans` are the servers', in the order of their envs within each buffer."""

    direct = False

    def __init__(self, lines: Sequence[Session], plans: Sequence[Plan]) -> None:
        self.transport = "+".join(sorted({line.transport for line in lines}))
        sizes = [map(sum, plan.runs) for plan in plans]
        self.layout = Layout(replace(plans[0], runs=tuple(zip(*sizes, strict=True))))
        self.memory = mmap.mmap(-1, self.layout.size)
        self.board = CommandQueue(self.memory, self.layout, Batch, Ended)
        self._parts = [
            _Part(self, slot, line, Layout(plan))
            for slot, (line, plan) in enumerate(zip(lines, plans, strict=True))
        ]

    def flush(self) -> None:
        for part in self._parts:
            part.flush()

    def wait(self, ticket: int, watch: Watch = None) -> None:
        self.flush()
        for part in self._parts:
            part.collect(ticket, watch)

    def order(self, orders: Sequence[m.Order]) -> Sequence[m.Answer]:
        self._collect_all()
        calls = [part.order(order) for part, order in zip(self._parts, orders, strict=True)]
        self._collect_all()
        return [part.answer(call) for part, call in zip(self._parts, calls, strict=True)]

    def revive(self) -> None:
        self.flush()
        for part in self._parts:
            part.revive()

    def close(self) -> None:
        with contextlib.ExitStack() as closing:  # One that raises stops no other.
            for part in self._parts:
                closing.callback(part.line.close)

    def _collect_all(self) -> None:
        self.flush()
        for part in self._parts:
            part.line.transmit()
        for part in self._parts:
            while part.line.pending:
                part.collect_one(None)


class _Part:
    """One server's slot. No assignment here is parted from its sequel by a call, where Ctrl-C could
    fall, unless doing both again is harmless.
    """

    def __init__(self, link: MirrorTransport, slot: int, line: Session, theirs: Layout) -> None:
        layout, raw = link.layout, memoryview(link.memory)
        runs = [runs[slot] for runs in layout.runs]
        self.line = line
        self._board, self._slot, self._named = link.board, slot, layout.plan.slots > 1
        self._buffers = range(len(runs))
        self._rung = self._completed = link.board.ticket
        self._actions, self._flags, self._seeds = (
            [raw[span(layout.columns[name], run.row, run.count)] for run in runs]
            for name in ("action", "reset", "seed")
        )
        self._steps = [wire.Step(buffer) for buffer in self._buffers]
        self._unpackers = [
            Unpacker(link.memory, layout, run, rows.start)
            for run, rows in zip(runs, theirs.buffer_slices, strict=True)
        ]
        self._small = frame_bytes(layout, theirs.num_envs, 0) < _ONE_MESSAGE_BYTES

    def flush(self) -> None:
        while self._rung != self._board.ticket:
            call = self._next_call()
            assert call.ticket is not None
            self._rung = call.ticket
            self.line.pending.append(call)
            self.line.transmit()

    def collect(self, ticket: int, watch: Watch) -> None:
        """Until this slot has completed `ticket`."""
        while 0 < (ticket - self._completed) % TICKETS < TICKETS // 2:
            self.collect_one(watch)

    def collect_one(self, watch: Watch) -> None:
        """Results that failed stay at the head of the line, and fail again, until `revive`."""
        reply, frames = self.line.settle(watch)
        call, board = self.line.pending[0], self._board
        if call.buffers:
            if not isinstance(reply, wire.Results):
                raise self._error(reply, fatal=True)
            try:
                for buffer, contents, frame in zip(
                    call.buffers, reply.contents, frames, strict=True
                ):
                    self._unpackers[buffer].unpack(contents, frame)
                    board.set_ended_count(self._slot, buffer, contents[0])
            except ValueError:
                raise ServerUnavailable(
                    f"the results from {self.line.address} do not fit the pool; run the same "
                    "version of envserver at both ends"
                ) from None
        if call.ticket is not None:
            board.complete(self._slot, call.ticket)
            self._completed = call.ticket
        self.line.pending.popleft()

    def order(self, order: m.Order) -> Call:
        call = Call(order)
        looks = [] if order.verb in _READ_ONLY_VERBS else [Call(wire.Look(), (), self._buffers)]
        self.line.pending.extend([call, *looks])
        return call

    def answer(self, call: Call) -> m.Answer:
        assert call.outcome
        if not isinstance(reply := call.outcome[0], m.Answer):
            raise self._error(reply)
        return reply

    def revive(self) -> None:
        while self.line.pending:
            self.line.settle()
            self.line.pending.popleft()
        if not isinstance(reply := complete(self.line, Call(m.Revive()))[0], m.Done):
            raise self._error(reply)
        self._board.complete(self._slot, self._rung)
        self._completed = self._rung

    def _next_call(self) -> Call:
        board, every = self._board, self._buffers
        command = board.command_after(self._rung, 0)
        assert command
        ticket, op, buffer = command
        if op == "reset":  # Rung for all buffers at once.
            frames = (b"".join(self._flags), b"".join(self._seeds))
            return Call(wire.Reset(), frames, every, board.ticket_of(every[-1]))
        assert op == "step"
        if self._small and not buffer and all(board.ticket_of(b) == ticket + b for b in every):
            return Call(
                wire.Step(None), (b"".join(self._actions),), every, board.ticket_of(every[-1])
            )
        return Call(self._steps[buffer], (self._actions[buffer].tobytes(),), (buffer,), ticket)

    def _error(self, reply: wire.Reply, fatal: bool = False) -> EnvServerError:
        """A `fatal` one is of a kind after which Pool drops what is in flight."""
        error = (
            reply.error() if isinstance(reply, m.Failure) else InvalidRequest("unexpected reply")
        )
        kind = type(error)
        if fatal and kind not in (WorkerCrashed, StepTimeout, ServerUnavailable):
            kind, error = WorkerCrashed, kind(f"a step was refused: {error} Call reset().")
        named = self._named and self.line.address not in str(error)
        return kind(f"on {self.line.address}: {error}" if named else str(error))
