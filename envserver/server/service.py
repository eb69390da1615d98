"""A whole server's life: start its parts, run until told to stop, and end them in order."""

import asyncio
import contextlib
import logging
import math
import resource
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from envserver import __version__
from envserver.protocol import text
from envserver.protocol.access import Endpoint
from envserver.protocol.processes import stop_signals
from envserver.server import keys
from envserver.server.catalog import Catalog
from envserver.server.coordinator import Coordinator
from envserver.server.gateway.supervisor import Supervisor, listen
from envserver.server.monitoring import logs
from envserver.server.router import open_router
from envserver.server.settings import Settings

_log = logging.getLogger("envserver")

_ECHO_SECONDS = 1.0  # `timeout`, `sudo` and `uv run` may deliver one signal twice.


def run(settings: Settings) -> None:
    """Serve until SIGTERM, SIGHUP or SIGINT, or, when embedded, until standard input closes."""
    logs.start(settings)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Four for each worker.
    try:
        asyncio.run(_serve(settings, Catalog(settings.envs, settings.embedded)))
    finally:
        logs.standard_error.drain()


class _Signals:
    """The first stops the server. A later SIGTERM or SIGINT calls `insist`."""

    def __init__(self, stop: asyncio.Event) -> None:
        self.insist: Callable[[], None] = lambda: None
        self._stop = stop
        self._first_at = math.inf
        for number in (signal.SIGINT, *stop_signals()):
            asyncio.get_running_loop().add_signal_handler(number, self._hear, number)

    def _hear(self, number: signal.Signals) -> None:
        self._stop.set()
        self._first_at = min(self._first_at, now := time.monotonic())
        if number != signal.SIGHUP and now - self._first_at > _ECHO_SECONDS:
            self.insist()


async def _serve(settings: Settings, catalog: Catalog) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    signals = _Signals(stop)
    if settings.embedded:
        loop.add_reader(sys.stdin, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        router = stack.enter_context(open_router(Path(settings.socket), settings.share_with_group))
        coordinator = Coordinator(settings, catalog, router)
        signals.insist = coordinator.kill_workers
        places, gateway = [f"ipc://{text.plain(settings.socket)}"], None
        if settings.listen:
            gateway, endpoint = await _start_gateway(settings, settings.listen, stack)
            places.append(str(endpoint))
        if settings.metrics_port is not None:
            _start_metrics(settings, settings.metrics_port, coordinator, gateway, stack)
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(coordinator.run())
            supervising = gateway and tasks.create_task(gateway.run())
            _log.info(
                "envserver %s is serving on %s; cores: %d, memory: %s",
                __version__,
                " and ".join(places),
                settings.cores,
                text.size(settings.memory),
            )
            await stop.wait()
            if settings.embedded:
                loop.remove_reader(sys.stdin)
            if gateway and supervising:
                supervising.cancel()
                await gateway.stop()
            serving.cancel()
    coordinator.replays.require_saved()
    _log.info("stopped")


async def _start_gateway(
    settings: Settings, address: str, stack: contextlib.AsyncExitStack
) -> tuple[Supervisor, Endpoint]:
    listener = stack.enter_context(listen(address))
    endpoint = Endpoint(*listener.getsockname()[:2])
    if settings.plaintext:
        _log.warning("--plaintext: whoever can reach %s may use this server, unencrypted", endpoint)
    elif settings.state_dir:
        keys.load(Path(settings.state_dir))
        _log.info("remote trainers need the access key, which `envserver key` prints")
    gateway = Supervisor(settings, listener)
    stack.push_async_callback(gateway.stop)
    await gateway.start()
    return gateway, endpoint


def _start_metrics(
    settings: Settings,
    port: int,
    coordinator: Coordinator,
    gateway: Supervisor | None,
    stack: contextlib.AsyncExitStack,
) -> None:
    # Most servers have no metrics, and start faster without this import.
    from envserver.server.monitoring.metrics import serving

    host = settings.metrics_host
    port = stack.enter_context(
        serving(host, port, coordinator.status, lambda: gateway.restarts if gateway else 0)
    )
    _log.info("metrics are at %s/metrics", str(Endpoint(host, port)).replace("tcp", "http", 1))
