"""The Ray actor that runs one server. When the server dies it exits, and Ray restarts it."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import ray

from envserver.protocol.access import Endpoint
from envserver.protocol.processes import python_command
from envserver.server import keys
from envserver.server.settings import SOCKET_NAME

OWN_FLAGS = {
    "--cores": "give cores=",
    "--listen": "a server listens on its node's address; give port=",
    "--log-level": "a server's log tells where it listens; quieten it with Ray's log_to_driver",
    "--plaintext": "give plaintext=True",
    "--socket": "each server has a private one, which locate() returns",
    "--state-dir": "give state_dir=",
}

_SERVING = re.compile(r"is serving on .* and (tcp://\S+);")
_GRACE_SECONDS = 15  # By about then, Ray too has given a silent node up.
_TAIL_CHARACTERS = 2000
_LAST_OUTPUT_SECONDS = 1.0
# Ray sets OMP_NUM_THREADS to the actor's CPUs, and every worker would start that many threads.
_UNSET = ("OMP_NUM_THREADS", "ENVSERVER_PLAINTEXT", "ENVSERVER_LOG_LEVEL")


@dataclass(frozen=True)
class Location:
    """One server. `address` and `key` are for `envserver.connect`, from any machine."""

    address: str
    key: str = field(repr=False)
    node: str  # Ray's id of it.
    socket: str  # A path on that node.

    def address_from(self, node: str) -> str:
        """The node's id is not enough: Ray Client reports that of its proxy."""
        near = node == self.node and os.access(self.socket, os.W_OK)
        return f"ipc://{self.socket}" if near else self.address


class ServerActor:
    """Ray runs one method at a time."""

    def __init__(self, flags: Sequence[str], port: int, state_dir: str | None) -> None:
        self._flags, self._port, self._state_dir = flags, port, state_dir
        self._stopping = False
        self._found = self._start()

    def locate(self) -> Location | str:
        """Or why the server could not start. The next call tries again."""
        if isinstance(found := self._found, str):
            self._found = found = self._start()
        elif self._process.poll() is not None and not self._stopping:
            self._watcher.join()  # It ends this process, and Ray retries on a new actor.
        return found

    def ping(self) -> None:
        pass

    def stop(self) -> None:
        self._stopping = True
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()

    def _start(self) -> Location | str:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        directory = tempfile.mkdtemp(prefix="envserver-", dir="/tmp")  # Short enough for a socket.
        socket, state_dir = f"{directory}/{SOCKET_NAME}", self._state_dir or directory
        self._process = process = subprocess.Popen(
            python_command(
                "envserver.adapters._ray_server",
                directory,
                f"--socket={socket}",
                f"--state-dir={state_dir}",
                f"--listen={Endpoint(host, self._port)}",
                f"--grace={_GRACE_SECONDS}",
                *self._flags,
            ),
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env={name: value for name, value in os.environ.items() if name not in _UNSET},
            process_group=0,
        )
        assert process.stderr
        log = ""
        while not (serving := _SERVING.search(line := process.stderr.readline())) and line:
            log += line
        if not serving:
            process.communicate()
            return f"the server on {host} could not start:\n{log[-_TAIL_CHARACTERS:].strip()}"
        sys.stderr.write(log + line)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        plaintext = "--plaintext" in self._flags
        key = "" if plaintext else keys.load(Path(state_dir).expanduser()).access_key.reveal()
        return Location(serving[1], key, ray.get_runtime_context().get_node_id(), socket)

    def _watch(self) -> None:
        relay = threading.Thread(target=self._relay_log, daemon=True)
        relay.start()
        self._process.wait()
        if not self._stopping:
            relay.join(_LAST_OUTPUT_SECONDS)
            os._exit(1)

    def _relay_log(self) -> None:
        assert self._process.stderr
        for line in self._process.stderr:
            sys.stderr.write(line)
