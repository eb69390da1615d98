"""How a server's processes log."""

import logging

from envserver.server.settings import Settings


def start(settings: Settings) -> None:
    """To standard error. An embedded server shares its trainer's, so it says little."""
    logging.basicConfig(
        level=logging.ERROR if settings.embedded else settings.log_level.upper(),
        format="%(asctime)s %(name)s %(levelname)s %(message)s",
    )
    logging.getLogger("zmq").setLevel(logging.ERROR)
    logging.getLogger("asyncio").setLevel(logging.WARNING)
