"""`envserver serve`: a server that many trainers share."""

from pathlib import Path
from typing import Annotated

import typer

from envserver.cli._options import StateDir, read_size
from envserver.server import machine, settings


def serve(
    socket: Annotated[
        Path | None,
        typer.Option(help="Where local trainers connect.", show_default="STATE_DIR/socket"),
    ] = None,
    state_dir: StateDir = settings.DEFAULT_STATE_DIR,
    env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]SOURCE",
            help="Add an env: FILE.c, FILE.so or MODULE:FACTORY. May be repeated.",
        ),
    ] = None,
    cores: Annotated[
        int | None,
        typer.Option(min=1, help="Cores to share out.", show_default="affinity and cgroup quota"),
    ] = None,
    memory: Annotated[
        int | None,
        typer.Option(
            parser=read_size,
            metavar="SIZE",
            help="For all pools and replays, such as 8G.",
            show_default="80% of the machine's or cgroup's",
        ),
    ] = None,
    max_workers_per_pool: Annotated[
        int | None, typer.Option(min=1, show_default="the cores, and at least 16")
    ] = None,
    max_envs_per_pool: Annotated[int, typer.Option(min=1)] = settings.DEFAULT_MAX_ENVS_PER_POOL,
    max_pools: Annotated[int, typer.Option(min=1)] = settings.DEFAULT_MAX_POOLS,
    share_with_group: Annotated[
        bool, typer.Option("--share-with-group", help="Open the socket to this user's group.")
    ] = False,
) -> None:
    """Run a server for trainers to attach to, until SIGTERM or Ctrl-C."""
    from envserver.server.service import run

    state_dir = state_dir.expanduser().absolute()
    run(
        settings.Settings(
            socket=str((socket or state_dir / settings.SOCKET_NAME).expanduser().absolute()),
            state_dir=str(state_dir),
            envs=tuple(env or ()),
            cores=cores or machine.core_budget(),
            memory=memory or machine.memory_budget(),
            max_workers_per_pool=max_workers_per_pool,
            max_envs_per_pool=max_envs_per_pool,
            max_pools=max_pools,
            share_with_group=share_with_group,
        )
    )
