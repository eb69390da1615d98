"""`envserver status` and `top`: what a running server is doing, once or live."""

import contextlib
import json
import os
from pathlib import Path
from typing import Annotated

import typer

import envserver
from envserver.cli._options import Key
from envserver.server.settings import DEFAULT_STATE_DIR, SOCKET_NAME

_TIMEOUT_SECONDS = 3

Address = Annotated[
    str | None,
    typer.Option(
        envvar="ENVSERVER_ADDRESS",
        help="ipc://PATH or tcp://HOST:PORT; or several, with commas.",
        show_default="where `envserver serve` listens",
    ),
]


def status(
    address: Address = None,
    key: Key = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")] = False,
) -> None:
    """Show a running server's pools and replays."""
    with _connect(address, key) as client:
        report = client.status()
    if as_json:
        typer.echo(json.dumps(report, indent=2))
        return
    from rich.console import Console

    from envserver.cli._status_view import view

    Console().print(view(report))


def top(
    address: Address = None,
    key: Key = None,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between updates.")] = 1.0,
    count: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many.", show_default="until Ctrl-C")
    ] = None,
) -> None:
    """Watch a running server's pools, workers and replays."""
    from envserver.cli._status_view import watch

    with contextlib.suppress(KeyboardInterrupt), _connect(address, key) as client:
        watch(client.status, interval, count)


def _connect(address: str | None, key: str | None) -> "envserver.Client":
    """With no address, the server that `envserver serve` would start in this environment."""
    state_dir = Path(os.environ.get("ENVSERVER_STATE_DIR") or DEFAULT_STATE_DIR)
    socket = os.environ.get("ENVSERVER_SOCKET") or state_dir / SOCKET_NAME
    return envserver.connect(address or f"ipc://{socket}", key, _TIMEOUT_SECONDS)
