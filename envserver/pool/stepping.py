"""Actions -> the board -> the link -> batches. The half of Pool that a step goes through."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self, cast

from envserver._native.board import CommandQueue
from envserver.pool import actions as action_checks
from envserver.pool import arguments, orders, seeds, spaces
from envserver.pool.batch import Batch
from envserver.pool.forks import disown_on_fork
from envserver.pool.transport import SLICE_NS, Transport
from envserver.protocol.errors import (
    CallOrderError,
    EnvServerError,
    ServerUnavailable,
    StepTimeout,
    WorkerCrashed,
)
from envserver.protocol.messages import Answer, Order
from envserver.protocol.spec import Space
from envserver.shm.columns import column_arrays


class _Gone:
    """Stands in for what a closed pool had, so that the open one pays for no check."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __getattr__(self, name: str) -> NoReturn:
        raise CallOrderError(self._why)


class SteppingPool:
    """One thread at a time may use a pool; any thread may close it."""

    device: str | None = None  # Such as "cuda:0", where batches arrive on one.

    def __init__(self, link: Transport, copy: bool, keeper: object = None) -> None:
        self._link = link
        self._board = link.board
        self._layout = link.layout
        self._columns = column_arrays(link.memory, link.layout)
        self._copy = copy
        self._keeper = keeper  # Whatever must live as long as this pool, such as its server.
        self._flush = None if link.direct else link.flush
        self._patience_ns = SLICE_NS if link.direct else 0
        self._failure: EnvServerError | None = None
        self._unrecorded_blocks = 0
        self._recording: bool | None = True  # As the workers were last told, if that is known.
        self._finishers: list[Callable[[Batch], None]] = []
        self.plan = link.layout.plan
        self.num_envs = link.layout.num_envs
        self.seats = self.plan.spec.seats
        self.buffer_slices = tuple(link.layout.buffer_slices)
        self.transport = link.transport
        self.observation_space, self.action_space = spaces.of_env(self.plan.spec)
        if not self.plan.spec.observation.is_leaf:
            self._finishers.append(_assembler(self.plan.spec.observation))
        disown_on_fork(self)

    def reset(self, seed: seeds.Seed = None, where: Any = None) -> Batch:
        """Start new episodes, in every env or `where` a bool array says; return every env.

        A full reset works in any state: it drops the batches in flight, and revives a pool
        whose worker crashed.
        """
        self.async_reset(seed, where)
        return self._receive(None)

    def async_reset(self, seed: seeds.Seed = None, where: Any = None) -> None:
        """As `reset`, but each buffer's batch then comes from `recv`."""
        flags, values = seeds.plan_reset(seed, self.num_envs, self.plan.spec)
        if where is None:
            self._start_over()
        else:
            flags[~arguments.flags("where", where, self.num_envs)] = seeds.KEEP
            seeds.require_whole_envs(flags, self.plan.spec.row_multiple)
            self._require_idle("reset(where=...)")
        self._ring_reset(flags, values)

    def step(self, actions: Any, *, stream: Any = None) -> Batch:
        """Step every env, and wait for the results. `stream` matters only with a device."""
        board = self._board
        if refusal := board.send(None, actions):
            self._resend(None, actions, refusal)
        if self._flush:
            self._guarded(self._flush)
        try:
            batch = board.receive(None, self._copy, self._patience_ns) or self._await(None)
            for finish in self._finishers:
                finish(batch)
        except KeyboardInterrupt:  # It is often raised just after the board has let go.
            board.put_back(None)
            raise
        return batch

    def send(self, buffer: int | None, actions: Any, *, stream: Any = None) -> None:
        """Start stepping one buffer, and return at once. `actions` may then be reused."""
        if refusal := self._board.send(buffer, actions):
            self._resend(buffer, actions, refusal)
        if self._flush:
            self._guarded(self._flush)

    def recv(self, buffer: int | None = None, *, stream: Any = None) -> Batch:
        """Wait for a buffer's batch: by default that of the one sent longest ago.

        With copy=False its arrays are read-only views, valid until that buffer's next send.
        """
        board = self._board
        chosen = board.oldest() if buffer is None else buffer
        try:
            batch = board.receive(chosen, self._copy, self._patience_ns)
            if batch is None:
                batch = self._await(self._in_flight(buffer))
            for finish in self._finishers:
                finish(batch)
        except KeyboardInterrupt:
            board.put_back(chosen)
            raise
        return batch

    def drain(self) -> list[Batch]:
        """Receive every buffer that is in flight, oldest first."""
        board, buffers = self._board, self.in_flight
        if buffers:
            self._wait(board.ticket)  # So that a failure comes before any is taken.
        try:
            return [self.recv() for _ in buffers]
        except KeyboardInterrupt:
            for buffer in buffers:
                board.put_back(buffer)
            raise

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Keep the steps that are sent within this block out of the pool's replay.

        Ctrl-C leaves at once, without a word to the workers, so the pool then needs a reset.
        """
        self._unrecorded_blocks += 1
        try:
            with self._abandoned_if_interrupted():
                self._update_recording()
                yield
        finally:
            self._unrecorded_blocks -= 1
            with self._abandoned_if_interrupted():
                if not self.closed and self._board.playing:  # Otherwise its reset tells them.
                    self._update_recording()

    @property
    def in_flight(self) -> list[int]:
        """The buffers that have been sent and not yet received."""
        return [each for each in range(len(self.buffer_slices)) if self._board.is_stepping(each)]

    @property
    def closed(self) -> bool:
        return type(self._board) is not CommandQueue

    def close(self) -> None:
        """Free the workers and the memory. Arrays that were returned stay valid."""
        link = self._link
        self._forget("the pool is closed")
        if not isinstance(link, _Gone):
            link.close()

    def disown(self) -> None:
        """For envserver's own use, in a forked child."""
        self._forget("this pool belongs to the parent process; open another after the fork")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pool cannot be copied or pickled; use snapshot(), or open another")

    # ---- Off the fast path. ----

    def _forget(self, why: str) -> None:
        gone: Any = _Gone(why)
        self._board = self._link = gone
        self._columns, self._flush, self._keeper = {}, None, None

    def _receive(self, buffer: int | None) -> Batch:
        board = self._board
        try:
            batch = board.receive(buffer, self._copy, self._patience_ns) or self._await(buffer)
            for finish in self._finishers:
                finish(batch)
        except KeyboardInterrupt:
            board.put_back(buffer)
            raise
        return batch

    def _await(self, buffer: int | None) -> Batch:
        self._wait(self._board.ticket if buffer is None else self._board.ticket_of(buffer))
        if batch := self._board.receive(buffer, self._copy, 0):
            return batch
        raise CallOrderError("another thread took this batch; use a pool from one thread at a time")

    def _wait(self, ticket: int) -> None:
        self._guarded(lambda: self._link.wait(ticket))

    def _perform(self, order: Order) -> Answer:
        self._require_alive()
        return cast(Answer, self._guarded(lambda: orders.perform(self._link, order)))

    def _guarded(self, call: Callable[[], object]) -> object:
        """Remember a failure, so that nothing half done is ever returned after it."""
        try:
            return call()
        except (WorkerCrashed, StepTimeout, ServerUnavailable) as error:
            self._board.abandon()  # Raises instead if another thread has closed the pool.
            self._failure = type(error)(*error.args)
            raise

    def _start_over(self) -> None:
        if self._failure:
            self._guarded(self._link.revive)
            self._failure = None
            self._recording = None if self._unrecorded_blocks else self._recording
        self._wait(self._board.ticket)
        self._board.abandon()
        self._update_recording()

    @contextlib.contextmanager
    def _abandoned_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if not self.closed:
                self._board.abandon()
            raise

    def _update_recording(self) -> None:
        """A pool that has failed is told once it is revived."""
        wanted = not self._unrecorded_blocks
        if wanted is not self._recording and not self._failure and not self.closed:
            self._recording = None
            self._perform(Order("record", "on" if wanted else "off"))
            self._recording = wanted

    def _ring_reset(self, flags: Any, values: Any) -> None:
        self._columns["reset"][:] = flags
        self._columns["seed"][:] = values
        self._board.reset()
        self._guarded(self._link.flush)

    def _resend(self, buffer: int | None, actions: object, refusal: tuple[str, int]) -> None:
        if buffer is not None:
            arguments.whole("buffer", buffer, 0, len(self.buffer_slices) - 1)
        if refusal[0] == "order":
            self._require_playing("stepping")
            remedy = "drain() or reset() the pool" if buffer is None else "recv() it"
            raise CallOrderError(f"buffer {refusal[1]} is still in flight; {remedy} first")
        rows = slice(0, self.num_envs) if buffer is None else self.buffer_slices[buffer]
        array = action_checks.conform(actions, self._layout, rows)
        if again := self._board.send(buffer, array):
            raise action_checks.explain(*again, array, self._layout, rows)

    def _in_flight(self, buffer: int | None) -> int:
        if buffer is not None:
            buffer = arguments.whole("buffer", buffer, 0, len(self.buffer_slices) - 1)
        self._require_playing("recv()")
        chosen = self._board.oldest() if buffer is None else buffer
        if chosen < 0 or not self._board.is_stepping(chosen):
            subject = "no buffer is" if buffer is None else f"buffer {buffer} is not"
            raise CallOrderError(f"{subject} in flight; send() or async_reset() before recv()")
        return chosen

    def _require_alive(self) -> None:
        if self._failure and not self.closed:
            raise type(self._failure)(*self._failure.args)

    def _require_playing(self, call: str) -> None:
        playing = self._board.playing
        self._require_alive()
        if not playing:
            raise CallOrderError(f"call reset() before {call}")

    def _require_idle(self, call: str, playing: bool = True) -> None:
        if playing:
            self._require_playing(call)
        if buffers := self.in_flight:
            raise CallOrderError(f"buffer {buffers[0]} is in flight; drain() before {call}")


def _assembler(space: Space) -> Callable[[Batch], None]:
    def finish(batch: Batch) -> None:
        batch.obs = spaces.assemble(space, batch.obs)
        batch.ended.obs = spaces.assemble(space, batch.ended.obs)

    return finish
