"""Replay requests on this machine: to the coordinator, or straight to the replay's process."""

import contextlib
import os
import socket
import threading
from collections.abc import Sequence

from envserver.pool.forks import disown_on_fork
from envserver.pool.transport import Frame
from envserver.protocol import messages as m
from envserver.protocol import replay_messages as r
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest, ServerUnavailable
from envserver.replay import wire
from envserver.replay.service.replies import ReplyMemory
from envserver.transports.connection import Connection

_MAX_STREAMS = 16


class _NoMemory(Exception):
    """Other samples hold all of it, for now."""


class _Stream:
    """To a replay's process. Its room comes with the first exchange."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._room: memoryview | None = None

    def send(self, header: bytes, frames: Sequence[Frame]) -> None:
        self._room = self._room or wire.accept_room(self.socket)
        wire.send(self.socket, header, frames, self._room)

    def close(self) -> None:
        self._room = None
        self.socket.close()


class LocalChannel:
    """See Channel. A gateway passes it whatever a remote client sent, and `memory` for replies."""

    def __init__(self, path: str, timeout: float, memory: ReplyMemory | None = None) -> None:
        self._memory = memory
        self._path = path
        self._timeout = timeout
        self._streams: dict[tuple[str, str], _Stream] = {}  # The idle ones, oldest first.
        self._lock = threading.Lock()
        self._closed = False
        disown_on_fork(self)

    def call(self, header: bytes, frames: Sequence[Frame]) -> tuple[bytes, list[Frame]]:
        if self._closed:
            raise ServerUnavailable("the connection to the server's replays is closed")
        try:
            request = r.decode_request(header)
            if isinstance(request, r.Map):
                raise InvalidRequest("only a client on the server's machine can map a replay")
            if wire.payload_bytes(frames) > r.MAX_PAYLOAD_BYTES:
                raise InvalidRequest(f"one call may carry {text.size(r.MAX_PAYLOAD_BYTES)}")
        except InvalidRequest as error:
            return m.encode(m.Failure.of(error)), []
        if not isinstance(request, r.Direct):
            with contextlib.closing(Connection(self._path, self._timeout)) as connection:
                reply = connection.ask(m.ReplayCall(bytes(header)))
            return reply.header if isinstance(reply, m.ReplayAnswer) else m.encode(reply), []
        with self._lock:
            idle = self._streams.pop((request.name, request.uid), None)
        stream = idle or self._connect(request)
        if not isinstance(stream, _Stream):
            return m.encode(stream), []
        return self._exchange(stream, request, header, frames)

    def map(self, request: r.Map) -> tuple[socket.socket, int] | None:
        if not isinstance(stream := self._connect(request), _Stream):
            return None
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            stack.callback(stream.close)
            stream.send(m.encode(request), [])
            for descriptor in socket.recv_fds(stream.socket, 1, 1)[1]:
                stack.pop_all()
                return stream.socket, descriptor
        return None  # The next call finds out what is wrong.

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._streams:
                self._streams.popitem()[1].close()

    __del__ = close

    def disown(self) -> None:
        self._lock = threading.Lock()
        self.close()

    def _connect(self, request: r.Direct) -> _Stream | m.Reply:
        with contextlib.closing(Connection(self._path, self._timeout)) as connection:
            reply = connection.ask(m.ReplayConnect(request.name, request.uid))
            if not isinstance(reply, m.Done):
                return reply
            stream = socket.socket(fileno=os.dup(connection.descriptors(1)[0]))
        stream.settimeout(min(self._timeout, threading.TIMEOUT_MAX / 2))
        return _Stream(stream)

    def _allocate(self, size: int) -> memoryview:
        taken = self._memory.take(size) if self._memory else wire.allocate_freely(size)
        if taken is None:
            raise _NoMemory
        return taken

    def _exchange(
        self, stream: _Stream, request: r.Direct, header: bytes, frames: Sequence[Frame]
    ) -> tuple[bytes, list[Frame]]:
        """A stream is kept only after a whole exchange, so no reply can go to the wrong request."""
        answered = False
        try:
            stream.send(header, frames)
            reply, payload = wire.receive(stream.socket, allocate=self._allocate)
            answered = True
        except _NoMemory:
            return m.encode(m.Later()), []
        except TimeoutError:
            silence = ServerUnavailable(
                f"replay {request.name!r} did not answer within {self._timeout:g} s; is its "
                "process suspended?"
            )
            return m.encode(m.Failure.of(silence)), []
        except ConnectionError:
            return m.encode(m.Later(lost=True)), []
        finally:
            with self._lock:
                if answered and not self._closed:
                    self._streams[request.name, request.uid] = stream
                else:
                    stream.close()
                if len(self._streams) > _MAX_STREAMS:
                    self._streams.pop(next(iter(self._streams))).close()
        return reply, [payload] if payload else []
