"""Options that several commands share."""

import json
from typing import Annotated, Any

import typer

from envserver.protocol.errors import InvalidRequest

AnyAddress = Annotated[
    str | None,
    typer.Option(
        help="ipc://PATH or tcp://HOST:PORT.",
        show_default="$ENVSERVER_ADDRESS, else an embedded server",
    ),
]
Key = Annotated[str | None, typer.Option(envvar="ENVSERVER_KEY", help="For a tcp:// address.")]
EnvOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--option",
        metavar="NAME=VALUE",
        help="One of the env's options: JSON, or text. May be repeated.",
    ),
]


def read_options(entries: list[str] | None) -> dict[str, Any]:
    options = {}
    for entry in entries or ():
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not equals:
            raise InvalidRequest(f"--option takes NAME=VALUE, not {entry!r}")
        try:
            options[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            options[name] = value
    return options
