"""Options that several commands share."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

import envserver
from envserver.server.settings import DEFAULT_STATE_DIR, SOCKET_NAME

Address = Annotated[
    str | None,
    typer.Option(
        envvar="ENVSERVER_ADDRESS",
        help="ipc://PATH or tcp://HOST:PORT; or several, with commas.",
        show_default="where `envserver serve` listens",
    ),
]
Key = Annotated[str | None, typer.Option(envvar="ENVSERVER_KEY", help="For a tcp:// address.")]
StateDir = Annotated[
    Path, typer.Option(envvar="ENVSERVER_STATE_DIR", help="Holds the access key and saved replays.")
]

_TIMEOUT_SECONDS = 3
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?", re.IGNORECASE)


def connect_to_server(address: str | None, key: str | None) -> "envserver.Client":
    """With no address, the server that `envserver serve` would start in this environment."""
    state_dir = Path(os.environ.get("ENVSERVER_STATE_DIR") or DEFAULT_STATE_DIR)
    socket = os.environ.get("ENVSERVER_SOCKET") or state_dir / SOCKET_NAME
    return envserver.connect(address or f"ipc://{socket}", key, _TIMEOUT_SECONDS)


def read_size(value: str) -> int:
    """Bytes, from such as "512M" or "1.5 GiB". As in Docker, units are powers of 1024."""
    if not (found := _SIZE.fullmatch(value.strip())) or float(found[1]) == 0:
        raise typer.BadParameter(f"{value!r} is not a size, such as 512M or 8G")
    return int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))
