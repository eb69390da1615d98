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
from envserver.transports.connection import Connection

_MAX_STREAMS = 16


class LocalChannel:
    """See Channel. A gateway passes it whatever a remote client sent, and `memory` for replies."""

    def __init__(self, path: str, timeout: float, memory: wire.ReplyMemory | None = None) -> None:
        self._allocate = memory.take if memory else wire.allocate_freely
        self._path = path
        self._timeout = timeout
        # The idle streams and their rooms, oldest first. Each belongs to the thread that pops it.
        self._streams: dict[tuple[str, str], tuple[socket.socket, memoryview]] = {}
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
        if isinstance(request, r.Direct):
            return self._exchange(request, header, frames)
        if isinstance(request, r.Delete):
            self._close_stream((request.name, request.uid))
        with contextlib.closing(Connection(self._path, self._timeout)) as connection:
            reply = connection.ask(m.ReplayCall(bytes(header)))
        return reply.header if isinstance(reply, m.ReplayAnswer) else m.encode(reply), []

    def map(self, request: r.Map) -> tuple[socket.socket, int] | None:
        if not isinstance(stream := self._connect(request), socket.socket):
            return None
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            wire.accept_room(stack.enter_context(stream))
            wire.send(stream, m.encode(request), [])
            for descriptor in socket.recv_fds(stream, 1, 1)[1]:
                stack.pop_all()
                return stream, descriptor
        return None  # The next call finds out what is wrong.

    def close(self) -> None:
        self._closed = True
        self._close_spare()

    __del__ = disown = close

    def _close_spare(self) -> None:
        keys = list(self._streams)
        for key in keys if self._closed else keys[:-_MAX_STREAMS]:
            self._close_stream(key)

    def _close_stream(self, key: tuple[str, str]) -> None:
        if idle := self._streams.pop(key, None):
            idle[0].close()

    def _connect(self, request: r.Direct) -> socket.socket | m.Reply:
        with contextlib.closing(Connection(self._path, self._timeout)) as connection:
            reply = connection.ask(m.ReplayConnect(request.name, request.uid))
            if not isinstance(reply, m.Done):
                return reply
            stream = socket.socket(fileno=os.dup(connection.descriptors(1)[0]))
        stream.settimeout(min(self._timeout, threading.TIMEOUT_MAX / 2))
        return stream

    def _exchange(
        self, request: r.Direct, header: bytes, frames: Sequence[Frame]
    ) -> tuple[bytes, list[Frame]]:
        """A stream is kept only after a whole exchange, so no reply can go to the wrong request."""
        key, answered = (request.name, request.uid), False
        stream, room = self._streams.pop(key, None) or (self._connect(request), None)
        if not isinstance(stream, socket.socket):
            return m.encode(stream), []
        try:
            room = room or wire.accept_room(stream)
            wire.send(stream, header, frames, room)
            reply, payload = wire.receive(stream, allocate=self._allocate)
            answered = True
        except TimeoutError:
            silence = ServerUnavailable(
                f"replay {request.name!r} did not answer within {self._timeout:g} s; is its "
                "process suspended?"
            )
            return m.encode(m.Failure.of(silence)), []
        except (wire.MemoryBusy, ConnectionError) as error:
            return m.encode(m.Later(lost=isinstance(error, ConnectionError))), []
        finally:
            if not answered:
                stream.close()
        self._streams[key] = stream, room
        self._close_spare()
        return reply, [payload] if payload else []
