"""What a server reports about itself. `envserver status --json` prints exactly this."""

from msgspec import Struct


class WorkerStatus(Struct, kw_only=True):
    pid: int
    alive: bool
    envs: str
    cpu: float  # Cores in use, over about the last second.
    cpu_seconds: float


class PoolStatus(Struct, kw_only=True):
    id: int
    env: str
    label: str | None
    trainer: str
    num_envs: int
    buffers: int
    failure: str | None
    shared_bytes: int
    steps: int
    episodes: int
    steps_per_second: float
    mean_return: float | None  # Of the episodes in each worker's latest second that had any.
    restarts: int
    workers: list[WorkerStatus]


class Status(Struct, kw_only=True, tag=True):
    version: str
    pid: int
    uptime_seconds: float
    cores: int
    memory_budget: int
    memory_used: int
    pools: list[PoolStatus]
