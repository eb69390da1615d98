"""One session with a gateway: numbered requests, sent again after a cut, and run exactly once."""

import contextlib
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from envserver.pool.forks import disown_on_fork
from envserver.protocol import messages as m
from envserver.protocol import text, wire
from envserver.protocol.access import AccessKey, Endpoint
from envserver.protocol.errors import AccessDenied, OutOfCapacity, ServerUnavailable
from envserver.protocol.timeouts import Timeout
from envserver.transports.handler import Outcome
from envserver.transports.remote.keepalive import keepalive
from envserver.transports.remote.reconnecting import (
    JOINED,
    REFUSED,
    ReconnectingSocket,
    Silence,
    probe,
)
from envserver.transports.sessions import Request

_HANDSHAKES = 3  # A server that is there and drops this many has another key.
_PROBE_SECONDS = 1.0
_RETRY_SECONDS = 0.05
_LINGER_MS = 500
_BYE = (wire.encode((0, 0, wire.Bye())),)
_HELLO = (wire.encode((0, 0, wire.Hello(wire.VERSION))),)


class RemoteSession:
    """See Session. A server that is just starting has the length of the timeout."""

    transport = "tcp"

    def __init__(self, endpoint: Endpoint, key: AccessKey | None, timeout: float) -> None:
        self.address = str(endpoint)
        self.pending: deque[Request] = deque()
        self._key, self._timeout = key, timeout
        self._talking = threading.RLock()
        self._numbered = self._sent = self._heard = 0
        self._busy = self._closing = self._silent = False
        self._failed_handshakes = self._pulses_ahead = 0
        self._silence: Silence | None = None
        self._absence: Timeout | None = None
        self._ended: m.Failure | None = None
        self._endpoint = self._find(endpoint, key)
        self._socket = ReconnectingSocket(self._endpoint, key)
        self._finalizer = weakref.finalize(self, _abandon, self._socket, self._talking)
        disown_on_fork(self)
        try:
            self._terms = self._greet()
        except BaseException:
            self._finalizer.detach()
            self._socket.close()
            raise

    def hold(self) -> None:
        """Keep the session even while this process is stopped."""
        keepalive.add(self._socket.token, self._endpoint, self._key, self._terms.grace_seconds)

    def transmit(self) -> None:
        self._talk(self._transmit)

    def settle(self, wait_ms: int | None = None) -> Outcome | None:
        call = self.pending[0]
        while not call.outcome:
            self._talk(self._await, call, wait_ms)
            if wait_ms is not None:
                break
        return call.outcome

    def drop_rollout(self, number: int) -> None:
        self.pending.append(Request(wire.Drop(number)))
        self.transmit()

    def close(self) -> None:
        self._end(f"the connection to {self.address} is closed")
        self._closing = True
        with self._talking:  # A thread that is waiting gives it up within a slice.
            if not self._busy and self._finalizer.detach():
                with contextlib.closing(self._socket):
                    keepalive.remove(self._socket.token)
                    self._say_bye()

    def disown(self) -> None:
        self._talking = threading.RLock()
        self._finalizer.detach()
        self._end("this connection belongs to the parent process; connect again after the fork")

    def require_frame(self, size: int, what: str) -> None:
        """The gateway would hang up on a longer frame, without a word."""
        if size > (limit := self._terms.max_frame_bytes):
            raise OutOfCapacity(
                f"{what} takes {text.size(size)} ({size:,} bytes), and {self.address} accepts "
                f"{text.size(limit)} at a time; send less, or raise `envserver serve --max-frame`"
            )

    # ---- Starting. ----

    def _find(self, endpoint: Endpoint, key: AccessKey | None) -> Endpoint:
        limit = Timeout(self._timeout)
        while True:
            try:
                reached, mechanism = probe(endpoint, min(self._timeout, 3600))
                break
            except TimeoutError:
                raise self._no_answer() from None
            except OSError as error:
                if limit.is_spent():
                    raise ServerUnavailable(
                        f"no server is running at {self.address} ({error.strerror or error}); "
                        "start one with `envserver serve --listen`, or check the address"
                    ) from None
            time.sleep(_RETRY_SECONDS)
        if mechanism not in ("CURVE", "NULL"):
            raise ServerUnavailable(f"what answers at {self.address} is not an envserver")
        if mechanism == "CURVE" and not key:
            raise AccessDenied(
                f"{self.address} needs its access key; set ENVSERVER_KEY (or key=, or --key) to "
                "what `envserver key` prints on the server"
            )
        if mechanism == "NULL" and key:
            raise AccessDenied(
                f"{self.address} runs with --plaintext, so it cannot prove that it is the server "
                'of this key; if you trust the network, connect with key=""'
            )
        return reached

    def _greet(self) -> wire.Welcome:
        limit, failures = Timeout(self._timeout), 0
        self._socket.send(_HELLO)
        while not (message := self._socket.receive()):
            for event in list(self._socket.events()):
                if event != JOINED:
                    failures += 1
                    self._socket.reconnect()
                self._socket.send(_HELLO)
            if failures >= _HANDSHAKES:
                raise AccessDenied(
                    f"{self.address} refused the access key; pass what `envserver key` prints on "
                    "that server, with the same --state-dir as `envserver serve`"
                )
            if limit.is_spent():
                raise self._no_answer()
        list(self._socket.events())  # Discarded: there is no request to send again yet.
        try:
            return m.expect(wire.decode_reply(message[0])[1], wire.Welcome)
        except wire.MALFORMED:
            raise ServerUnavailable(f"what answers at {self.address} is not an envserver") from None

    def _no_answer(self) -> ServerUnavailable:
        return ServerUnavailable(
            f"the server at {self.address} did not answer within {self._timeout:g} s; check the "
            "address, and any firewall on the way"
        )

    # ---- Talking. ----

    def _talk(self, work: Callable[..., None], *arguments: object) -> None:
        """If a signal handler calls `close` during the work, the closing is done here after it."""
        with self._talking:
            try:
                self._busy = True
                work(*arguments)
            finally:
                self._busy = False
                if self._closing:
                    self.close()

    def _transmit(self) -> None:
        for call in self.pending:
            if call.outcome or self._ended or (call.number or math.inf) <= self._sent:
                continue
            if call.number is None:
                if self._numbered >= self._heard + wire.WINDOW:
                    return
                # A step's actions were checked when the pool opened; its extras were not.
                checked = isinstance(call.message, wire.Step) and len(call.frames) == 1
                if not checked and (refusal := self._refusal(call)):
                    call.outcome = refusal, ()
                    continue
                call.number = self._numbered = self._numbered + 1
            self._socket.send((wire.encode((call.number, self._heard, call.message)), *call.frames))
            self._sent = call.number

    def _await(self, call: Request, wait_ms: int | None) -> None:
        """Take one message, which may be the call's reply, or wait a slice of time for it."""
        if self._sent < self._numbered or not self.pending[-1].number:
            self._transmit()
        if call.outcome:
            return
        if self._ended:
            raise self._ended.error()
        if message := self._socket.receive(wait_ms):
            self._silence = self._absence = None
            number, reply = wire.decode_reply(message[0])
            if number == call.number:
                call.outcome, self._heard = (reply, message[1:]), number
                self._pulses_ahead = 0
            else:
                self._hear_other(number, reply)
            return
        self._follow_handshakes()
        self._absence = None if self._socket.is_joined else self._absence or Timeout(self._timeout)
        if self._absence and self._absence.is_spent():
            self._absence = None
            self._check_presence()
        self._silence = self._silence or Silence(self._socket, self._terms.grace_seconds)
        self._silent = self._silence.is_spent()
        if self._silent:
            self._silence = None
            raise ServerUnavailable(
                f"the server at {self.address} has been silent for "
                f"{self._terms.grace_seconds:g} s, after which it frees a trainer's pools; "
                "check the network, then open a new pool"
            )

    def _refusal(self, call: Request) -> m.Failure | None:
        try:
            sizes = len(wire.encode((2**62, 2**62, call.message))), *map(len, call.frames)
            self.require_frame(max(sizes), "the request")
        except OutOfCapacity as error:
            return m.Failure.of(error)
        return None

    def _hear_other(self, number: int, reply: wire.Reply) -> None:
        """Replies come in order, so a pulse that is ahead of them means that one was lost."""
        if isinstance(reply, m.Failure) and not number:
            self._end(f"{self.address}: {reply.message}")
        elif isinstance(reply, wire.Pulse) and reply.answered > self._heard:
            self._pulses_ahead += 1
            if self._pulses_ahead.bit_count() == 1:  # Back off: a resend may be on its way.
                self._sent = 0

    def _follow_handshakes(self) -> None:
        for event in self._socket.events():
            self._sent = 0 if event == JOINED else self._sent
            self._failed_handshakes = 0 if event == JOINED else self._failed_handshakes + 1
            if event & REFUSED:
                self._end(self._replaced())

    def _check_presence(self) -> None:
        """Raise if the server is certainly gone. A host that is only silent may come back."""
        try:
            probe(self._endpoint, _PROBE_SECONDS)
        except (ConnectionRefusedError, ConnectionResetError):
            raise ServerUnavailable(
                f"the server at {self.address} has stopped, and its pools with it; start it "
                "again, then open a new pool"
            ) from None
        except OSError:
            self._failed_handshakes = 0
        if self._failed_handshakes >= _HANDSHAKES:
            raise ServerUnavailable(self._replaced())

    def _replaced(self) -> str:
        return f"{self.address} now has a server with another key; connect again"

    def _end(self, why: str) -> None:
        self._ended = self._ended or m.Failure.of(ServerUnavailable(why))

    def _say_bye(self) -> None:
        """Wait while the server closes the envs, and raise if it could not close them all."""
        grace = self._terms.grace_seconds
        silence = Silence(self._socket, min(self._timeout, grace) if self._silent else grace)
        self._socket.send(_BYE)
        while not silence.is_spent():
            if message := self._socket.receive():
                silence = Silence(self._socket, grace)
                number, reply = wire.decode_reply(message[0])
                if not number and isinstance(reply, m.Done | m.Failure):
                    with contextlib.suppress(ServerUnavailable):
                        m.expect(reply, m.Done)
                    return
            elif JOINED in list(self._socket.events()):
                self._socket.send(_BYE)
            elif self._socket.is_cut:
                return  # The server is gone, or the lease will run out.


def _abandon(connection: ReconnectingSocket, talking: "threading.RLock") -> None:
    """For a session that was never closed: free its pool now, not after the grace time."""
    keepalive.remove(connection.token)
    if talking.acquire(blocking=False):
        try:
            connection.send(_BYE)
            connection.close(_LINGER_MS)
        finally:
            talking.release()
