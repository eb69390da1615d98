"""The ROUTER -> each session's requests, exactly once and in order -> their replies.

One thread has the ROUTER and every session's numbers. It rings steps itself, and sends the results
of those that are done within a moment. Whatever may take longer goes to the session's own thread.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import zmq

from envserver.protocol import frames, wire
from envserver.protocol import messages as m
from envserver.protocol.errors import (
    EnvServerError,
    InvalidRequest,
    OutOfCapacity,
    ServerUnavailable,
)
from envserver.server.gateway.listener import Listener
from envserver.server.gateway.session import Session
from envserver.server.settings import Settings
from envserver.transports.handler import Outcome

_log = logging.getLogger("envserver")

_INLINE_NS = 500_000  # The longest that the ROUTER is left unread, for steps to finish.
_LOOK_MS = 50  # How often leases and standard input are looked at.
_BURST = 64  # Messages read before the steps that they rang are looked at.
_PULSES_PER_GRACE = 20
_SESSIONS_PER_POOL = 4  # There are also those of replays and of questions.
_SPARE_SESSIONS = 64
_LINGER_MS = 200
_NO_SESSION = (
    "the server has restarted, or freed this trainer's pools after it was out of reach for {:g} s "
    "(--grace); open a new pool"
)


class Gateway:
    def __init__(self, settings: Settings, listener: int) -> None:
        self._settings = settings
        self._listener = Listener(settings, listener)
        self._router = self._listener.router
        self._router.set(zmq.RCVTIMEO, _LOOK_MS)
        self._owed: set[Session] = set()  # Those with a reply still to come.
        self._sessions: dict[bytes, Session] = {}  # With those whose envs are still closing.
        self._inline: dict[Session, None] = {}  # Those with steps that this thread awaits.
        self._finished: deque[tuple[Session, int, Outcome]] = deque()
        self._wakeups = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def run(self, until_readable: int) -> None:
        """Serve, then tell every session that the server is stopping."""
        sources: list[tuple[Any, int]] = [
            (each, int(zmq.POLLIN)) for each in (self._router, self._wakeups, until_readable)
        ]
        pulse_seconds, pulse_at = self._settings.grace / _PULSES_PER_GRACE, 0.0
        look_at = 0.0
        while True:
            # With no thread at work only the ROUTER matters, and a read is cheaper than a poll.
            if not self._owed and time.monotonic() < look_at:
                self._read(0)
                continue
            ready: dict[Any, int] = dict(zmq.zmq_poll(sources, _LOOK_MS if self._owed else 0))
            if until_readable in ready:
                break
            if self._wakeups in ready:
                os.eventfd_read(self._wakeups)
                while self._finished:
                    self._answer(*self._finished.popleft())
            if self._router in ready:
                self._read(frames.DONTWAIT)
            look_at = (now := time.monotonic()) + _LOOK_MS / 1000
            if now >= pulse_at:
                pulse_at = now + pulse_seconds
                self._tend_leases(now)
        stopped = ServerUnavailable("the server has stopped, and its pools with it")
        for token in self._sessions:
            self._tell(token, m.Failure.of(stopped))
        self._listener.close(_LINGER_MS)

    # ---- Requests. ----

    def _read(self, flags: int) -> None:
        for _ in range(_BURST):
            try:
                token, *message = frames.receive(self._router, flags)
            except zmq.Again:
                break
            flags = frames.DONTWAIT
            try:
                self._hear(token.bytes, message)
            except EnvServerError as error:
                self._tell(token.bytes, m.Failure.of(error))
            if not frames.is_readable(self._router):
                break
        deadline = time.monotonic_ns() + _INLINE_NS
        inline, self._inline = self._inline, {}
        for session in inline:
            for number, outcome in session.try_inline(deadline):
                self._answer(session, number, outcome)

    def _hear(self, token: bytes, message: list[Any]) -> None:
        try:
            envelope = wire.decode_envelope(message[0])
        except wire.MALFORMED as error:
            raise InvalidRequest(f"the header is malformed: {error!s:.200}") from None
        request: wire.Request | m.Failure
        try:
            request = wire.decode_request(envelope.body)
        except wire.MALFORMED as error:
            request = m.Failure.of(InvalidRequest(f"the request is malformed: {error!s:.200}"))
        if len(message) > 1 + wire.MAX_FRAMES:
            request = m.Failure.of(
                InvalidRequest(f"a request has at most {wire.MAX_FRAMES} frames")
            )
        session, number = self._sessions.get(token), envelope.number
        if session and session.ended:
            return  # A refusal would be taken for the answer to its Bye.
        if not number:
            return self._manage(token, request, message[0])
        if not session:
            raise ServerUnavailable(_NO_SESSION.format(self._settings.grace))
        session.acknowledge(envelope.acknowledged)
        if number in session.replies:  # It was sent again.
            self._send(session.replies[number])
        elif number == session.received + 1:  # After a gap, the trainer will send both again.
            if number > session.acknowledged + wire.WINDOW:
                raise InvalidRequest(f"at most {wire.WINDOW} requests may be unacknowledged")
            self._owed.add(session)
            if session.accept(request, message[1:]):
                self._inline[session] = None

    def _manage(self, token: bytes, request: object, header: zmq.Frame) -> None:
        if isinstance(request, wire.Hello):
            self._welcome(token, request, header)
        elif not isinstance(request, wire.Bye):
            raise InvalidRequest("number 0 is for Hello and Bye; requests count from 1")
        elif token in self._sessions:
            self._end(self._sessions[token])
        else:
            self._tell(token, m.Done())

    def _welcome(self, token: bytes, hello: wire.Hello, header: zmq.Frame) -> None:
        settings = self._settings
        if hello.version != wire.VERSION:
            older = "server" if hello.version > wire.VERSION else "client"
            raise ServerUnavailable(
                f"the server speaks wire protocol {wire.VERSION} and the client {hello.version}; "
                f"upgrade envserver on the {older}"
            )
        if len(token) != wire.TOKEN_BYTES:
            raise InvalidRequest(f"set the routing id to {wire.TOKEN_BYTES} unguessable bytes")
        if token not in self._sessions:
            if len(self._sessions) >= settings.max_pools * _SESSIONS_PER_POOL + _SPARE_SESSIONS:
                raise OutOfCapacity(
                    f"the server has its limit of {len(self._sessions):,} remote sessions; close "
                    "some, or raise `envserver serve --max-pools`"
                )
            peer = str(header.get("Peer-Address")).removeprefix("::ffff:")
            self._sessions[token] = Session(token, peer, settings, self._report)
        self._tell(token, wire.Welcome(wire.VERSION, settings.grace, settings.max_frame))

    # ---- Replies. ----

    def _report(self, session: Session, number: int, outcome: Outcome) -> None:
        """Called by the sessions' threads."""
        self._finished.append((session, number, outcome))
        os.eventfd_write(self._wakeups, 1)

    def _answer(self, session: Session, number: int, outcome: Outcome) -> None:
        if not number:  # All that it held is free.
            self._owed.discard(self._sessions.pop(session.token))
            self._tell(session.token, outcome[0])
        elif not session.ended:
            self._send(session.keep(number, outcome))
            if number == session.received:
                self._owed.discard(session)

    def _tell(self, token: bytes, reply: wire.Reply) -> bool:
        """Send as number 0, which is about the session itself."""
        return self._send((token, wire.encode((0, reply))))

    def _send(self, message: Sequence[Any]) -> bool:
        """Whether the peer is connected. What it has no room for is dropped, and delays nobody."""
        try:
            frames.send(self._router, message)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    # ---- Leases. ----

    def _tend_leases(self, now: float) -> None:
        """A session ends a grace time after its connection. Sending a pulse tests for that."""
        self._listener.drop_silent_connections()
        for session in self._sessions.values():
            connected = self._tell(session.token, wire.Pulse(session.answered))
            if session.ended:
                continue
            if connected and session.lost_at is not None:
                session.lost_at = None
                _log.info("%s is back", session)
            elif not connected and session.lost_at is None:
                session.lost_at = now
                _log.info("%s is out of reach; waiting %g s for it", session, self._settings.grace)
            elif session.lost_at is not None and now - session.lost_at >= self._settings.grace:
                _log.warning("%s did not come back; its lease is over", session)
                self._end(session)

    def _end(self, session: Session) -> None:
        self._inline.pop(session, None)
        self._owed.add(session)
        session.end()
