"""One TCP connection to a gateway, which ZeroMQ keeps making again, and why it may fail."""

import contextlib
import secrets
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from envserver.protocol import frames, tcp, wire
from envserver.protocol.access import AccessKey, Endpoint
from envserver.protocol.errors import OutOfCapacity
from envserver.protocol.timeouts import SLICE_NS, Timeout

JOINED = zmq.EVENT_HANDSHAKE_SUCCEEDED
REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
DROPPED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL  # As a server with another key does.

_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"  # The start of ZMTP's, to which a peer adds its own.
_MECHANISM = slice(12, 32)
# Heartbeats alone stay below these: the gateway's 30 in a grace time, and its answers to ours.
_HEARTBEAT_BYTES = 2048
_HEARTBEAT_BYTES_PER_SECOND = 256
_OPTIONS = {
    zmq.IPV6: 1,
    zmq.LINGER: 0,
    zmq.SNDHWM: 0,  # The protocol's window bounds it.
    zmq.RCVHWM: 0,  # A full queue would leave the gateway's heartbeats unanswered.
    zmq.RCVTIMEO: SLICE_NS // 1_000_000,
    zmq.CONNECT_TIMEOUT: 2000,  # The kernel's retries would grow too far apart.
    zmq.RECONNECT_IVL_MAX: 500,
    zmq.HEARTBEAT_IVL: 250,  # Within a third of the shortest grace time.
    zmq.HEARTBEAT_TIMEOUT: 0,  # It would cut a slow link in the middle of a long frame.
    zmq.TCP_MAXRT: 20_000,  # The kernel cuts a link that acknowledges no heartbeat for this long.
}


def probe(endpoint: Endpoint, seconds: float) -> tuple[Endpoint, str]:
    """Where the name led, and the security that ZeroMQ offers there, if that is what answered.

    ZeroMQ hides why a connection failed. This raises the OSError.
    """
    with socket.create_connection((endpoint.host, endpoint.port), seconds) as peer:
        reached = Endpoint(*peer.getpeername()[:2])
        peer.sendall(_GREETING)
        with peer.makefile("rb") as stream:
            if not (first := stream.read(1)):
                raise ConnectionResetError("the connection was closed at once")
            greeting = first + stream.read(_MECHANISM.stop - 1) if first == b"\xff" else b""
    return reached, greeting[_MECHANISM].rstrip(b"\0").decode(errors="replace")


class ReconnectingSocket:
    """One thread at a time. Its own context gives each connection a thread to decrypt on."""

    def __init__(self, endpoint: Endpoint, key: AccessKey | None, token: bytes = b"") -> None:
        self._endpoint, self._key = endpoint, key
        self.token = token or secrets.token_hex(wire.TOKEN_BYTES // 2).encode()
        self._sockets = contextlib.ExitStack()
        self._interrupted = True  # An interruption may have left half a message in the socket.
        try:
            self._context = zmq.Context()
            self.reconnect()
        except zmq.ZMQError as error:
            raise OutOfCapacity(f"cannot make a socket: {error}; raise `ulimit -n`") from None

    def reconnect(self) -> None:
        """A new connection to the same session."""
        self._interrupted = True
        self.is_joined = self.is_cut = False  # As far as `events` has read.
        self._descriptor = -1
        self._sockets.close()
        self._dealer = dealer = self._sockets.enter_context(self._context.socket(zmq.DEALER))
        for option, value in _OPTIONS.items():
            dealer.set(option, value)
        dealer.set(zmq.ROUTING_ID, self.token)
        if self._key:
            dealer.curve_serverkey = self._key.server_public
            dealer.curve_secretkey = self._key.client_secret
            dealer.curve_publickey = zmq.curve_public(z85.encode(self._key.client_secret))
        events = f"inproc://{secrets.token_hex(8)}"
        dealer.monitor(
            events, JOINED | REFUSED | DROPPED | zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED
        )
        self._monitor = self._sockets.enter_context(self._context.socket(zmq.PAIR))
        self._monitor.set(zmq.RCVHWM, 0)  # When it is full, the connection's thread stops.
        self._monitor.connect(events)
        self._sockets.callback(dealer.monitor, None, 0)
        dealer.connect(str(self._endpoint))
        self._interrupted = False

    def send(self, message: Sequence[Any]) -> None:
        """It may be lost, but then a JOINED or REFUSED event follows."""
        if self._interrupted:
            self.reconnect()
        self._interrupted = True
        try:  # noqa: SIM105  # `suppress` costs three calls, in every step.
            frames.send(self._dealer, message)
        except zmq.Again:
            pass
        self._interrupted = False

    def receive(self, wait_ms: int | None = None) -> list[Any] | None:
        """None after that time, or after a slice."""
        if self._interrupted:
            self.reconnect()
        if wait_ms is not None and not self._dealer.poll(wait_ms):
            return None
        self._interrupted = True
        try:
            message = frames.receive(self._dealer)
        except zmq.Again:
            message = None
        self._interrupted = False
        return message

    def events(self) -> Iterator[int]:
        """How each handshake since the last call ended."""
        while self._monitor.poll(0):
            self._interrupted = True
            message = recv_monitor_message(self._monitor)
            if (event := message["event"]) == zmq.EVENT_CONNECTED:
                self._descriptor = int(message["value"])
            else:
                self.is_joined, self.is_cut = event == JOINED, event != JOINED
            self._interrupted = False
            if event not in (zmq.EVENT_CONNECTED, zmq.EVENT_DISCONNECTED):
                yield event

    def bytes_received(self) -> int:
        """On the present connection, including the part of a message that has arrived so far."""
        if self.is_joined:
            with contextlib.suppress(OSError), tcp.borrow(self._descriptor) as connection:
                return tcp.bytes_received(connection)
        return 0

    def close(self, linger_ms: int = 0) -> None:
        if not self._dealer.closed:
            self._dealer.set(zmq.LINGER, linger_ms)
        self._sockets.close()
        self._context.destroy()


class Silence:
    """A time limit on waiting for one message, which starts again while a long one is arriving."""

    def __init__(self, connection: ReconnectingSocket, seconds: float) -> None:
        self._connection, self._seconds = connection, seconds
        self._limit, self._received = Timeout(seconds), connection.bytes_received()

    def is_spent(self) -> bool:
        """Call it after each slice of the wait."""
        if not self._limit.is_spent():
            return False
        before, self._received = self._received, self._connection.bytes_received()
        self._limit = Timeout(self._seconds)
        arrived = self._received - before if self._received >= before else self._received
        return arrived < _HEARTBEAT_BYTES + _HEARTBEAT_BYTES_PER_SECOND * self._seconds
