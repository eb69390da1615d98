"""The memory that pools really use -> the budget, which an explicit --memory also enforces."""

import asyncio
import contextlib
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

from envserver.protocol import text
from envserver.protocol.errors import OutOfCapacity, WorkerCrashed
from envserver.server import memory
from envserver.server.budget import Budget
from envserver.server.pools.served_pool import ServedPool
from envserver.server.settings import Settings

_ENFORCING_SECONDS = 0.1
_WATCHING_SECONDS = 2.0
_MOST_CPU_SHARE = 0.02  # With many workers, measurements come less often.


class MemoryMonitor:
    def __init__(self, settings: Settings, budget: Budget, pools: list[ServedPool]) -> None:
        self._settings = settings
        self._budget = budget
        self._pools = pools
        self._killed_in = weakref.WeakSet[ServedPool]()  # Those that lost a worker to the limit.
        self._measuring = asyncio.Lock()
        # Each thread that reads the workers' maps keeps a megabyte or so of malloc's.
        self._reader = ThreadPoolExecutor(1, "memory")
        self._cpu_seconds = 0.0  # Of the latest measurement.

    async def run(self) -> None:
        """Runs until cancelled."""
        least = _ENFORCING_SECONDS if self._settings.enforce_memory else _WATCHING_SECONDS
        while True:
            pause = min(self._cpu_seconds / _MOST_CPU_SHARE, _WATCHING_SECONDS)
            await asyncio.sleep(max(least, pause))
            with contextlib.suppress(RuntimeError):  # No thread could be started; try again.
                await self.measure()

    async def measure(self) -> None:
        async with self._measuring:
            memory.oom_kills.refresh()
            if workers := [worker for pool in self._pools for worker in pool.living]:
                loop, pids = asyncio.get_running_loop(), [worker.pid for worker in workers]
                sizes = await loop.run_in_executor(self._reader, self._read, pids)
                for worker, size in zip(workers, sizes, strict=True):
                    worker.memory_bytes = size
            for pool in self._pools:
                self._budget.used_by_pools[pool] = pool.memory_bytes
            if self._settings.enforce_memory and self._budget.memory_used > self._settings.memory:
                self._kill_the_largest()

    async def start_if_it_fits(self, pool: ServedPool) -> None:
        """Raises OutOfCapacity if the envs, once made, do not."""
        await self.measure()
        try:
            await pool.start(self._budget, self._settings.cores)
            await self.measure()
        except WorkerCrashed:
            if pool not in self._killed_in:
                raise
        if pool in self._killed_in:
            raise OutOfCapacity(f"a worker was killed as it started, because {self._reason()}")
        # An embedded server has no --memory to raise, and nobody else to protect.
        if not self._settings.embedded:
            self._budget.reserve(pool, self._budget.held_by(pool), "the pool, with its envs made,")

    def _read(self, pids: list[int]) -> list[int]:
        began = time.thread_time()
        sizes = [memory.used_by(pid) for pid in pids]
        self._cpu_seconds = time.thread_time() - began
        return sizes

    def _kill_the_largest(self) -> None:
        """The largest worker of a starting pool that does not fit, or of the one most grown."""
        excess_of = self._budget.excess_of
        if grown := list(filter(excess_of, self._pools)):
            overshoot = self._budget.memory_used - self._settings.memory
            unfit = [each for each in grown if not each.is_open and excess_of(each) >= overshoot]
            pool = max(unfit or grown, key=excess_of)
            if workers := [worker for worker in pool.living if not worker.killed]:
                self._killed_in.add(pool)
                largest = max(workers, key=lambda worker: worker.memory_bytes)
                largest.kill(self._reason())

    def _reason(self) -> str:
        return (
            f"the server ran out of memory: its pools and replays may use "
            f"{text.size(self._settings.memory)}, and this pool outgrew what was left. Ask for "
            "fewer envs, look for a leak in the env, or raise `envserver serve --memory`"
        )
