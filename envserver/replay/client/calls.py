"""A client's replay channels: one for each thread that is calling at the moment."""

import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from envserver.pool.forks import disown_on_fork
from envserver.pool.transport import Backend, Channel, Frame
from envserver.protocol import messages as m
from envserver.protocol import replay_messages as r
from envserver.protocol.errors import CallOrderError, ServerUnavailable, WorkerCrashed

_MAX_LOSSES = 4

_Answer = TypeVar("_Answer")


class _Closable(Protocol):
    def close(self) -> None: ...


class Caller:
    """A channel is dropped after any failure or a fork, and another is opened when needed.

    Every request is safe to send again.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend
        self._idle: list[Channel] = []
        self._mappings: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._lock = threading.Lock()

    def call(self, request: r.Request, *frames: Frame) -> tuple[r.Reply, Sequence[Frame]]:
        """The reply, for as long as the server keeps saying that it is coming."""
        header, losses = m.encode(request), 0
        while losses < _MAX_LOSSES:
            answer, payload = self._use(lambda channel: channel.call(header, frames))
            reply: r.Reply = r.decode_reply(answer)
            if isinstance(reply, m.Failure):
                raise reply.error()
            if not isinstance(reply, m.Later):
                return reply, payload
            losses += reply.lost
            if reply.lost:
                time.sleep(0.02 * losses)  # For the server to notice the death.
        raise WorkerCrashed(
            f"the process of replay {request.name!r} died {losses} times during one call; its rows "
            "are kept, and the server's log has the cause"
        )

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise CallOrderError("the client is closed; connect again")
        return self._backend

    def map(self, request: r.Map, owner: _Closable) -> tuple[socket.socket, int] | None:
        """See Channel.map. The owner is closed with this caller."""
        with self._lock:
            self._mappings.add(owner)
        return self._use(lambda channel: channel.map(request))

    def close(self) -> None:
        with self._lock:
            self._backend = None
            held: list[_Closable] = [*self._idle, *self._mappings]
            self._idle = []
        for each in held:
            each.close()

    def disown(self) -> None:
        self._idle, self._lock = [], threading.Lock()

    def _use(self, work: Callable[[Channel], _Answer], may_repeat: bool = True) -> _Answer:
        with self._lock:
            backend = self.backend
            channel = self._idle.pop() if self._idle else None
        reused = channel is not None
        if channel is None:
            channel = backend.replay_channel()
            disown_on_fork(self)
        try:
            answer = work(channel)
        except ServerUnavailable:
            with self._lock:
                stale, self._idle = self._idle, []
            for each in (channel, *stale):
                each.close()
            if reused and may_repeat:  # Its server may have stopped long ago, and be back.
                return self._use(work, False)
            raise
        except BaseException:
            channel.close()
            raise
        with self._lock:
            if self._backend:
                self._idle.append(channel)
                return answer
        channel.close()
        return answer
