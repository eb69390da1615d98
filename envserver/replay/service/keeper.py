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
from envserver.protocol.errors import EnvServerError
from envserver.protocol.processes import die_with_parent
from envserver.replay import files, rows, wire
from envserver.replay.service.desk import LOCK_SECONDS, Desk
from envserver.replay.service.tally import Tally
from envserver.shm import segment


class Keeper:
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
        self._desk: Desk | None = None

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
            path = Path(message.path) if message.path else None
            self._desk = self._desk or Desk(message.name, path, message.contents)
            store = self._open(message) if message.contents.schema else None
            self._desk.hold(message.contents, store)
            return
        assert self._desk
        if isinstance(message, m.Finish):
            self._desk.finish()
            return
        for descriptor in socket.recv_fds(self._lifeline, 1, 1)[1]:  # None, at the limit of files.
            stream = socket.socket(fileno=descriptor)
            threading.Thread(target=_serve, args=(self._desk, stream), daemon=True).start()

    def _open(self, message: m.Hold) -> Store:
        _, descriptors, _, _ = socket.recv_fds(self._lifeline, 1, 1)
        memory = segment.adopt(descriptors[0])
        store = rows.open_store(memory, message.contents, int(LOCK_SECONDS * 1e9))
        if store.ready:
            return store
        if message.path and message.restore:
            files.restore(Path(message.path), store, message.renumber)
        else:
            first_id = time.time_ns() if message.renumber else _first_id(message.contents.entropy)
            store.begin(astuple(Tally(first_id=first_id)))
            store.finish()
        return store


def _first_id(entropy: int) -> int:
    """Far from any other replay's, so that their ids are refused here; and exact as a float64."""
    return int.from_bytes(hashlib.sha256(b"%d" % entropy).digest()) % 2**50


def _serve(desk: Desk, stream: socket.socket) -> None:
    with stream, contextlib.suppress(OSError):
        while True:
            reply, payload = desk.answer(*wire.receive(stream))
            wire.send(stream, m.encode(reply), payload)
