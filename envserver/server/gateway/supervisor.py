"""The server's side of the gateway: it owns the port, and keeps a process on it."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from pathlib import Path

import msgspec

from envserver.protocol.access import Endpoint
from envserver.protocol.errors import InvalidRequest, ServerUnavailable
from envserver.protocol.processes import describe_exit, python_command
from envserver.server import keys
from envserver.server.settings import Settings

_log = logging.getLogger("envserver")

_STOP_SECONDS = 1.0
_LEAST_LIFE_SECONDS = 1.0  # Restarts are no closer together than this.

# Left alone, malloc hands each reply's memory back to the kernel, and faults it in for the next.
_TUNING = {
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    "OPENBLAS_NUM_THREADS": "1",
}


def listen(address: str) -> socket.socket:
    """The port stays open across restarts of the gateway, so trainers learn of one at once."""
    endpoint = Endpoint.read(address)
    host = "0.0.0.0" if endpoint.host == "*" else endpoint.host
    try:
        found = socket.getaddrinfo(host, endpoint.port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda each: each[0])  # IPv4, if the name has both.
        listener = socket.create_server(
            place, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        raise InvalidRequest(
            f"cannot listen on {endpoint}: {error.strerror}; choose another --listen"
        ) from None
    listener.setblocking(False)
    return listener


class Supervisor:
    """The gateway stops when its standard input closes, so it cannot outlive the server."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process: asyncio.subprocess.Process | None = None
        self.restarts = 0
        if settings.listen and settings.state_dir and not settings.plaintext:
            keys.load(Path(settings.state_dir))  # It makes them, or says what is wrong with them.

    async def start(self, listener: socket.socket) -> Endpoint:
        """Returns once it serves. Until this is called, the other methods do nothing."""
        self._listener, endpoint = listener, Endpoint(*listener.getsockname()[:2])
        if self._settings.plaintext:
            _log.warning(
                "--plaintext: whoever can reach %s may use this server, unencrypted", endpoint
            )
        elif self._settings.state_dir:
            _log.info("remote trainers need the access key, which `envserver key` prints")
        try:
            serving = await self._spawn()
        except OSError as error:
            raise ServerUnavailable(f"the gateway could not start: {error}") from None
        if not serving:
            raise ServerUnavailable("the gateway could not start; the cause is on standard error")
        return endpoint

    async def run(self) -> None:
        """Replace each gateway that dies, until cancelled."""
        while self._process:
            story = describe_exit(await self._process.wait())
            _log.error("the gateway %s, and remote trainers lost their pools; restarting it", story)
            self.restarts += 1
            await asyncio.sleep(self._started_at + _LEAST_LIFE_SECONDS - time.monotonic())
            try:
                await self._spawn()
            except OSError as error:
                _log.error("cannot start a gateway: %s", error)

    async def stop(self) -> None:
        """It first tells its trainers."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            try:
                await asyncio.wait_for(self._process.wait(), _STOP_SECONDS)
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    self._process.kill()
                await self._process.wait()

    async def _spawn(self) -> bool:
        self._started_at = time.monotonic()
        self._process = process = await asyncio.create_subprocess_exec(
            *python_command("envserver.server.gateway", str(self._listener.fileno())),
            pass_fds=[self._listener.fileno()],
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=_TUNING | os.environ,
            process_group=0,
        )
        assert process.stdin and process.stdout
        process.stdin.write(msgspec.json.encode(self._settings) + b"\n")
        if serving := bool(await process.stdout.readline()):
            _log.info("the gateway is pid %d", process.pid)
        return serving
