"""The `envserver` command."""

import importlib
import sys

import typer

from envserver import __version__
from envserver.protocol import text
from envserver.protocol.errors import EnvServerError

_COMMANDS = (
    "demo",
    "bench",
    "envs",
    "record",
    "serve",
    "status",
    "top",
    "key",
    "new",
    "build",
    "check",
)

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name in _COMMANDS:
    app.command()(getattr(importlib.import_module(f"envserver.cli.{name}"), name))


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"envserver {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, help="Show the version and exit."
    ),
) -> None:
    """Reinforcement-learning environments as a service."""


def main() -> None:
    """An error that the user can mend is one line, with no traceback."""
    try:
        app(prog_name="envserver")
    except EnvServerError as error:
        sys.exit("error: " + text.plain(str(error), keep="\n\t"))
