"""A whole server's life: start its parts, run until told to stop, and end them in order."""

import asyncio
import contextlib
import logging
import resource
import signal
import sys
from pathlib import Path

from envserver import __version__
from envserver.protocol import text
from envserver.protocol.processes import stop_signals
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


async def _serve(settings: Settings, catalog: Catalog) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal() -> None:
        """The first stops the server. A later SIGTERM or SIGINT kills the envs that delay that."""
        stop.set()
        for each in (signal.SIGINT, signal.SIGTERM):
            loop.call_later(_ECHO_SECONDS, loop.add_signal_handler, each, coordinator.kill_workers)

    for number in (signal.SIGINT, *stop_signals()):
        loop.add_signal_handler(number, on_signal)
    if settings.embedded:
        loop.add_reader(sys.stdin, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        router = stack.enter_context(open_router(Path(settings.socket), settings.share_with_group))
        listener = stack.enter_context(listen(settings.listen)) if settings.listen else None
        gateway = Supervisor(settings)
        if settings.metrics_port is not None:
            # Most servers have no metrics, and start faster without this import.
            from envserver.server.monitoring import metrics

            stack.enter_context(metrics.serving(settings, lambda: coordinator.status(), gateway))
        coordinator = Coordinator(settings, catalog, router)
        await stack.enter_async_context(coordinator.running())
        places = f"ipc://{text.plain(settings.socket)}"
        if listener:
            stack.push_async_callback(gateway.stop)
            places += f" and {await gateway.start(listener)}"
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(coordinator.accept())
            supervising = tasks.create_task(gateway.run())
            resources = f"cores: {settings.cores}, memory: {text.size(settings.memory)}"
            _log.info("envserver %s is serving on %s; %s", __version__, places, resources)
            await stop.wait()
            if settings.embedded:
                loop.remove_reader(sys.stdin)
            supervising.cancel()
            await gateway.stop()
            accepting.cancel()
    coordinator.replays.require_saved()
    _log.info("stopped")
