"""`envserver key`: what remote trainers need to connect."""

import os

import typer

from envserver.cli._options import StateDir
from envserver.protocol import text
from envserver.server.settings import DEFAULT_STATE_DIR


def key(state_dir: StateDir = DEFAULT_STATE_DIR) -> None:
    """Print the access key for remote trainers. Run it on the server, as the server's user."""
    from envserver.server import keys

    state_dir = state_dir.expanduser().absolute()
    is_new = not os.path.exists(state_dir / keys.FILE_NAME)
    typer.echo(keys.load(state_dir).access_key.reveal())
    if is_new:
        where = text.plain(str(state_dir))
        typer.echo(f"This key is new. It opens a server whose --state-dir is {where}.", err=True)
