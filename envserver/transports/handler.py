"""Wire requests -> a pool in shared memory -> wire replies, for a trainer with only a mirror."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from envserver.pool import lookups, seeds
from envserver.pool.dispatcher import Dispatcher
from envserver.protocol import calls, wire
from envserver.protocol import messages as m
from envserver.protocol.errors import CallOrderError, InvalidRequest
from envserver.shm import results
from envserver.shm.extras import extras_rows
from envserver.transports.local import LocalTransport

Outcome = tuple[wire.Reply, Sequence[Any]]  # A reply and its frames.
Command = wire.Step | wire.Reset
Awaited = Command | wire.Collect  # Answered by the first buffers to be ready.
PoolRequest = Awaited | wire.Look | calls.Call | m.Revive


class PoolHandler:
    """Trusts no request. One thread may `ring` while another is in `finish` for an earlier step."""

    def __init__(self, transport: LocalTransport, network: bool) -> None:
        self.transport = transport
        self._dispatcher = Dispatcher(transport)
        self._queue, self._layout = transport.queue, transport.layout
        self._extras_width = 0
        self._packer = results.packer(transport.memory, self._layout, network)
        self._sizes = [rows.stop - rows.start for rows in self._layout.buffer_slices]
        self._inputs = {  # The type, and the shape and size of a row.
            name: (np.dtype(column.dtype), column.shape, column.row_bytes)
            for name, column in self._layout.columns.items()
        }
        if len(self._queue.buffers_of(None)) > 1:
            self._queue.want_news()
        if network:
            self._queue.mark_remote()
            transport.reserve(self._packer.kept_bytes(), "the gateway's copy of the pictures")

    def ring(self, request: Command, frames: Sequence[Any]) -> None:
        """Start a step or a reset, or raise and start nothing. It never waits."""
        self._dispatcher.require_alive()
        if isinstance(request, wire.Reset):
            return self._reset(frames)
        buffers = request.buffers
        if not self._queue.buffers_of(buffers) or len(frames) != (2 if self._extras_width else 1):
            raise InvalidRequest(
                "a step names the pool's buffers in order, and has one frame, or two with extras"
            )
        array = self._read("action", sum(map(self._sizes.__getitem__, buffers)), frames[0])
        if self._extras_width:
            self._write_extras(buffers, memoryview(frames[1]))
        if refusal := self._queue.send(buffers, array):
            self._dispatcher.resend(buffers, array, refusal)

    def try_finish(self, request: wire.Step, timeout_ns: int) -> Outcome | None:
        """The results for a step that was rung, if they come in time and need no call."""
        ready = self._queue.first_ready(len(request.buffers), timeout_ns)
        if not ready or self._packer.spills(ready):
            return None
        contents, frames = self._packer.pack(ready)  # `_take` would look for spills again.
        self._queue.take(ready)
        return wire.Results(ready, contents), frames

    def poll(self, request: Awaited, timeout_ns: int) -> Outcome | None:
        """The results for a command, if they come in time. Raises if a worker is dead or stuck."""
        self._dispatcher.require_alive()
        self._dispatcher.guarded(self.transport.check, self._queue.late(None))
        ready = self._queue.first_ready(request.count, timeout_ns)
        return self._take(ready) if ready else None

    def start_call(self, call: calls.Call, frames: Sequence[Any]) -> Callable[[], Outcome]:
        """Returns what awaits it, which may be called again after Ctrl-C."""
        rows = np.frombuffer(frames[0], np.uint8) if frames else None
        if isinstance(call, calls.Put):
            lookups.check_put(self._layout.plan.spec, call, rows)
        finish = self._dispatcher.start_call(call, rows)

        def outcome() -> Outcome:
            reply = self._dispatcher.guarded(finish)
            if isinstance(call, calls.RecordExtras):
                self._extras_width = call.width
            answer = m.Answer(tuple(reply.items), tuple(reply.payloads))
            return answer, (reply.rows.reshape(-1).data,)

        return outcome

    def finish(self, request: PoolRequest, frames: Sequence[Any] = ()) -> Outcome:
        """Await a command that was rung, or carry out any other request."""
        dispatcher = self._dispatcher
        if isinstance(request, m.Revive):
            self._packer.start_over()
            dispatcher.start_over()
            return m.Done(), ()
        dispatcher.require_alive()
        if isinstance(request, calls.Call):
            return self.start_call(request, frames)()
        if isinstance(request, wire.Look):
            dispatcher.wait(None)
            return self._pack(self._queue.buffers_of(None))
        if self._queue.oldest() < 0:
            raise CallOrderError("no buffer is in flight; send a Step or a Reset first")
        return self._take(dispatcher.wait_for(partial(self._queue.first_ready, request.count)))

    def _take(self, buffers: list[int]) -> Outcome:
        outcome = self._pack(buffers)
        self._queue.take(buffers)
        return outcome

    def _pack(self, buffers: list[int]) -> Outcome:
        """Spilled infos go along: a call for them would be answered after all earlier steps."""
        spills: tuple[tuple[int, bytes], ...] = ()
        if firsts := self._packer.spills(buffers):
            call = calls.FetchInfos(ids=np.array(firsts, np.int64).tobytes())
            spills = tuple(zip(firsts, self._dispatcher.call(call).items, strict=True))
        contents, frames = self._packer.pack(buffers)
        return wire.Results(buffers, contents, spills), frames

    def _reset(self, frames: Sequence[Any]) -> None:
        if len(frames) != 2:
            raise InvalidRequest("a reset has two frames: the flags, then the seeds")
        flags = self._read("reset", self._layout.num_envs, frames[0])
        values = self._read("seed", self._layout.num_envs, frames[1])
        if flags.max() > seeds.RESEED:
            raise InvalidRequest("a reset's flags are 0, 1 or 2")
        self._dispatcher.require_idle("a reset", playing=False)
        self._dispatcher.reset(flags, values, together=True)

    def _write_extras(self, buffers: tuple[int, ...], frame: memoryview) -> None:
        size = self._layout.size_of(buffers) * self._extras_width
        if len(frame) != size:
            raise InvalidRequest(f"the extras frame must have {size} bytes, not {len(frame)}")
        self._dispatcher.require_sendable(buffers)
        for buffer in buffers:
            rows = extras_rows(self.transport.memory, self._layout, buffer, self._extras_width)
            rows[:], frame = frame[: len(rows)], frame[len(rows) :]

    def _read(self, name: str, count: int, frame: Any) -> Any:
        dtype, shape, row_bytes = self._inputs[name]
        if len(frame) != (size := count * row_bytes):
            raise InvalidRequest(f"the {name} frame must have {size} bytes, not {len(frame)}")
        array: Any = np.ndarray((count, *shape), dtype, frame)
        return array if dtype.alignment == 1 or array.flags.aligned else array.copy()
