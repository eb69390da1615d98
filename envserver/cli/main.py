"""The `envserver` command."""

import sys

import typer

from envserver import __version__
from envserver.cli import bench, c_envs, demo, envs, record, serve, status
from envserver.protocol import text
from envserver.protocol.errors import EnvServerError

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    rich_markup_mode=None,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(demo.demo, bench.bench, envs.envs, record.record),
    *(serve.serve, status.status, status.top, serve.key),
    *(c_envs.new, c_envs.build, c_envs.check),
):
    app.command()(command)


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
