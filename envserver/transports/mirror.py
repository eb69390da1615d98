"""The pool's queue -> a session with each server -> their results, in a private segment.

Pool sees the same queue as on shared memory, with a server in each worker's place. So its checks,
its batches and its errors are the same code on every transport.
"""

import contextlib
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from envserver._native.queue import CommandQueue
from envserver.pool.transport import Done, Finish, Reply, Rows, Which
from envserver.protocol import calls, wire
from envserver.protocol import messages as m
from envserver.protocol.errors import (
    EnvServerError,
    InvalidRequest,
    ServerUnavailable,
    StepTimeout,
    WorkerCrashed,
)
from envserver.protocol.spec import Plan
from envserver.shm import results, segment
from envserver.shm.extras import extras_rows
from envserver.shm.layout import Layout
from envserver.transports.routing import Routes, place_rows
from envserver.transports.sessions import Request, Session, complete

# Below this, a message costs more than its bytes, so a whole pool's step travels as one.
_ONE_MESSAGE_BYTES = 1 << 17
_TURN_MS = 1  # How long to wait on one server while another may answer first.


class MirrorTransport:
    """See Transport. `plans` are the servers', in the order of their envs within each buffer."""

    direct = False

    def __init__(self, sessions: Sequence[Session], plans: Sequence[Plan]) -> None:
        self.name = "+".join(sorted({session.transport for session in sessions}))
        self.closed = False
        sizes = [map(sum, plan.runs) for plan in plans]
        self.layout = Layout(replace(plans[0], runs=tuple(zip(*sizes, strict=True))))
        purpose = "the trainer's copy of the pool"
        with segment.create_sparse("mirror", self.layout.size, purpose) as file:
            self.memory = mmap.mmap(file.fileno(), 0)
            # Each picture is built on the last, and torch would write through a read-only array.
            read_only = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.queue = CommandQueue(self.memory, self.layout, read_only)
        self._routes = Routes(self.layout)
        self.spills: dict[int, bytes] = {}  # Each run's latest infos that had no room.
        self._shards = [
            _Shard(self, slot, session, Layout(plan))
            for slot, (session, plan) in enumerate(zip(sessions, plans, strict=True))
        ]

    def flush(self, together: bool = False) -> None:
        for shard in self._shards:
            shard.flush(together)

    def wait(self, done: Done, which: Which) -> Any:
        self.flush()
        while not (result := done(0)):
            slots = self.queue.late(which)
            if len(slots) > 1 or self.layout.plan.batch_size:
                # Every server gets a look, so that none is left out or dies unnoticed.
                late = [self._shards[slot] for slot in slots]
                if not sum(shard.collect(0) for shard in late) and not done(0):
                    any(shard.collect(_TURN_MS) for shard in late)
            elif slots:
                self._shards[slots[0]].collect(None)
        return result

    def start_call(self, call: calls.Call, rows: Rows | None, shape: tuple[int, int]) -> Finish:
        if isinstance(call, calls.FetchInfos):  # They came with their buffer's results.
            items = [self.spills.get(first, b"") for first in self._routes.ids(call.ids).tolist()]
            return lambda: Reply(np.empty((0, 0), np.uint8), items, [])
        self._collect_all()
        shares = self._split(call)
        requests = {
            slot: self._shards[slot].ask(share, None if rows is None else rows[places])
            for slot, (share, places) in shares.items()
        }
        for slot in shares:
            self._shards[slot].session.transmit()

        def finish() -> Reply:
            self._collect_all()
            answers, returned = {}, np.empty(shape if rows is None else (0, 0), np.uint8)
            for slot, request in requests.items():
                answers[slot], frame = self._shards[slot].answer(request)
                if returned.size:
                    place_rows(returned, shares[slot][1], frame, call.blocks(self.layout.plan.spec))
            return self._routes.join(call.ids, answers, returned)

        return finish

    def drop_rollout(self, number: int) -> None:
        for shard in self._shards:
            shard.session.drop_rollout(number)

    def revive(self) -> None:
        self.flush()
        for shard in self._shards:
            shard.revive()

    def close(self) -> None:
        self.closed = True
        with contextlib.ExitStack() as stack:  # One that raises stops no other.
            for shard in self._shards:
                stack.callback(shard.session.close)

    def _split(self, call: calls.Call) -> dict[int, tuple[calls.Call, Any]]:
        """Each server's share of a call, and where its envs stand in the whole."""
        if len(self._shards) == 1:
            return {0: (call, slice(None))}
        owners, shares = self._routes.owners(call.ids), {}
        for slot in self._routes.slots(call.ids):
            places = np.flatnonzero(owners == slot)
            ids = call.ids and np.frombuffer(call.ids, np.int64)[places].tobytes()
            items = tuple(call.items[place] for place in places.tolist()) if call.items else ()
            shares[slot] = replace(call, ids=ids, items=items), places
        return shares

    def _collect_all(self) -> None:
        self.flush()
        for shard in self._shards:
            shard.session.transmit()
        for shard in self._shards:
            while shard.session.pending:
                shard.collect(None)


class _Shard:
    """One server's slot.

    Ctrl-C can land after any call. So each update here is one statement, or is harmless to repeat.
    """

    def __init__(
        self, mirror: MirrorTransport, slot: int, session: Session, theirs: Layout
    ) -> None:
        layout, raw = mirror.layout, memoryview(mirror.memory)
        runs = {b: run for b, runs in enumerate(layout.runs) for run in runs if run.slot == slot}
        self.session = session
        self._queue, self._slot, self._named = mirror.queue, slot, layout.plan.slots > 1
        self._buffers = list(runs)
        self._sent = self._extras_width = 0
        self._extras = functools.partial(extras_rows, mirror.memory, layout)
        self._actions, self._flags, self._seeds = (
            {b: raw[layout.columns[name].span(run.row, run.count)] for b, run in runs.items()}
            for name in ("action", "reset", "seed")
        )
        self._unpacker = results.unpacker(mirror.memory, layout, slot, theirs)
        self._spills = mirror.spills
        self._per_batch = layout.plan.buffers_per_batch or 1
        self._small = results.frame_bytes(layout, theirs.num_envs, 0) < _ONE_MESSAGE_BYTES

    def flush(self, together: bool) -> None:
        count, is_reset, buffers = self._queue.commands_after(self._slot, self._sent)
        if not buffers:
            return
        if len(buffers) == 1 and not is_reset:
            requests = [self._step(buffers)]
        else:
            requests = self._requests(buffers, is_reset, together)
        self._sent = count
        self.session.pending.extend(requests)
        self.session.transmit()

    def collect(self, wait_ms: int | None) -> bool:
        """Use the next reply, if it comes in time.

        Results that failed stay at the head of the session, and fail again, until `revive`.
        """
        if not (outcome := self.session.settle(wait_ms)):
            return False
        (reply, frames), pending = outcome, self.session.pending
        if isinstance(asked := pending[0].message, calls.Call | wire.Drop):
            pending.popleft()
            return True
        if not isinstance(reply, wire.Results):
            raise self._error(reply, fatal=True)
        try:
            ended = self._unpacker.unpack(reply.buffers, reply.contents, frames)
        except ValueError:
            raise ServerUnavailable(
                f"the results from {self.session.address} do not fit the pool; run the same "
                "version of envserver at both ends"
            ) from None
        if reply.spills:
            self._spills.update(reply.spills)
        finished = () if isinstance(asked, wire.Look) else reply.buffers
        self._queue.complete(self._slot, finished, ended, pending.popleft)
        return True

    def ask(self, call: calls.Call, rows: Rows | None) -> Request:
        if isinstance(call, calls.RecordExtras):
            self._extras_width = call.width
        request = Request(call, () if rows is None else (rows.tobytes(),))
        self.session.pending.extend([request, *[Request(wire.Look())] * call.writes_results])
        return request

    def answer(self, request: Request) -> tuple[m.Answer, Any]:
        assert request.outcome
        reply, frames = request.outcome
        if not isinstance(reply, m.Answer):
            raise self._error(reply)
        return reply, frames[0]

    def revive(self) -> None:
        if not isinstance(reply := complete(self.session, Request(m.Revive()))[0], m.Done):
            raise self._error(reply)
        self._queue.complete(self._slot, self._buffers, (), tuple)

    def _requests(self, buffers: list[int], is_reset: bool, together: bool) -> list[Request]:
        size = len(buffers) if together and self._small else self._per_batch
        parts = [buffers[first : first + size] for first in range(0, len(buffers), size)]
        if not is_reset:
            return [self._step(sorted(part)) for part in parts]
        frames = b"".join(self._flags.values()), b"".join(self._seeds.values())
        reset = Request(wire.Reset(len(parts[0])), frames)
        return [reset, *(Request(wire.Collect(len(part))) for part in parts[1:])]

    def _step(self, buffers: list[int]) -> Request:
        frames = [b"".join(map(self._actions.__getitem__, buffers))]
        if width := self._extras_width:  # A pool that feeds a replay is all on one server.
            frames.append(b"".join([self._extras(buffer, width) for buffer in buffers]))
        return Request(wire.Step(tuple(buffers)), frames)

    def _error(self, reply: wire.Reply, fatal: bool = False) -> EnvServerError:
        """A `fatal` one is of a kind after which Pool drops what is in flight."""
        error = (
            reply.error() if isinstance(reply, m.Failure) else InvalidRequest("unexpected reply")
        )
        kind = type(error)
        if fatal and kind not in (WorkerCrashed, StepTimeout, ServerUnavailable):
            kind, error = WorkerCrashed, kind(f"a step was refused: {error} Call reset().")
        named = self._named and self.session.address not in str(error)
        return kind(f"on {self.session.address}: {error}" if named else str(error))
