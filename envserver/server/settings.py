"""A server's settings. `envserver serve` has a flag for each."""

import sys
from pathlib import Path
from typing import Literal

from msgspec import Struct, field

from envserver.server import machine

DEFAULT_STATE_DIR = Path("~/.local/state/envserver")
SOCKET_NAME = "socket"
DEFAULT_MAX_ENVS_PER_POOL = 1 << 24
DEFAULT_MAX_POOLS = 256
DEFAULT_MAX_FRAME = 256 << 20
DEFAULT_GRACE_SECONDS = 60.0
DEFAULT_SAVE_SECONDS = 30.0
DEFAULT_METRICS_HOST = "127.0.0.1"

LogLevel = Literal["info", "warning", "error"]


class Settings(Struct, frozen=True, kw_only=True):
    socket: str
    state_dir: str | None = None  # None: nothing is saved.
    save_interval: float = DEFAULT_SAVE_SECONDS
    envs: tuple[str, ...] = ()
    cores: int = field(default_factory=machine.core_budget)
    memory: int = field(default_factory=machine.memory_budget)
    enforce_memory: bool = False  # Kill a worker when pools grow past `memory`.
    max_workers_per_pool: int | None = None
    max_envs_per_pool: int = DEFAULT_MAX_ENVS_PER_POOL
    max_pools: int = DEFAULT_MAX_POOLS
    share_with_group: bool = False
    listen: str | None = None  # None: no gateway, and no TCP.
    plaintext: bool = False
    grace: float = DEFAULT_GRACE_SECONDS
    max_frame: int = DEFAULT_MAX_FRAME
    metrics_port: int | None = None
    metrics_host: str = DEFAULT_METRICS_HOST
    log_level: LogLevel = "info"
    embedded: bool = False  # One trainer's own server, which runs whatever code that names.

    @property
    def worker_limit(self) -> int:
        return self.max_workers_per_pool or (sys.maxsize if self.embedded else max(16, self.cores))
