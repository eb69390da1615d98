"""`envserver envs`: the envs that can be opened by name."""

from typing import Annotated

import typer

import envserver
from envserver.cli._options import Key
from envserver.protocol import text


def envs(
    address: Annotated[
        str | None,
        typer.Option(envvar="ENVSERVER_ADDRESS", help="List this server's catalog instead."),
    ] = None,
    key: Key = None,
) -> None:
    """List the envs that can be opened by name."""
    from envserver._native.library import Library
    from envserver.envs import atari, basic, mujoco, registry

    described = [*basic.names(), *mujoco.names()]
    builtins = {name: Library(registry.require(name, b"\x80").target) for name in described}
    names = [*builtins, *atari.names()]
    if address:
        with envserver.connect(address, key) as client:
            names = client.envs()
    lines = {text.plain(name): "Added by the operator." for name in names}
    for name in lines.keys() & builtins.keys():
        options = ", ".join(option["name"] for option in builtins[name].options())
        lines[name] = f"{builtins[name].summary}." + (f" Options: {options}." if options else "")
    if atari.GAMES.keys() & lines.keys():
        lines = {name: line for name, line in lines.items() if name not in atari.GAMES}
        lines["ALE/Pong-v5"] = f"One of {len(atari.GAMES)} Atari games, under ale-py's ids."
    lines["gym:ID"] = "Any Gymnasium env, such as gym:Taxi-v4."
    for name, line in lines.items():
        typer.echo(f"{name:<{max(map(len, lines))}}  {line}")
