"""`envserver new`: a working env to start from."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest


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
