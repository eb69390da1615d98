"""The gateway's ROUTER: who may connect, and how much they may send."""

import contextlib
import hmac
import logging
import math
import socket
import time
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from envserver.protocol import frames, tcp, wire
from envserver.protocol.access import Endpoint
from envserver.server import keys
from envserver.server.settings import Settings

_log = logging.getLogger("envserver")

_ZAP_ENFORCE_DOMAIN = 93  # pyzmq counts it as a draft. With it, no authenticator means no entry.
_CORES_PER_THREAD = 4
_MOST_THREADS = 16
_COMPLAINT_SECONDS = 10.0
_EVENTS = "inproc://connections"


class _Admitter:
    """What pyzmq's authenticator asks about each client's public key."""

    def __init__(self, public: bytes) -> None:
        self._public = z85.encode(public)
        self._complained_at = -math.inf

    def callback(self, _domain: str, public: bytes) -> bool:
        admitted = hmac.compare_digest(public, self._public)
        if not admitted and time.monotonic() > self._complained_at + _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            _log.warning("refused a client whose access key is wrong")
        return admitted


class Listener:
    """ZeroMQ's own threads encrypt and exchange heartbeats, whatever a trainer's code is doing."""

    def __init__(self, settings: Settings, listener: int) -> None:
        threads = min(math.ceil(settings.cores / _CORES_PER_THREAD), _MOST_THREADS)
        self._context = zmq.Context(threads)
        self.router: frames.Socket = self._context.socket(zmq.ROUTER)
        self._silence_seconds = settings.grace / 3
        for option, value in {
            zmq.USE_FD: listener,
            zmq.ROUTER_MANDATORY: 1,  # A send then says whether the peer is connected.
            zmq.ROUTER_HANDOVER: 1,
            zmq.MAXMSGSIZE: settings.max_frame + 64,  # It counts the encryption's bytes too.
            zmq.RCVHWM: 2 * wire.WINDOW,
            zmq.SNDHWM: 4 * wire.WINDOW,
            zmq.HANDSHAKE_IVL: 10_000,
            zmq.HEARTBEAT_IVL: int(self._silence_seconds * 1000 / 10),
            zmq.HEARTBEAT_TIMEOUT: 0,  # `drop_silent_connections` takes its place.
        }.items():
            self.router.set(option, value)
        self._authenticator = None if settings.plaintext else self._lock(settings)
        self._connections: set[int] = set()  # Their descriptors.
        self.router.monitor(_EVENTS, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._monitor = self._context.socket(zmq.PAIR)
        self._monitor.set(zmq.RCVHWM, 0)  # When it is full, ZeroMQ's threads stop.
        self._monitor.connect(_EVENTS)
        with socket.socket(fileno=socket.dup(listener)) as bound:
            self._port = bound.getsockname()[1]
            self.router.set(zmq.IPV6, bound.family == socket.AF_INET6)
            self.router.bind(str(Endpoint(*bound.getsockname()[:2])))

    def drop_silent_connections(self) -> None:
        """Close each on which no byte has arrived for a third of the grace time."""
        while self._monitor.poll(0):
            event = recv_monitor_message(self._monitor)
            accepted = event["event"] == zmq.EVENT_ACCEPTED
            (self._connections.add if accepted else self._connections.discard)(int(event["value"]))
        for descriptor in self._connections:
            with contextlib.suppress(OSError), tcp.borrow(descriptor) as connection:
                # The descriptor may have been closed and reused since, so its port is checked.
                silent = tcp.silent_seconds(connection) > self._silence_seconds
                if silent and connection.getsockname()[1] == self._port:
                    connection.shutdown(socket.SHUT_RDWR)

    def close(self, linger_ms: int) -> None:
        self.router.monitor(None, 0)
        self._monitor.close(0)
        self.router.close(linger_ms)
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()

    def _lock(self, settings: Settings) -> ThreadAuthenticator:
        assert settings.state_dir
        secrets = keys.load(Path(settings.state_dir))
        authenticator = ThreadAuthenticator(self._context)
        authenticator.configure_curve_callback("*", _Admitter(secrets.client_public))
        authenticator.start()
        self.router.curve_secretkey = secrets.server_secret
        self.router.curve_server = True
        self.router.zap_domain = b"*"
        self.router.set(_ZAP_ENFORCE_DOMAIN, 1)
        return authenticator
