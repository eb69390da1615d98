"""`envserver build`: C sources -> a library that `open` and `serve --env` take."""

from pathlib import Path
from typing import Annotated

import typer

from envserver.protocol import text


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
