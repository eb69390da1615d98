"""What a server reports about itself. `envserver status --json` prints exactly this."""

from msgspec import Struct


class WorkerStatus(Struct, kw_only=True):
    pid: int
    alive: bool
    envs: str
    cpu: float  # Cores in use, over about the last second.
    cpu_seconds: float
    memory_bytes: int  # Private to it and to the processes that its envs started.


class PoolStatus(Struct, kw_only=True):
    id: int
    env: str
    label: str | None
    trainer: str
    num_envs: int
    buffers: int
    failure: str | None
    shared_bytes: int
    memory_bytes: int  # Its shared memory and its workers' own, as measured.
    steps: int
    episodes: int
    steps_per_second: float
    mean_return: float | None  # Of the episodes in each worker's latest second that had any.
    restarts: int
    workers: list[WorkerStatus]
    server: str | None = None  # Its address, which a client of several servers fills in.


class ReplayStatus(Struct, kw_only=True):
    """One whose file could not be restored has a name and a `failure`, and nothing else."""

    name: str
    failure: str | None = None
    capacity: int = 0
    size: int = 0
    n_step: int = 0
    gamma: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0  # That of the next sample.
    added: int = 0  # This and the next three count rows, over the replay's whole life.
    sampled: int = 0
    updated: int = 0
    dropped_updates: int = 0
    evicted: int = 0  # Rows dropped early, since their frames' memory could not grow.
    saved_at: float | None = None  # The Unix time at which its last save began.
    shared_bytes: int = 0
    pools: list[int] = []  # The ids of those that feed it.
    pid: int | None = None
    restarts: int = 0  # Of its process.
    repairs: int = 0  # Times that a process was killed while it held the replay's lock.
    server: str | None = None  # As a pool's.


class Status(Struct, kw_only=True, tag=True):
    version: str
    pid: int
    uptime_seconds: float
    cores: int
    memory_budget: int
    memory_used: int
    pools: list[PoolStatus]
    replays: list[ReplayStatus] = []
