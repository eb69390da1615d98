"""One trainer, on the server that $ENVSERVER_ADDRESS names. It exits 0 only if it learned."""

from typing import Annotated

import msgspec
import typer

import envserver
from envserver.demo.trainer import train


def main(
    label: Annotated[str, typer.Option(help="The pool's name in `envserver status`.")] = "demo",
    seed: Annotated[int, typer.Option(min=0, help="Decides the envs and the exploration.")] = 0,
    max_updates: Annotated[int, typer.Option(min=1, help="Give up after this many.")] = 200,
    json: Annotated[bool, typer.Option("--json", help="Print each update as JSON.")] = False,
) -> None:
    """Learn CartPole on the server at $ENVSERVER_ADDRESS, with the key in $ENVSERVER_KEY."""
    try:
        with envserver.connect() as client:
            for progress in train(client, label, seed, max_updates):
                if json:
                    typer.echo(msgspec.json.encode(progress))
                else:
                    progress.print_lines(label)
    except envserver.EnvServerError as error:
        raise SystemExit(f"error: {error}") from None
    raise typer.Exit(0 if progress.state == "learned" else 1)


if __name__ == "__main__":
    typer.run(main)
