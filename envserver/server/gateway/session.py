"""One remote trainer's session: the pool or the replay channel that it holds, and its requests."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from envserver.protocol import calls, text, wire
from envserver.protocol import messages as m
from envserver.protocol.errors import (
    CallOrderError,
    EnvServerError,
    InvalidRequest,
    OutOfCapacity,
    ServerUnavailable,
)
from envserver.protocol.spec import Plan
from envserver.replay.layout import LOCK_SECONDS
from envserver.replay.wire import SMALL_BYTES, ReplyMemory
from envserver.server.settings import Settings
from envserver.transports.handler import Outcome, PoolHandler
from envserver.transports.local import LocalBackend
from envserver.transports.replay_channel import LocalChannel

_log = logging.getLogger("envserver")

_COORDINATOR_SECONDS = 10.0
_SLOW_STREAK = 4  # After this many slow steps in a row, only one in _RETRY_EVERY is inline.
_RETRY_EVERY = 16
_INLINE_BYTES = 1 << 24  # The results of a larger pool take too long to copy.
_ROLLOUT_BYTES = 1 << 30  # It travels as one frame.
_COMMANDS = (wire.Step, wire.Reset)
# For all sessions' samples. The wait for it ends before a replay's process would cut the stream.
_SAMPLE_MEMORY = ReplyMemory(LOCK_SECONDS / 2)


class _Job(Struct, eq=False):
    number: int
    # A refusal is not an exception, whose traceback would keep this job, and so the pool's memory.
    request: wire.Request | m.Failure
    frames: Sequence[Any]


class Session:
    """The gateway's thread calls it, and has its numbers. `report` is called by other threads."""

    def __init__(
        self,
        token: bytes,
        peer: str,
        settings: Settings,
        report: Callable[["Session", int, Outcome], None],
    ) -> None:
        self.token = token
        self.received = self.answered = self.acknowledged = 0
        self.replies: dict[int, Sequence[Any]] = {}  # Kept until acknowledged.
        self.lost_at: float | None = None
        self.ended = False
        self._name = peer
        self._settings = settings
        self._report = report
        self._backend = LocalBackend(settings.socket, _COORDINATOR_SECONDS)
        self._handler: PoolHandler | None = None
        self._channel = LocalChannel(settings.socket, _COORDINATOR_SECONDS, _SAMPLE_MEMORY)
        self._inline: deque[_Job] = deque()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        # A request such as a call, which no command may overtake, and all that came after it.
        self._held: deque[_Job] = deque()
        self._ringing = threading.Lock()
        self._slow_steps = 0
        self._releasing = threading.Lock()
        threading.Thread(target=self._work, daemon=True).start()

    def __str__(self) -> str:
        return f"the trainer at {text.plain(self._name)}"

    def keep(self, number: int, outcome: Outcome) -> Sequence[Any]:
        """The reply as a message. A large sample is not kept: if it is lost, another is drawn.

        An idle client acknowledges nothing, and would hold memory that others are waiting for.
        """
        reply, frames = outcome
        message = (self.token, wire.encode((number, reply)), *frames)
        self.replies[number], self.answered = message, number
        if isinstance(reply, wire.Tunnel) and len(frames[-1]) > SMALL_BYTES:
            self.replies[number] = (*message[:2], m.encode(m.Later()))
        return message

    def acknowledge(self, number: int) -> None:
        while self.acknowledged < min(number, self.answered):
            self.acknowledged += 1
            del self.replies[self.acknowledged]

    def accept(self, request: wire.Request | m.Failure, frames: Sequence[Any]) -> bool:
        """Take the next request. True if `try_inline` must be called for it."""
        self.received += 1
        job = _Job(self.received, request, frames)
        if isinstance(request, wire.Drop) and self._handler:  # Its turn comes after the rollout.
            self._handler.transport.drop_rollout(request.number)
        if not isinstance(request, wire.Collect):
            self._held.append(job)
            self._ring_held()
        self._inline.append(job)
        thread_is_idle = self.answered + len(self._inline) == self.received
        if thread_is_idle and isinstance(job.request, wire.Step) and self._is_worth_inlining():
            return True
        self._hand_over()
        return False

    def try_inline(self, deadline_ns: int) -> Iterator[tuple[int, Outcome]]:
        """The outcomes of the steps that finish by then. The rest go to the thread."""
        while self._inline:
            job, handler = self._inline[0], self._handler
            assert handler and isinstance(job.request, wire.Step)
            if not (outcome := handler.try_finish(job.request, deadline_ns - time.monotonic_ns())):
                self._slow_steps += 1
                return self._hand_over()
            self._slow_steps = 0
            self._inline.popleft()
            yield job.number, outcome

    def end(self) -> None:
        """Free what it holds, whatever its thread is waiting for, then report as number 0."""
        self.ended = True
        self.replies.clear()
        self._jobs.put(None)
        threading.Thread(target=self._finish, daemon=True).start()

    def _ring_held(self, finished: _Job | None = None) -> None:
        """Start each command that nothing holds back any longer. Either thread may call it."""
        with self._ringing:
            if self._held and self._held[0] is finished:
                self._held.popleft()
            while self._held and self._handler:
                job = self._held[0]
                if not isinstance(job.request, _COMMANDS):
                    return
                self._held.popleft()
                try:
                    self._handler.ring(job.request, job.frames)
                    job.frames = ()
                except EnvServerError as error:
                    job.request = _failure(error)

    def _is_worth_inlining(self) -> bool:
        if not self._handler or self._handler.transport.layout.size > _INLINE_BYTES:
            return False
        return self._slow_steps < _SLOW_STREAK or not self.received % _RETRY_EVERY

    def _hand_over(self) -> None:
        while self._inline:
            self._jobs.put(self._inline.popleft())

    # ---- On other threads. ----

    def _finish(self) -> None:
        self._report(self, 0, (self._release(), ()))

    def _release(self) -> m.Done | m.Failure:
        with self._releasing:  # A second close would return before the pool is free.
            self._channel.close()
            try:
                if self._handler:
                    self._handler.transport.close()
            except EnvServerError as error:
                return m.Failure.of(error)
        return m.Done()

    def _work(self) -> None:
        while (job := self._jobs.get()) and not self.ended:
            try:
                outcome = self._carry_out(job)
            except EnvServerError as error:
                outcome = _failure(error), ()
            except (OSError, MemoryError) as error:
                outcome = m.Failure.of(OutOfCapacity(f"the server's system refused: {error}")), ()
            except Exception as error:  # A fault of ours must reach the trainer, which is waiting.
                _log.exception("a request of %s failed", self)
                outcome = m.Failure.of(EnvServerError(f"the gateway failed: {error!r}")), ()
            self._ring_held(job)
            self._report(self, job.number, outcome)
            if self.ended and isinstance(job.request, m.Open):
                self._release()  # The pool came too late for `end`.
            del job, outcome

    def _carry_out(self, job: _Job) -> Outcome:
        match request := job.request:
            case m.Failure():
                return request, ()
            case wire.Hello() | wire.Bye():
                raise InvalidRequest("Hello and Bye take number 0")
            case m.GetStatus() | m.ListEnvs():
                return self._backend.ask(request), ()  # type: ignore[return-value]
            case m.Open():
                return self._open(request), ()
            case wire.Tunnel():
                return wire.Tunnel(), self._tunnel(job.frames)
        if not self._handler:
            raise CallOrderError("this session has no pool; send Open first")
        if isinstance(request, wire.Drop):
            return m.Done(), ()
        if isinstance(request, calls.Call):
            _check_answer_size(
                request, self._handler.transport.layout.plan, self._settings.max_frame
            )
        return self._handler.finish(request, job.frames)

    def _open(self, request: m.Open) -> m.Opened:
        if self._handler:
            raise CallOrderError("a session opens one pool, once")
        if request.source:
            raise InvalidRequest("a remote trainer names an env in the catalog, never its source")
        name = f"{self._name} {request.trainer:.100}".rstrip()
        transport = self._backend.open(replace(request, trainer=name))
        try:
            self._handler = PoolHandler(transport, network=True)
        except BaseException:
            transport.close()
            raise
        self._name = name
        return m.Opened(transport.layout.plan)

    def _tunnel(self, frames: Sequence[Any]) -> list[Any]:
        if not frames:
            raise InvalidRequest("a tunnelled request has its header in the first frame")
        header, returned = self._channel.call(frames[0].bytes, [f.buffer for f in frames[1:]])
        return [header, *returned]


def _failure(error: EnvServerError) -> m.Failure:
    if isinstance(error, ServerUnavailable):
        error = ServerUnavailable(f"behind the gateway, {error}")
    return m.Failure.of(error)


def _check_answer_size(call: calls.Call, plan: Plan, limit: int) -> None:
    """By naming an env many times, a short call could ask for an answer of any size."""
    spec, count = plan.spec, plan.num_envs if call.ids is None else len(call.ids) // 8
    natural = 1 if isinstance(call, calls.Render) else plan.num_envs
    each = call.row_bytes(spec) or 256 + spec.state_bytes + spec.observation.nbytes
    if isinstance(call, calls.LoadPolicy) and (size := count * call.env_bytes) > _ROLLOUT_BYTES:
        raise OutOfCapacity(
            f"the rollout would take {text.size(size)}, and the most that one server sends over "
            f"the network is {text.size(_ROLLOUT_BYTES)}; ask for fewer steps"
        )
    if count > natural and count * each > limit:
        raise OutOfCapacity(
            f"a call for {count:,} envs could be answered by more than {text.size(limit)}; name "
            "fewer, or raise `envserver serve --max-frame`"
        )
