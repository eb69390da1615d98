"""Commands and calls -> a transport. It remembers a failure until the pool is revived.

A trainer's Pool has one, and so has the handler that holds a pool for a remote trainer.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from envserver.pool import actions as action_checks
from envserver.pool.transport import Done, Finish, Reply, Rows, Transport, Which
from envserver.protocol import calls
from envserver.protocol.errors import (
    CallOrderError,
    EnvServerError,
    InvalidRequest,
    ServerUnavailable,
    StepTimeout,
    WorkerCrashed,
)
from envserver.shm.arrays import column_arrays

_Result = TypeVar("_Result")
_SET_AGAIN = "What put() or set_attr() set stays set; if that is the cause, set it anew first."


class Dispatcher:
    """Pickles pass only if the envs are `trusted`: a server's pickle would run in the trainer."""

    def __init__(self, transport: Transport, trusted: bool = False) -> None:
        self.transport, self.trusted = transport, trusted
        self.queue, self.layout = transport.queue, transport.layout
        self.columns = column_arrays(transport.memory, transport.layout)
        self._packs_actions = self.layout.plan.spec.action.is_packed
        self.failure: EnvServerError | None = None
        self._has_set = False
        self.rollout: Any = None  # While one is in flight, what Rollouts needs to receive it.
        self.unfinished = 0  # The number of a rollout that some worker may still be playing.
        self.watch: Callable[[Done], Done] = lambda done: done  # It may raise its own failure.

    def flush(self, together: bool) -> None:
        self.guarded(self.transport.flush, together)

    def resend(self, which: Which, actions: object, refusal: tuple[str, int]) -> None:
        """Convert actions that the queue would not take as they came, or say what is wrong."""
        if refusal[0] == "order":
            self.require_sendable(which, refusal[1])
        spans = [self.layout.buffer_slices[buffer] for buffer in self.queue.buffers_of(which)]
        rows = action_checks.Rows(spans, self.layout, self.columns)
        if self._packs_actions and refusal[0] == "form":
            array, held = action_checks.pack(actions, rows, self.trusted)
            if held:
                self.call(held)
        else:
            array = action_checks.conform(actions, rows)
        if again := self.queue.send(which, array):
            raise action_checks.explain(*again, array, rows)

    def reset(self, flags: Any, seeds: Any, together: bool) -> None:
        self.columns["reset"][:], self.columns["seed"][:] = flags, seeds
        self.queue.reset()
        self.flush(together)

    def wait(self, which: Which) -> None:
        """Until these buffers are finished."""
        self.wait_for(lambda timeout_ns: self.queue.wait(which, timeout_ns), which)

    def wait_for(self, done: Callable[[int], _Result], which: Which = None) -> _Result:
        """Until `done`, given a timeout, returns something true. `which` is all that it needs."""
        return self.guarded(self.transport.wait, self.watch(done), which)  # type: ignore[no-any-return]

    def call(self, call: calls.Call, rows: Rows | None = None) -> Reply:
        return self.guarded(self.start_call(call, rows))

    def start_call(self, call: calls.Call, rows: Rows | None = None) -> Finish:
        """Call what it returns through `guarded`."""
        if isinstance(call, calls.Put | calls.SetAttr):
            self._has_set = True
            if self.failure:  # The value that it replaces may be what every new worker dies of.
                self.start_over()
        self.require_alive()
        size, given = call.row_bytes(self.layout.plan.spec), 0 if rows is None else rows.size
        count, odd = (self.layout.num_envs, 0) if call.ids is None else divmod(len(call.ids), 8)
        if odd or len(call.items) not in (0, count) or given != count * size * call.sends_rows:
            raise InvalidRequest("a call needs int64 ids, and an equal share of its data for each")
        if not count:
            return lambda: Reply(np.empty((0, size), np.uint8), [], [])
        table = rows.reshape(count, size) if rows is not None and call.sends_rows else None
        return self.guarded(self.transport.start_call, call, table, (count, size))

    def start_over(self) -> None:
        """Drop what is in flight, and replace what has died."""
        self.rollout = None
        if self.unfinished:
            self.guarded(self.transport.drop_rollout, self.unfinished)
            self.unfinished = 0
        if self.failure:
            self.guarded(self.transport.revive)
            self.failure = None
        self.wait(None)
        self.queue.abandon()

    def require_alive(self) -> None:
        if self.failure:
            raise type(self.failure)(*self.failure.args)
        if self.rollout:
            raise CallOrderError("a rollout is in flight; recv_rollout() it, or reset(), first")

    def require_playing(self, doing: str) -> None:
        self.require_alive()
        if not self.queue.playing:
            raise CallOrderError(f"call reset() before {doing}")

    def require_sendable(self, which: Which, busy: int | None = None) -> None:
        """Raise unless these buffers await their actions. `busy` is one that is known not to."""
        self.require_playing("stepping")
        if busy is None:
            in_flight = set(self.queue.in_flight()).intersection(self.queue.buffers_of(which))
            busy = min(in_flight, default=None)
        if busy is not None:
            remedy = "drain() or reset() the pool" if which is None else "recv() it"
            raise CallOrderError(f"buffer {busy} is still in flight; {remedy} first")

    def require_idle(self, doing: str, playing: bool = True) -> None:
        if playing:
            self.require_playing(doing)
        if (buffer := self.queue.oldest()) >= 0:
            raise CallOrderError(f"buffer {buffer} is in flight; drain() before {doing}")

    def guarded(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        try:
            return work(*arguments)
        except (WorkerCrashed, StepTimeout, ServerUnavailable) as error:
            self.rollout = None  # Nothing half done is ever returned after a failure.
            self.queue.abandon()
            if self.transport.closed:
                raise CallOrderError("the pool is closed") from None
            if self._has_set and isinstance(error, WorkerCrashed) and _SET_AGAIN not in str(error):
                error.args = (f"{error} {_SET_AGAIN}",)
            self.failure = type(error)(*error.args)
            raise
