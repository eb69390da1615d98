"""Wire requests -> a pool in shared memory -> wire replies, for a trainer with only a mirror."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from envserver.pool import actions, orders, seeds
from envserver.protocol import messages as m
from envserver.protocol import wire
from envserver.protocol.errors import (
    CallOrderError,
    EnvServerError,
    InvalidRequest,
    ServerUnavailable,
    StepTimeout,
    WorkerCrashed,
)
from envserver.shm.columns import column_arrays
from envserver.shm.results import Packer
from envserver.transports.local import LocalTransport

Outcome = tuple[wire.Reply, Sequence[Any]]  # A reply and its frames.
Command = wire.Step | wire.Reset
PoolRequest = Command | wire.Look | m.Order | m.Revive


class PoolHandler:
    """Trusts no request. One thread may `ring` while another is in `finish` for an earlier step."""

    def __init__(self, link: LocalTransport) -> None:
        self.link = link
        self._board, layout = link.board, link.layout
        self._columns = column_arrays(link.memory, layout)
        self._slots = range(layout.plan.slots)
        self._buffers = range(len(layout.runs))
        self._packers = [Packer(link.memory, layout, buffer) for buffer in self._buffers]
        self._rows: dict[int | None, slice] = dict(enumerate(layout.buffer_slices))
        self._rows[None] = slice(0, layout.num_envs)
        self._failure: EnvServerError | None = None

    def ring(self, request: Command, frames: Sequence[Any]) -> None:
        """Start a step or a reset, or raise and start nothing. It never waits."""
        self._require_alive()
        if isinstance(request, wire.Reset):
            return self._reset(frames)
        rows = self._rows.get(request.buffer)
        if rows is None or len(frames) != 1:
            raise InvalidRequest("a step names one of the pool's buffers, and has one frame")
        array = self._read("action", rows, frames[0])
        if refusal := self._board.send(request.buffer, array):
            self._refuse(refusal, array, rows)

    def is_ready(self, request: Command, patience_ns: int) -> bool:
        """Whether `finish` would return at once."""
        return self._board.wait(self._ticket(request), patience_ns)

    def finish(self, request: PoolRequest) -> Outcome:
        """Await a command that was rung, or carry out any other request."""
        try:
            if isinstance(request, m.Revive):
                return self._revive()
            self._require_alive()
            if isinstance(request, m.Order):
                return orders.perform(self.link, request), ()
            self.link.wait(self._ticket(request))
        except (WorkerCrashed, StepTimeout, ServerUnavailable) as error:
            self._failure = type(error)(*error.args)
            raise
        return self.results(request)

    def results(self, request: Command | wire.Look) -> Outcome:
        """Of a request that is ready. Its buffers may then be stepped again."""
        board, chosen = self._board, getattr(request, "buffer", None)
        contents, frames = [], []
        for buffer in self._buffers if chosen is None else (chosen,):
            ended = map(board.ended_count, self._slots, itertools.repeat(buffer))
            described, frame = self._packers[buffer].pack(ended)
            contents.append(described)
            frames.append(frame)
        if not isinstance(request, wire.Look):
            board.receive(chosen, False, 0)
        return wire.Results(tuple(contents)), frames

    def _ticket(self, request: Command | wire.Look) -> int:
        buffer = getattr(request, "buffer", None)
        return self._board.ticket if buffer is None else self._board.ticket_of(buffer)

    def _reset(self, frames: Sequence[Any]) -> None:
        if len(frames) != 2:
            raise InvalidRequest("a reset has two frames: the flags, then the seeds")
        flags = self._read("reset", self._rows[None], frames[0])
        values = self._read("seed", self._rows[None], frames[1])
        if flags.max() > seeds.RESEED:
            raise InvalidRequest("a reset's flags are 0, 1 or 2")
        if self._board.oldest() >= 0:
            raise CallOrderError("a buffer is in flight; await its results before a reset")
        self._columns["reset"][:], self._columns["seed"][:] = flags, values
        self._board.reset()

    def _revive(self) -> Outcome:
        self.link.revive()
        self.link.wait(self._board.ticket)
        self._board.abandon()
        self._failure = None
        return m.Done(), ()

    def _read(self, name: str, rows: slice, frame: Any) -> Any:
        target = self._columns[name][rows]
        if len(frame) != target.nbytes:
            raise InvalidRequest(
                f"the {name} frame must have {target.nbytes} bytes, not {len(frame)}"
            )
        array: Any = np.ndarray(target.shape, target.dtype, frame)
        return array if array.flags.aligned else array.copy()

    def _refuse(self, refusal: tuple[str, int], array: Any, rows: slice) -> NoReturn:
        if refusal[0] == "order":
            raise CallOrderError(f"buffer {refusal[1]} is in flight, or was never reset")
        raise actions.explain(*refusal, array, self.link.layout, rows)

    def _require_alive(self) -> None:
        if self._failure:
            raise type(self._failure)(*self._failure.args)
