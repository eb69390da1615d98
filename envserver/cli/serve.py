"""`envserver serve` and `key`: a server that many trainers share, and its access key."""

import functools
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, cast, get_args

import typer

from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest
from envserver.server import machine, settings

_LEAST_FRAME = 1 << 16
_LEAST_MEMORY = 1 << 20
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?", re.IGNORECASE)


def _read_size(value: str) -> int:
    """Bytes, from such as "512M" or "1.5 GiB". As in Docker, units are powers of 1024."""
    if not (found := _SIZE.fullmatch(value.strip())) or float(found[1]) == 0:
        raise typer.BadParameter(f"{value!r} is not a size, such as 512M or 8G")
    return int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))


def _flag(name: str, help: str, **more: Any) -> Any:
    """--some-name, which is also $ENVSERVER_SOME_NAME."""
    variable = "ENVSERVER_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, show_envvar=False, help=help, **more)


_switch = functools.partial(_flag, metavar=" ")
_seconds = functools.partial(_flag, metavar="SECONDS")
_size = functools.partial(_flag, parser=_read_size, metavar="SIZE")

StateDir = Annotated[
    Path, typer.Option(envvar="ENVSERVER_STATE_DIR", help="Holds the access key and saved replays.")
]


def serve(
    socket: Annotated[
        Path | None,
        _flag("socket", "Where local trainers connect.", show_default="STATE_DIR/socket"),
    ] = None,
    state_dir: StateDir = settings.DEFAULT_STATE_DIR,
    save_interval: Annotated[
        float, _seconds("save-interval", "How often replays save what is new.", min=0.01, max=10**7)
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
        bool, _switch("share-with-group", "Open the socket to this user's group.")
    ] = False,
    listen: Annotated[
        str | None, _flag("listen", "Also serve on TCP.", metavar="tcp://HOST:PORT")
    ] = None,
    plaintext: Annotated[
        bool, _switch("plaintext", "No key and no encryption, for a trusted network.")
    ] = False,
    grace: Annotated[
        float,
        _seconds(
            "grace", "How long a trainer that is out of reach keeps its pools.", min=1, max=86_400
        ),
    ] = settings.DEFAULT_GRACE_SECONDS,
    cores: Annotated[
        int | None,
        _flag("cores", "Cores to share out.", min=1, show_default="affinity and cgroup quota"),
    ] = None,
    memory: Annotated[
        int | None,
        _size(
            "memory",
            "For all pools and replays, such as 8G. A pool that grows past it loses a worker.",
            show_default="80% of the machine's or cgroup's",
        ),
    ] = None,
    max_workers_per_pool: Annotated[
        int | None,
        _flag(
            "max-workers-per-pool",
            "The most that a trainer may ask for.",
            min=1,
            show_default="the cores, and at least 16",
        ),
    ] = None,
    max_envs_per_pool: Annotated[
        int, _flag("max-envs-per-pool", "The largest num_envs.", min=1)
    ] = settings.DEFAULT_MAX_ENVS_PER_POOL,
    max_pools: Annotated[
        int, _flag("max-pools", "Open at once, by all trainers.", min=1)
    ] = settings.DEFAULT_MAX_POOLS,
    max_frame: Annotated[
        int | None,
        _size(
            "max-frame",
            "The largest array or request that a remote trainer may send.",
            show_default="256M",
        ),
    ] = None,
    metrics_port: Annotated[
        int | None, _flag("metrics-port", "Serve Prometheus metrics.", min=0, max=65535)
    ] = None,
    metrics_host: Annotated[
        str, _flag("metrics-host", "The address to serve them on.")
    ] = settings.DEFAULT_METRICS_HOST,
    log_level: Annotated[str, _flag("log-level", "info, warning or error.")] = "info",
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


def key(state_dir: StateDir = settings.DEFAULT_STATE_DIR) -> None:
    """Print the access key for remote trainers. Run it on the server, as the server's user."""
    from envserver.server import keys

    state_dir = state_dir.expanduser().absolute()
    is_new = not os.path.exists(state_dir / keys.FILE_NAME)
    typer.echo(keys.load(state_dir).access_key.reveal())
    if is_new:
        where = text.plain(str(state_dir))
        typer.echo(f"This key is new. It opens a server whose --state-dir is {where}.", err=True)
