"""A trainer's remote sessions -> its keepalive process, which holds them while it is stopped.

A stopped process (Ctrl-Z, gdb) answers no heartbeat, and so looks like a host that has vanished.
There is one such process for all of a trainer's sessions, for as long as it has any.
"""

import contextlib
import json
import os
import subprocess
import threading

from envserver.pool.forks import disown_on_fork
from envserver.protocol.access import AccessKey, Endpoint
from envserver.protocol.errors import OutOfCapacity
from envserver.protocol.processes import python_command


class _Keepalive:
    """Any thread may call it, and so may a finalizer in the middle of another call."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tokens: set[bytes] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, token: bytes, endpoint: Endpoint, key: AccessKey | None, grace: float) -> None:
        with self._lock:
            self._tokens.add(token)
            self._process = self._process or self._start()
            self._tell(token, [str(endpoint), key and key.reveal(), grace])

    def remove(self, token: bytes) -> None:
        with self._lock:
            if token not in self._tokens:
                return
            self._tokens.remove(token)
            if self._tokens:
                self._tell(token, None)
            elif process := self._process:
                self._process = None
                with process:
                    process.kill()

    def disown(self) -> None:
        process = self._process
        self._lock, self._tokens, self._process = threading.RLock(), set(), None
        if process and process.stdin:
            process.stdin.close()
            process.poll()  # It learns that it is not its child, and so does not warn.

    def _start(self) -> "subprocess.Popen[bytes]":
        disown_on_fork(self)
        try:
            return subprocess.Popen(
                python_command("envserver.transports.remote.keepalive_process", str(os.getpid())),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                process_group=0,  # Out of reach of the terminal's Ctrl-Z and Ctrl-C.
            )
        except OSError as error:
            raise OutOfCapacity(f"cannot start a process: {error}; see `ulimit -a`") from None

    def _tell(self, token: bytes, way: object) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):  # A running trainer can do without it.
                self._process.stdin.write(json.dumps([token.decode(), way]).encode() + b"\n")


keepalive = _Keepalive()
