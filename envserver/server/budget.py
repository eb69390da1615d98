"""Who holds how much of a server's memory and cores."""

import math

from envserver.protocol import text
from envserver.protocol.errors import OutOfCapacity
from envserver.protocol.messages import Open
from envserver.server.settings import Settings
from envserver.shm.layout import Layout

_WORKER_BYTES = 16 << 20
_PYTHON_WORKER_BYTES = 48 << 20
_RUNNER_BYTES_PER_ENV = 34  # Its random streams and step count; a return per seat comes on top.


class Budget:
    """A holder is any object. It counts for the larger of what it reserved and what it uses."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.used_by_pools: dict[object, int] = {}  # Each admitted one, as last measured.
        self._reserved: dict[object, int] = {}
        self._growing: set[object] = set()

    @property
    def memory_used(self) -> int:
        return sum(map(self.held_by, self.used_by_pools | self._reserved))

    @property
    def memory_free(self) -> int:
        return max(self._settings.memory - self.memory_used, 0)

    def held_by(self, holder: object) -> int:
        return max(self._reserved.get(holder, 0), self.used_by_pools.get(holder, 0))

    def excess_of(self, holder: object) -> int:
        """How far it has outgrown what it reserved."""
        return self.held_by(holder) - self._reserved.get(holder, 0)

    def charge(self, holder: object, size: int) -> None:
        """Count memory that `holder` has taken already, in place of what it had."""
        self._reserved[holder] = size

    def room_to_grow(self, holder: object) -> int:
        """An equal share of what is free, less a tenth of the budget that is left for pools."""
        self._growing.add(holder)
        return max(self.memory_free - self._settings.memory // 10, 0) // len(self._growing)

    def admit(self, holder: object, request: Open) -> None:
        """Count a new pool, after checking the limits that do not depend on its env."""
        settings = self._settings
        for asked, limit, noun, flag in (
            (request.num_envs, settings.max_envs_per_pool, "envs in a pool", "max-envs-per-pool"),
            (request.workers or 1, settings.worker_limit, "workers", "max-workers-per-pool"),
        ):
            if asked > limit:
                raise OutOfCapacity(
                    f"{asked:,} {noun} are more than this server's limit of {limit:,}; ask for "
                    f"fewer, or raise `envserver serve --{flag}`"
                )
        if len(self.used_by_pools) >= settings.max_pools:
            raise OutOfCapacity(
                f"this server has its limit of {settings.max_pools:,} open pools; close one, or "
                "raise `envserver serve --max-pools`"
            )
        self.used_by_pools[holder] = 0

    def core_share(self) -> int:
        """The most workers for a pool that names no number. It leaves room for later pools."""
        cores, others = self._settings.cores, len(self.used_by_pools) - 1
        if self._settings.embedded:
            share = cores
        else:
            share = max(math.ceil(cores / (others + 2)), 1 if others else min(2, cores))
        return min(share, self._settings.worker_limit)

    def reserve(self, holder: object, size: int, purpose: str) -> None:
        """Set aside memory, in place of what `holder` had."""
        free = max(self._settings.memory - self.memory_used + self.held_by(holder), 0)
        if size > free:
            raise OutOfCapacity(
                f"{purpose} needs {text.size(size)} ({size:,} bytes), and {text.size(free)} of the "
                f"server's memory budget of {text.size(self._settings.memory)} is free; ask for "
                "less, or raise `envserver serve --memory`"
            )
        self._reserved[holder] = size

    def release(self, holder: object) -> None:
        self._reserved.pop(holder, None)
        self.used_by_pools.pop(holder, None)
        self._growing.discard(holder)


def pool_bytes(layout: Layout, n_step: int = 0) -> int:
    """An estimate: the segment, the envs' declared state and n-step windows, and the workers."""
    spec = layout.plan.spec
    per_env = spec.state_bytes + _RUNNER_BYTES_PER_ENV + 8 * spec.seats
    per_env += n_step * spec.seats * (spec.observation.nbytes + 8 * spec.action.size + 8)
    per_worker = _PYTHON_WORKER_BYTES if spec.has_attributes else _WORKER_BYTES
    return layout.size + layout.num_envs * per_env + layout.plan.slots * per_worker
