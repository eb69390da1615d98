"""A server's settings. `envserver serve` has a flag for each."""

from pathlib import Path

from msgspec import Struct, field

from envserver.server import machine

DEFAULT_STATE_DIR = Path("~/.local/state/envserver")
SOCKET_NAME = "socket"
DEFAULT_MAX_ENVS_PER_POOL = 1 << 24
DEFAULT_MAX_POOLS = 256


class Settings(Struct, frozen=True, kw_only=True):
    socket: str
    state_dir: str | None = None  # None: nothing is saved.
    envs: tuple[str, ...] = ()
    cores: int = field(default_factory=machine.core_budget)
    memory: int = field(default_factory=machine.memory_budget)
    max_workers_per_pool: int | None = None
    max_envs_per_pool: int = DEFAULT_MAX_ENVS_PER_POOL
    max_pools: int = DEFAULT_MAX_POOLS
    share_with_group: bool = False
    embedded: bool = False  # One trainer's own server, which runs whatever code that names.

    @property
    def worker_limit(self) -> int:
        return self.max_workers_per_pool or max(16, self.cores)
