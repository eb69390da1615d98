"""Real servers that listen on TCP, a client by the book, and a network that fails."""

import base64
import contextlib
import math
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import msgpack
import zmq
from zmq.utils import z85

from envserver.server import keys
from tests.support import Server, running_server


@dataclass
class RemoteServer(Server):
    @property
    def tcp(self):
        return re.search(r"is serving on .* and (tcp://\S+);", self.log())[1]

    @property
    def key(self):
        return "" if "--plaintext" in self.log() else keys.load(self.directory).access_key.reveal()

    @property
    def where(self):
        """connect()'s keywords."""
        return {"address": self.tcp, "key": self.key}

    @property
    def gateway_pid(self):
        return int(re.findall(r"the gateway is pid (\d+)", self.log())[-1])


@contextlib.contextmanager
def listening_server(*flags, listen="tcp://127.0.0.1:0", prefix=()):
    """As `running_server`, with a gateway on a free port."""
    with running_server("--listen", listen, *flags, prefix=prefix) as server:
        yield RemoteServer(server.process, server.directory)


class RawClient:
    """A client written from docs/reference/protocol.md, on pyzmq and msgpack alone."""

    def __init__(self, server, token=None):
        self.token, self.number = token or secrets.token_bytes(16).hex().encode(), 0
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.routing_id, self.socket.linger, self.socket.rcvtimeo = self.token, 0, 60_000
        if server.key:
            raw = base64.urlsafe_b64decode(server.key.removeprefix("es1_") + "==")
            self.socket.curve_serverkey, self.socket.curve_secretkey = raw[:32], raw[32:]
            self.socket.curve_publickey = zmq.curve_public(z85.encode(raw[32:]))
        self.address = server.tcp

    def __enter__(self):
        self.socket.connect(self.address)
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, number, body, *frames, acknowledged=0):
        self.socket.send_multipart([msgpack.packb([number, acknowledged, body]), *frames])

    def receive(self):
        """The next reply that is no pulse: its number, its body and its frames."""
        while True:
            header, *frames = self.socket.recv_multipart()
            number, body = msgpack.unpackb(header)
            if body["type"] != "Pulse":
                return number, body, frames

    def manage(self, kind, **fields):
        self.send(0, {"type": kind, **fields})
        return self.receive()[1]

    def ask(self, kind, *frames, **fields):
        self.number += 1
        self.send(self.number, {"type": kind, **fields}, *frames, acknowledged=self.number - 1)
        number, body, frames = self.receive()
        assert number == self.number, body
        return body, frames

    def start(self, env, num_envs, **fields):
        """Open a pool, and reset it."""
        assert self.manage("Hello", version=2)["type"] == "Welcome"
        assert self.ask("Open", env=env, num_envs=num_envs, **fields)[0]["type"] == "Opened"
        return self.ask("Reset", b"\2" * num_envs, bytes(8 * num_envs))


class Relay:
    """Forwards a port of its own to a server's, and can slow or lose whatever is on the way."""

    def __init__(self, address):
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.silent = False  # While true, connections stay open and carry nothing.
        self.budget = math.inf  # Bytes until the next cut.
        self.bytes_per_second = None  # In each direction.
        self.carried = self.connections = 0
        self.on_cut = lambda: None
        self.heard = bytearray()  # The first megabyte.
        self._open = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        ends, self._open = self._open, []
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._target)
                self._open += [near, far]
                self.connections += 1
                for pair in ((near, far), (far, near)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _deliver(self, data, sink):
        while data and (rate := self.bytes_per_second):
            time.sleep(len(part := data[:2048]) / rate)
            sink.sendall(part)
            data = data[2048:]
        sink.sendall(data)

    def _pump(self, source, sink):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.carried += len(data)
                self.heard += data[: (1 << 20) - len(self.heard)]
                self.budget -= len(data)
                if self.budget < 0:
                    self.budget = math.inf
                    self.cut()
                    self.on_cut()
                elif not self.silent:
                    self._deliver(data, sink)
        with contextlib.suppress(OSError):
            if not self.silent:
                sink.shutdown(socket.SHUT_RDWR)


def labels(client):
    return [pool["label"] for pool in client.status()["pools"]]


def command(*arguments, **variables):
    line = [sys.executable, "-m", "envserver", *map(str, arguments)]
    return subprocess.run(
        line, capture_output=True, text=True, timeout=90, env=os.environ | variables
    )
