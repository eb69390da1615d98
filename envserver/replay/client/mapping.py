"""A local client's own view of a replay's segment, which spares its arrays a trip through a socket.

On a shared server the view is read-only and is used only to copy frames, which needs no lock. So a
trainer that is suspended or goes wrong can hold up no one else. On its own embedded server, a
trainer takes the lock and does everything itself.
"""

import contextlib
import fcntl
import os
import socket
import threading
import time
import weakref

from envserver._native.replay import is_quiet
from envserver.pool.forks import disown_on_fork
from envserver.protocol import replay_messages as r
from envserver.replay.client.calls import Caller
from envserver.replay.layout import LOCK_SECONDS, OpenStore, StoreLayout

_RETRY_SECONDS = 1.0


class Mapping:
    """It lasts as long as the replay's process that gave it, and is then made again."""

    def __init__(self, caller: Caller, name: str, description: r.Description) -> None:
        assert description.schema
        self.description = description  # The latest with this schema.
        self.layout = StoreLayout(description.schema, description.parameters)
        self._caller = caller
        self._request = r.Map(name, description.uid)
        self._held: tuple[OpenStore, socket.socket] | None = None
        self._lock = threading.Lock()
        self._next_try = 0.0

    def store(self) -> OpenStore | None:
        """None if calls must go through the replay's process. Each process gives another."""
        held = self._held
        if held and is_quiet(held[1].fileno()):
            return held[0]
        if time.monotonic() < self._next_try:
            return None
        with self._lock:
            if self._held is held:
                self.close()
                self._map()
            held = self._held
        return held[0] if held else None

    def close(self) -> None:
        held, self._held = self._held, None
        if held:
            with contextlib.suppress(OSError):
                held[1].shutdown(socket.SHUT_RDWR)

    __del__ = close

    def disown(self) -> None:
        held, self._held, self._lock = self._held, None, threading.Lock()
        if held:
            held[1].close()

    def _map(self) -> None:
        given = self._caller.map(self._request, self)
        self._next_try = time.monotonic() + _RETRY_SECONDS
        if not given:
            return
        stream, descriptor = given
        with contextlib.ExitStack() as stack, open(descriptor, "rb"):
            stack.enter_context(stream).settimeout(None)
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            self._next_try = float("inf")
            if is_read_only and not self.layout.frame_bytes:
                return
            try:
                store = OpenStore(descriptor, self.layout, self.description, LOCK_SECONDS)
            except OSError:  # Such as a limit on address space.
                return
            self._held, self._next_try = (store, stream), 0.0
            stack.pop_all()
        disown_on_fork(self)
        threading.Thread(target=self._watch, args=(weakref.ref(self), stream), daemon=True).start()

    @staticmethod
    def _watch(reference: "weakref.ref[Mapping]", stream: socket.socket) -> None:
        """Let go once the replay does, or an idle client would keep gigabytes from being freed."""
        with stream, contextlib.suppress(OSError):
            stream.recv(1, socket.MSG_PEEK)
        if (mapping := reference()) is not None:
            with mapping._lock:
                if mapping._held and mapping._held[1] is stream:
                    mapping._held = None
