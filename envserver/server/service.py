"""A whole server's life: start its parts, run until told to stop, and end them in order."""

import asyncio
import logging
import resource
import signal
import sys
from pathlib import Path

from envserver import __version__
from envserver.protocol import text
from envserver.server.catalog import Catalog
from envserver.server.coordinator import Coordinator
from envserver.server.exchange import open_exchange
from envserver.server.settings import Settings

_log = logging.getLogger("envserver")


def run(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, or, when embedded, until standard input closes."""
    logging.basicConfig(
        level=logging.ERROR if settings.embedded else logging.INFO,
        format="%(asctime)s %(name)s %(levelname)s %(message)s",
    )
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Three for each worker.
    asyncio.run(_serve(settings, Catalog(settings.envs, settings.embedded)))


async def _serve(settings: Settings, catalog: Catalog) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    if settings.embedded:
        loop.add_reader(sys.stdin, stop.set)
    with open_exchange(Path(settings.socket), settings.share_with_group) as exchange:
        coordinator = Coordinator(settings, catalog, exchange)
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(coordinator.run())
            _log.info(
                "envserver %s is serving on ipc://%s; cores: %d, memory: %s",
                __version__,
                text.plain(settings.socket),
                settings.cores,
                text.size(settings.memory),
            )
            await stop.wait()
            if settings.embedded:
                loop.remove_reader(sys.stdin)
            serving.cancel()
    _log.info("stopped")
