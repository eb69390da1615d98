"""`envserver demo`: two trainers learn CartPole from one embedded server."""

import os
from typing import Annotated

import typer

import envserver


def demo(
    seed: Annotated[int, typer.Option(min=0, help="The first trainer's seed.")] = 0,
    max_updates: Annotated[int, typer.Option(min=1, help="Give up after this many.")] = 200,
) -> None:
    """Watch two NumPy trainers learn CartPole from one server."""
    from envserver.demo.team import run_trainers

    for name in ("ENVSERVER_ADDRESS", "ENVSERVER_KEY"):  # The demo brings its own server.
        os.environ.pop(name, None)
    seeds = {"trainer-1": seed, "trainer-2": seed + 1}
    with envserver.connect() as client:
        typer.echo(f"Two trainers are learning CartPole from the server at {client.address}")
        latest = run_trainers(client.address, seeds, max_updates)
    failed = [name for name in seeds if name not in latest or latest[name].state != "learned"]
    if failed:
        raise SystemExit(f"error: {' and '.join(failed)} did not learn")
