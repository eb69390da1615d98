"""A replay's process. It holds nothing that the segment does not, so another can take its place.

The main thread follows the coordinator, each client's stream has a thread, and one more saves.
"""

import contextlib
import hashlib
import os
import signal
import socket
import threading
import time
from pathlib import Path

import zmq
from msgspec.structs import astuple

from envserver._native.replay import Store
from envserver.protocol import frames
from envserver.protocol import messages as m
from envserver.protocol import replay_messages as r
from envserver.protocol.errors import EnvServerError, InvalidRequest
from envserver.protocol.processes import die_with_parent
from envserver.replay import wire
from envserver.replay.layout import LOCK_SECONDS, StoreLayout, open_store
from envserver.replay.service.loading import restore
from envserver.replay.service.replies import SMALL_BYTES
from envserver.replay.service.service import ReplayService, Storage
from envserver.replay.stats import ReplayStats


class ReplayProcess:
    def __init__(self, lifeline: socket.socket) -> None:
        die_with_parent()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # It must outlast a stop, to save.
        hello = m.decode_hello(lifeline.recv(4096))
        if os.getppid() != hello.pid:
            raise SystemExit
        self._lifeline = lifeline
        self._dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        frames.join(self._dealer, hello.token, hello.socket)
        self._service: ReplayService | None = None
        self._storage: Storage | None = None
        self._segment: list[int] = []  # The descriptor that clients may map, once there is one.

    def run(self) -> None:
        """Until it is killed."""
        self._dealer.send_multipart([b"", m.encode(m.Ready())])
        while True:
            number, body = self._dealer.recv_multipart()
            reply: m.FromWorker = m.Done()
            try:
                self._obey(m.decode_to_worker(body))
            except EnvServerError as error:
                reply = m.Failure.of(error)
            self._dealer.send_multipart([number, m.encode(reply)])

    def _obey(self, message: m.ToWorker) -> None:
        if isinstance(message, m.Hold):
            storage = self._open(message)
            self._service = self._service or ReplayService(message, storage)
            self._service.hold(message.contents, storage)
            return
        assert self._service
        if isinstance(message, m.Finish):
            self._service.finish()
            return
        for descriptor in socket.recv_fds(self._lifeline, 1, 1)[1]:  # None, at the limit of files.
            stream = socket.socket(fileno=descriptor)
            threading.Thread(target=self._serve, args=(self._service, stream), daemon=True).start()

    def _open(self, message: m.Hold) -> Storage | None:
        contents = message.contents
        if not contents.schema:
            return None
        with open(socket.recv_fds(self._lifeline, 1, 1)[1][0], "rb") as segment:
            if not self._storage or self._storage.layout.schema != contents.schema:
                layout = StoreLayout(contents.schema, contents.parameters)
                store = open_store(segment.fileno(), layout, contents)
                _make_ready(store, layout, message)
                self._storage = Storage(store, layout)
            access = os.O_RDWR if message.shares_lock else os.O_RDONLY
            self._segment = self._segment or [os.open(f"/proc/self/fd/{segment.fileno()}", access)]
        self._storage.store.bounded = bool(contents.origin and contents.origin.action_low)
        return self._storage

    def _serve(self, service: ReplayService, stream: socket.socket) -> None:
        with stream, contextlib.suppress(OSError):
            room = wire.offer_room(stream)
            while True:
                self._answer(service, stream, *wire.receive(stream, room))

    def _answer(
        self, service: ReplayService, stream: socket.socket, header: bytes, payload: memoryview
    ) -> None:
        """An idle stream keeps only its room, and nothing of its last reply."""
        try:
            request = r.decode_request(header)
        except InvalidRequest as error:
            return wire.send(stream, m.encode(m.Failure.of(error)), [])
        if isinstance(request, r.Map):
            socket.send_fds(stream, [b"m"], self._segment, socket.MSG_NOSIGNAL)
            return
        reply, arrays = service.answer(request, payload)
        if not (arrays and arrays[0].nbytes > SMALL_BYTES):
            return wire.send(stream, m.encode(reply), arrays)
        # Others may be waiting for this memory. A client that is cut off asks again.
        stream.settimeout(LOCK_SECONDS)
        wire.send(stream, m.encode(reply), arrays)
        stream.settimeout(None)


def _make_ready(store: Store, layout: StoreLayout, message: m.Hold) -> None:
    if store.ready:
        store.reformat()
    elif message.path and message.restore:
        restore(Path(message.path), store, layout, message.renumber)
    else:
        first_id = time.time_ns() if message.renumber else _first_id(message.contents.entropy)
        store.begin(astuple(ReplayStats(first_id=first_id)), [])
        store.finish()


def _first_id(entropy: int) -> int:
    """Far from any other replay's, so that their ids are refused here; and exact as a float64."""
    return int.from_bytes(hashlib.sha256(b"%d" % entropy).digest()) % 2**50
