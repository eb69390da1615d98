"""`envserver top`: what a running server is doing, live."""

import contextlib
import itertools
import time
from typing import Annotated

import typer

from envserver.cli._options import Address, Key, connect_to_server
from envserver.protocol import text
from envserver.protocol.errors import ServerUnavailable


def top(
    address: Address = None,
    key: Key = None,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between updates.")] = 1.0,
    count: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many.", show_default="until Ctrl-C")
    ] = None,
) -> None:
    """Watch a running server's pools, workers and replays."""
    from rich.console import Console, RenderableType
    from rich.live import Live
    from rich.text import Text

    from envserver.cli._status_view import view

    console = Console()
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        client = stack.enter_context(connect_to_server(address, key))
        live = stack.enter_context(Live(console=console, auto_refresh=False))
        for update in itertools.islice(itertools.count(), count):
            time.sleep(interval if update else 0)
            shown: RenderableType
            try:
                shown = view(client.status(), with_workers=True)
            except ServerUnavailable as error:  # It may be restarting.
                shown = Text(text.plain(str(error)), style="red")
            if console.is_terminal:
                live.update(shown, refresh=True)
            else:
                console.print(shown, "")
