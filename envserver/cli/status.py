"""`envserver status`: what a running server is doing."""

import json
from typing import Annotated

import typer

from envserver.cli._options import Address, Key, connect_to_server


def status(
    address: Address = None,
    key: Key = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")] = False,
) -> None:
    """Show a running server's pools and replays."""
    with connect_to_server(address, key) as client:
        report = client.status()
    if as_json:
        typer.echo(json.dumps(report, indent=2))
        return
    from rich.console import Console

    from envserver.cli._status_view import view

    Console().print(view(report))
