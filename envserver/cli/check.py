"""`envserver check`: what is wrong with a C env, before a training run finds out."""

from pathlib import Path
from typing import Annotated

import typer

from envserver.cli._env_options import EnvOptions, read_options
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import ENV_FILES, Source

_COLOURS = {"ok": "green", "note": "yellow", "FAULT": "red"}


def check(
    env: Annotated[str, typer.Argument(help="A .c or .so file, or a built-in env's name.")],
    options: EnvOptions = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps of each env, in each run.")] = 1000,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds for each run.")] = 60,
) -> None:
    """Find the faults in a C env. It is run under random actions, and timed."""
    from envserver.protocol import values
    from envserver.worker.checks.findings import examine
    from envserver.worker.checks.runs import Subject

    packed = values.pack(read_options(options), "options")
    faults = 0
    for finding in examine(Subject(_find_source(env, packed), packed, steps, timeout)):
        faults += finding.verdict == "FAULT"
        words = text.plain(finding.words, keep="\n\t").replace("\n", "\n" + " " * 7)
        typer.echo(typer.style(f"{finding.verdict:<7}", fg=_COLOURS[finding.verdict]) + words)
    typer.echo(f"{faults} fault{'s' * (faults > 1)} found." if faults else "No faults found.")
    raise typer.Exit(1 if faults else 0)


def _find_source(env: str, options: bytes) -> Source:
    from envserver.envs import registry
    from envserver.toolchain.compiler import library_at

    if not env.endswith(ENV_FILES):
        if source := registry.find(env, options):
            return source
        raise text.unknown("env", env, registry.names(), "For your own, give its .c or .so file.")
    path = Path(env).expanduser().absolute()
    if not path.is_file():
        raise InvalidRequest(f"there is no file {str(path)!r}")
    return Source("c", str(library_at(path)))
