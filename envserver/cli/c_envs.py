"""`envserver new`, `build` and `check`: start an env in C, compile it, and find its faults."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from envserver.cli._options import EnvOptions, read_options
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import ENV_FILES, Source

_COLOURS = {"ok": "green", "note": "yellow", "FAULT": "red"}


def new(name: Annotated[str, typer.Argument(help="The env's name; NAME.c is written.")]) -> None:
    """Write a small, working env in C, to edit into your own."""
    from importlib import resources

    path = Path(name.removesuffix(".c") + ".c").expanduser()
    if not re.fullmatch(r"\w[\w.-]*", path.name.removesuffix(".c")):
        raise InvalidRequest(f"{name!r} cannot name an env; use letters, digits, _, . and -")
    template = resources.files("envserver.toolchain").joinpath("template.c").read_text()
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(template.replace("ENV_NAME", path.stem))
    except FileExistsError:
        raise InvalidRequest(f"{path} exists already; choose another name") from None
    except OSError as error:
        raise InvalidRequest(f"{path} could not be written: {error.strerror}") from None
    typer.echo(text.plain(f"Wrote {path}. Try it: envserver check {shlex.quote(str(path))}"))


def build(
    sources: Annotated[
        list[Path],
        typer.Argument(
            exists=True,
            dir_okay=False,
            help="The env's source, or its PufferLib binding.c or header; then any more inputs.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", show_default="NAME.so, here")
    ] = None,
    includes: Annotated[
        list[Path] | None,
        typer.Option("--include", "-I", metavar="DIR", help="A directory of headers."),
    ] = None,
    directories: Annotated[
        list[Path] | None,
        typer.Option(
            "--library-dir", "-L", metavar="DIR", help="A directory of libraries, at run time too."
        ),
    ] = None,
    libraries: Annotated[
        list[str] | None, typer.Option("--library", "-l", metavar="NAME", help="A library to link.")
    ] = None,
    defines: Annotated[
        list[str] | None, typer.Option("--define", "-D", metavar="NAME[=VALUE]", help="A macro.")
    ] = None,
    flags: Annotated[
        list[str] | None,
        typer.Option("--flag", metavar="FLAG", help="For the compiler, such as --flag=-O0."),
    ] = None,
) -> None:
    """Compile an env with $CC, or cc. Every option but --output may be repeated."""
    from envserver.toolchain import compiler

    output = output or Path(compiler.default_name(sources[0]) + ".so")
    arguments = [f"-I{path.absolute()}" for path in includes or ()]
    for path in directories or ():
        arguments += [f"-L{path.absolute()}", "-Xlinker", f"-rpath={path.absolute()}"]
    arguments += [f"-D{macro}" for macro in defines or ()]
    arguments += [*(flags or ()), *(f"-l{name}" for name in libraries or ())]
    warnings = compiler.build(sources[0], output, arguments, sources[1:])
    typer.echo(text.plain(warnings, keep="\n\t"), err=True, nl=False)
    typer.echo(text.plain(f"Built {output}"))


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
