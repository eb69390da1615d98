"""`envserver serve`: a server that many trainers share."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, cast, get_args

import typer

from envserver.cli._options import StateDir, read_size
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest
from envserver.server import machine, settings

_REMOTE, _LIMITS, _WATCHING = "Remote trainers", "Limits", "Watching"
_LEAST_FRAME = 1 << 16
_LEAST_MEMORY = 1 << 20


def _flag(name: str, help: str, panel: str | None = None, **more: Any) -> Any:
    """--some-name, which is also $ENVSERVER_SOME_NAME."""
    variable = "ENVSERVER_" + name.upper().replace("-", "_")
    return typer.Option(
        f"--{name}", envvar=variable, show_envvar=False, help=help, rich_help_panel=panel, **more
    )


def serve(
    socket: Annotated[
        Path | None,
        _flag("socket", "Where local trainers connect.", show_default="STATE_DIR/socket"),
    ] = None,
    state_dir: StateDir = settings.DEFAULT_STATE_DIR,
    save_interval: Annotated[
        float,
        _flag(
            "save-interval",
            "How often replays save what is new.",
            min=0.01,
            max=10**7,
            metavar="SECONDS",
        ),
    ] = settings.DEFAULT_SAVE_SECONDS,
    env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]SOURCE",
            help="Add an env: FILE.c, FILE.so or MODULE:FACTORY. May be repeated; in "
            "ENVSERVER_ENV, put commas between them.",
        ),
    ] = None,
    share_with_group: Annotated[
        bool, _flag("share-with-group", "Open the socket to this user's group.", metavar=" ")
    ] = False,
    listen: Annotated[
        str | None,
        _flag(
            "listen", "Also serve on TCP.", _REMOTE, metavar="tcp://HOST:PORT", show_default=False
        ),
    ] = None,
    plaintext: Annotated[
        bool,
        _flag(
            "plaintext", "No key and no encryption, for a trusted network.", _REMOTE, metavar=" "
        ),
    ] = False,
    grace: Annotated[
        float,
        _flag(
            "grace",
            "How long a trainer that is out of reach keeps its pools.",
            _REMOTE,
            min=1,
            max=86_400,
            metavar="SECONDS",
        ),
    ] = settings.DEFAULT_GRACE_SECONDS,
    cores: Annotated[
        int | None,
        _flag(
            "cores", "Cores to share out.", _LIMITS, min=1, show_default="affinity and cgroup quota"
        ),
    ] = None,
    memory: Annotated[
        int | None,
        _flag(
            "memory",
            "For all pools and replays, such as 8G. A pool that grows past it loses a worker.",
            _LIMITS,
            parser=read_size,
            metavar="SIZE",
            show_default="80% of the machine's or cgroup's",
        ),
    ] = None,
    max_workers_per_pool: Annotated[
        int | None,
        _flag(
            "max-workers-per-pool",
            "The most that a trainer may ask for.",
            _LIMITS,
            min=1,
            show_default="the cores, and at least 16",
        ),
    ] = None,
    max_envs_per_pool: Annotated[
        int, _flag("max-envs-per-pool", "The largest num_envs.", _LIMITS, min=1)
    ] = settings.DEFAULT_MAX_ENVS_PER_POOL,
    max_pools: Annotated[
        int, _flag("max-pools", "Open at once, by all trainers.", _LIMITS, min=1)
    ] = settings.DEFAULT_MAX_POOLS,
    max_frame: Annotated[
        int | None,
        _flag(
            "max-frame",
            "The largest array or request that a remote trainer may send.",
            _LIMITS,
            parser=read_size,
            metavar="SIZE",
            show_default="256M",
        ),
    ] = None,
    metrics_port: Annotated[
        int | None,
        _flag("metrics-port", "Serve Prometheus metrics.", _WATCHING, min=0, max=65535),
    ] = None,
    metrics_host: Annotated[
        str, _flag("metrics-host", "The address to serve them on.", _WATCHING)
    ] = settings.DEFAULT_METRICS_HOST,
    log_level: Annotated[str, _flag("log-level", "info, warning or error.", _WATCHING)] = "info",
) -> None:
    """Run a server for trainers to attach to, until SIGTERM, SIGHUP or Ctrl-C.

    Each flag is also a variable: --max-pools is ENVSERVER_MAX_POOLS.
    """
    from envserver.server.service import run

    if plaintext and not listen:
        raise InvalidRequest("--plaintext is about the TCP port; add --listen tcp://HOST:PORT")
    if max_frame is not None and not _LEAST_FRAME <= max_frame < 1 << 62:
        raise InvalidRequest("--max-frame must be a size from 64K up, such as 256M")
    if memory is not None and memory < _LEAST_MEMORY:
        raise InvalidRequest(f"--memory of {memory:,} bytes holds nothing; add a unit, as in 8G")
    for flag, seconds in (("--grace", grace), ("--save-interval", save_interval)):
        if math.isnan(seconds):
            raise InvalidRequest(f"{flag} must be a number of seconds")
    if (level := log_level.strip().lower()) not in get_args(settings.LogLevel):
        raise text.unknown("--log-level", log_level, get_args(settings.LogLevel))
    # The usual separator of a list in a variable is a space, which a path may hold.
    listed = (entry.strip() for entry in os.environ.get("ENVSERVER_ENV", "").split(","))
    state_dir = state_dir.expanduser().absolute()
    run(
        settings.Settings(
            socket=str((socket or state_dir / settings.SOCKET_NAME).expanduser().absolute()),
            state_dir=str(state_dir),
            save_interval=save_interval,
            envs=tuple(env or filter(None, listed)),
            cores=cores or machine.core_budget(),
            memory=memory or machine.memory_budget(),
            enforce_memory=memory is not None,
            max_workers_per_pool=max_workers_per_pool,
            max_envs_per_pool=max_envs_per_pool,
            max_pools=max_pools,
            share_with_group=share_with_group,
            listen=listen and listen.strip(),
            plaintext=plaintext,
            grace=grace,
            max_frame=max_frame or settings.DEFAULT_MAX_FRAME,
            metrics_port=metrics_port,
            metrics_host=metrics_host.strip(),
            log_level=cast(settings.LogLevel, level),
        )
    )
