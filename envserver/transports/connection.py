"""One conversation with a coordinator on this machine: a lifeline and a DEALER."""

import contextlib
import itertools
import os
import socket
import threading
import weakref

import zmq

from envserver.pool.forks import disown_on_fork
from envserver.protocol import frames
from envserver.protocol import messages as m
from envserver.protocol.errors import AccessDenied, OutOfCapacity, ServerUnavailable
from envserver.protocol.timeouts import SLICE_NS, Timeout


class NobodyListening(ServerUnavailable):
    """There is no server on the socket, or none yet."""


class Connection:
    """One thread at a time may talk; any may close. The server frees its pool when it closes."""

    def __init__(self, path: str, timeout: float) -> None:
        self._address = f"ipc://{path}"
        self._timeout = timeout
        self._numbers = itertools.count()
        self._talking = threading.RLock()
        self._closers: set[int] = set()  # The threads that have called `close`.
        self._alerts = 0
        self._descriptors: list[int] = []
        self._sockets = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, self._sockets.close)
        self._finalizer.atexit = False  # Other threads may still be using it.
        disown_on_fork(self)
        try:
            self._connect(path)
        except BaseException:
            self._finalizer()
            raise

    def ask(self, request: m.Request, timeout: float | None = None) -> m.Reply:
        """Send a request, and return the reply. Those to interrupted requests are dropped."""
        number, timeout = b"%d" % next(self._numbers), timeout or self._timeout
        with self._talking:
            self._read_lifeline()
            try:
                self._dealer.send_multipart([number, m.encode(request)], zmq.DONTWAIT)
            except zmq.Again:
                raise self._silence(self._timeout) from None
            limit = Timeout(timeout)
            while True:
                if self._dealer in dict(self._poller.poll(SLICE_NS // 1_000_000)):
                    *answered, body = self._dealer.recv_multipart()  # Ctrl-C may have cut it short.
                    if answered == [number]:
                        return m.decode_reply(body)
                self._read_lifeline()
                if limit.is_spent():
                    raise self._silence(timeout)

    def count_alerts(self) -> int:
        """How often the server has had bad news. Raises if it is gone."""
        with self._talking:
            self._read_lifeline()
        return self._alerts

    def descriptors(self, count: int) -> list[int]:
        """Those that came before the latest reply. They close with this connection."""
        with self._talking:
            self._read_lifeline()
        if len(self._descriptors) < count:
            raise OutOfCapacity("this process has too many open files; raise `ulimit -n`")
        return self._descriptors[-count:]

    def close(self, farewell: m.Request | None = None) -> None:
        """Hang up, once the server has carried out `farewell`. Its failure is raised."""
        self._closers.add(threading.get_ident())
        with self._talking:  # A thread that is talking gives it up within a slice.
            try:
                with contextlib.suppress(ServerUnavailable):
                    while farewell and self._finalizer.alive:
                        if not isinstance(reply := self.ask(farewell), m.Later):
                            m.expect(reply, m.Done)
                            break
            finally:
                if self._finalizer.alive:
                    with contextlib.suppress(OSError):
                        self._lifeline.shutdown(socket.SHUT_RDWR)  # A fork may hold a copy.
                    self._finalizer()

    def disown(self) -> None:
        self._talking = threading.RLock()
        if self._finalizer.detach() and hasattr(self, "_lifeline"):
            self._lifeline.close()
            for descriptor in self._descriptors:
                os.close(descriptor)

    def _connect(self, path: str) -> None:
        try:
            self._lifeline = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._sockets.enter_context(self._lifeline).settimeout(self._timeout)
            self._lifeline.connect(path + m.LIFELINE_SUFFIX)
            greeting = self._lifeline.recv(4096)
            self._lifeline.setblocking(False)
            self._dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
            self._sockets.enter_context(self._dealer)
        except TimeoutError:
            raise self._silence(self._timeout) from None
        except PermissionError:
            raise AccessDenied(
                f"{self._address} is private to another user; run as that user, or start the "
                "server with --share-with-group and join its group"
            ) from None
        except (FileNotFoundError, ConnectionError, BlockingIOError):
            raise NobodyListening(
                f"no server is running at {self._address}; start one with `envserver serve`, or "
                "check the address"
            ) from None
        except (OSError, zmq.ZMQError) as error:
            raise ServerUnavailable(f"cannot connect to {self._address}: {error}") from None
        if not greeting:
            raise self._loss()
        hello = m.decode_hello(greeting)
        if hello.version != m.VERSION:
            older = "server" if hello.version < m.VERSION else "client"
            raise ServerUnavailable(
                f"{self._address} speaks protocol {hello.version} and this client {m.VERSION}; "
                f"upgrade envserver on the {older}"
            )
        frames.join(self._dealer, hello.token, path)
        self._poller = zmq.Poller()
        self._poller.register(self._dealer, zmq.POLLIN)
        self._poller.register(self._lifeline, zmq.POLLIN)

    def _read_lifeline(self) -> None:
        if self._closers and threading.get_ident() not in self._closers:
            raise ServerUnavailable(f"the connection to {self._address} is closed")
        while True:
            try:
                news, descriptors, _, _ = socket.recv_fds(self._lifeline, 1, 2)
            except BlockingIOError:
                return
            except OSError:
                news, descriptors = b"", []
            if not news:
                raise self._loss()
            self._alerts += news == b"!"
            self._descriptors += descriptors
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                self._sockets.callback(os.close, descriptor)

    def _loss(self) -> ServerUnavailable:
        return ServerUnavailable(
            f"the server at {self._address} has stopped, and its pools with it; start it again, "
            "then open a new pool"
        )

    def _silence(self, seconds: float) -> ServerUnavailable:
        return ServerUnavailable(
            f"the server at {self._address} did not answer within {seconds:g} s; is it suspended?"
        )
