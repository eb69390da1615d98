"""A server's local sockets: the ZeroMQ ROUTER, the lifelines' listener, and the lock on both."""

import asyncio
import contextlib
import fcntl
import logging
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import zmq
import zmq.asyncio

from envserver.protocol import messages as m
from envserver.protocol.errors import InvalidRequest, ServerUnavailable

_log = logging.getLogger("envserver")

_MAX_PATH_BYTES = 107 - len(m.LIFELINE_SUFFIX)

Handler = Callable[[bytes, bytes], None]  # Given a request's number and body.


class Router:
    """Routes each message to the handler of the peer that sent it, by a token that it was given."""

    def __init__(self, path: Path, router: zmq.asyncio.Socket, listener: socket.socket) -> None:
        self.path = path
        self.listener = listener
        self._router = router
        self._handlers: dict[bytes, Handler] = {}

    @contextlib.contextmanager
    def greet(self, lifeline: socket.socket, handler: Handler) -> Iterator[bytes]:
        """Give a new peer its token, which is valid within the block."""
        token = secrets.token_hex(16).encode()
        lifeline.send(m.encode(m.Hello(m.VERSION, token, str(self.path), os.getpid())))
        self._handlers[token] = handler
        try:
            yield token
        finally:
            del self._handlers[token]

    def send(self, token: bytes, number: bytes, message: object) -> None:
        """Never waits: a ROUTER drops messages to a peer that is gone or has stopped reading."""
        self._router.send_multipart([token, number, m.encode(message)], zmq.DONTWAIT)

    async def route(self) -> None:
        """Runs until cancelled."""
        while True:
            token, *frames = await self._router.recv_multipart()
            # Any frames before the last two are part of a request that Ctrl-C interrupted.
            if len(frames) >= 2 and token in self._handlers:
                try:
                    self._handlers[token](*frames[-2:])
                except Exception:  # One peer's message must not end the server.
                    _log.exception("a message could not be handled")
            await asyncio.sleep(0)  # A queued message is received without a pause for other tasks.


@contextlib.contextmanager
def open_router(path: Path, share_with_group: bool) -> Iterator[Router]:
    """Bind, unless another server has the path. Only this user, or its group, can connect."""
    if len(bytes(path)) > _MAX_PATH_BYTES:
        raise InvalidRequest(
            f"the socket path {str(path)!r} is longer than {_MAX_PATH_BYTES} bytes; "
            "give a shorter one with --socket"
        )
    lifelines = Path(f"{path}{m.LIFELINE_SUFFIX}")
    with contextlib.ExitStack() as stack:
        stack.callback(os.umask, umask := os.umask(0o007 if share_with_group else 0o077))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(Path(f"{path}.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for each in (path, lifelines):
                if each.exists() and not each.is_socket():
                    raise FileExistsError(f"{each} exists and is not a socket")
                each.unlink(missing_ok=True)
                stack.callback(each.unlink, missing_ok=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(str(lifelines))
        except BlockingIOError:
            raise ServerUnavailable(
                f"another server is running on {path}; stop it, or give this one another "
                "--state-dir and --socket"
            ) from None
        except OSError as error:
            raise InvalidRequest(
                f"cannot serve on {path}: {error}; choose another --state-dir or --socket"
            ) from None
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        context = stack.enter_context(zmq.asyncio.Context())
        router = stack.enter_context(context.socket(zmq.ROUTER))
        router.linger = 0
        router.bind(f"ipc://{path}")
        os.umask(umask)
        yield Router(path, router, listener)
