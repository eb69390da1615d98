"""One pool, as the coordinator sees it: a segment, and the workers that it keeps alive on it."""

import asyncio
import contextlib
import hashlib
import logging
import math
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from msgspec.structs import replace

from envserver.protocol import messages as m
from envserver.protocol import planning, text
from envserver.protocol.errors import EnvServerError, InvalidRequest, StepTimeout, WorkerCrashed
from envserver.protocol.spec import Source
from envserver.protocol.status import PoolStatus, WorkerStatus
from envserver.replay.schemas import pool_origin, pool_schema
from envserver.server import memory
from envserver.server.budget import Budget, pool_bytes
from envserver.server.monitoring.output import PoolLog
from envserver.server.replays.served_replay import ServedReplay
from envserver.server.router import Router
from envserver.server.workers import Worker
from envserver.shm import mailbox, segment
from envserver.shm.layout import COUNTS, Layout, completed_commands, read_ticks

_log = logging.getLogger("envserver")
_Result = TypeVar("_Result")

_LEAST_START_SECONDS = 60.0  # A short step_timeout is no reason to cut imports short.
_MAX_QUICK_CRASHES = 5
_STEADY_STEPS = 100  # A worker whose envs each took this many steps did not crash quickly.
_FIRST_STEPS = 4
_REVIVE = "Call reset() to start the pool again."


class ServedPool:
    """`alert` is called when the pool fails. `layout` and `segment` exist once `start` returns."""

    layout: Layout
    segment: BinaryIO
    mailbox: BinaryIO

    def __init__(
        self,
        number: int,
        request: m.Open,
        source: Source,
        router: Router,
        alert: Callable[[], None],
        replay: ServedReplay | None,
        logs_output: bool,
    ) -> None:
        self.number = number
        self.request = request
        self.is_open = False  # Whether its trainer has been given it.
        self.failure: m.Failure | None = None
        self._source = source
        self._router = router
        self._alert = alert
        self._replay = replay
        self._workers: list[Worker] = []  # By slot.
        self.living: set[Worker] = set()  # With those that are still starting or closing.
        self._supervisors: list[asyncio.Task[None]] = []
        self._supervision: asyncio.Future[Any] = asyncio.Future()  # Cancel it to end them.
        self._crashed_at: dict[int, int] = {}  # The commands that each slot had completed.
        self._grace: dict[int, float] = {}  # Seconds that a replacement may yet delay a step.
        self._code = _fingerprint(source)
        self._restart_count = self._past_steps = self._past_episodes = 0
        self._files = contextlib.ExitStack()
        self._closing = False
        self._reviving = asyncio.Lock()
        self._output = PoolLog(str(self)) if logs_output else None

    def __str__(self) -> str:
        label = f" {self.request.label!r}" if self.request.label else ""
        return f"pool {self.number}{label} ({self.request.num_envs} x {self.request.env!r:.80})"

    @property
    def memory_bytes(self) -> int:
        """Its segment, and what its workers used when last measured."""
        shared = self.layout.size if hasattr(self, "segment") else 0
        return shared + sum(worker.memory_bytes for worker in self.living if not worker.killed)

    async def start(self, budget: Budget, cores: int) -> None:
        """The first worker reports the spec; then comes the segment, and the other workers."""
        request, share = self.request, budget.core_share()
        first = self._spawn()
        [loaded] = await self._starting(self._load(first, request.workers is None and share > 1))
        # A Python worker then need not make an extra env of its own, to learn the spec from.
        self._source = replace(self._source, spec=loaded.spec)
        workers = request.workers or planning.choose_workers(
            request, loaded.spec, loaded.cost_ns, share, cores
        )
        self.layout = Layout(planning.make_plan(request, loaded.spec, workers))
        n_step = self._replay.contents.parameters.n_step if self._replay else 0
        budget.reserve(self, pool_bytes(self.layout, n_step), "the pool")
        created = await asyncio.to_thread(segment.create, self.layout.size)
        self.segment = self._files.enter_context(created)
        self.mailbox = self._files.enter_context(mailbox.create(self.layout.plan.slots))
        slots = range(self.layout.plan.slots)
        self._workers = [first] + [self._spawn() for _ in slots[1:]]
        await self._starting(*(self._attach(slot, loaded=slot == 0) for slot in slots))
        if self._replay:
            [tables] = await self._starting(first.ask(m.ReadTables()))
            origin = pool_origin(self.layout, m.expect(tables, m.Answer).payloads)
            await self._replay.bind(pool_schema(self.layout), origin)
        await self._starting(*map(self._record, slots))
        self._supervisors = [asyncio.create_task(self._supervise(slot)) for slot in slots]

    async def close(self) -> EnvServerError | None:
        """Returns once every env has closed, or with the reason why one could not."""
        self._closing = True
        for each in (self._supervision, *self._supervisors):
            each.cancel()
        workers = list(self.living)
        await asyncio.gather(*(worker.stop() for worker in workers))
        self._files.close()
        if error := next((each.close_error for each in workers if each.close_error), None):
            return type(error)(
                f"the pool of {self.request.env} is closed, but not all of its envs are: {error}"
            )
        return None

    async def abort(self, slots: tuple[int, ...]) -> m.Failure | m.Done:
        """Kill the workers that the trainer has given up on. Done says to wait some more."""
        late = [slot for slot in range(len(self._workers)) if slot in slots]
        if not (stuck := [slot for slot in late if not self._spend_grace(slot)]):
            return self.failure or m.Done()
        envs = ", ".join(self.layout.describe_slot(slot) for slot in stuck)
        self._fail(
            StepTimeout(
                f"envs {envs} of {self.request.env} did not answer within step_timeout="
                f"{self.request.step_timeout:g} s, so their workers were killed. {_REVIVE}"
            )
        )
        for slot in stuck:
            self._workers[slot].kill()
        await self._stop(stuck)
        assert self.failure
        return self.failure

    async def revive(self) -> None:
        """Replace each dead worker with one that skips the commands left on the ring."""
        # After Ctrl-C the trainer asks again, and must ring nothing that a new worker would skip.
        async with self._reviving:
            self._supervision.cancel()
            await asyncio.wait(self._supervisors)  # Any restart is finished first.
            slots = range(len(self._workers))
            dead = [slot for slot in slots if not self._workers[slot].alive]
            await self._stop(dead)  # They may be closing their envs.
            if self._closing:
                return
            self.failure, self._supervision = None, asyncio.Future()
            self._grace = {slot: left for slot, left in self._grace.items() if slot not in dead}
            try:
                await self._replace(dead)
            except EnvServerError as error:
                self._fail(error)
                raise
            self._supervisors = [asyncio.create_task(self._supervise(slot)) for slot in slots]

    def status(self) -> PoolStatus:
        vitals = [worker.vitals for worker in self._workers]
        recent = sum(each.recent_episodes for each in vitals)
        mean = sum(each.recent_returns for each in vitals) / recent if recent else math.nan
        return PoolStatus(
            id=self.number,
            env=self.request.env,
            label=self.request.label,
            trainer=self.request.trainer,
            num_envs=self.request.num_envs,
            buffers=len(self.layout.runs),
            failure=self.failure.message if self.failure else None,
            shared_bytes=self.layout.size,
            memory_bytes=self.memory_bytes,
            steps=self._past_steps + sum(each.totals.steps for each in vitals),
            episodes=self._past_episodes + sum(each.totals.episodes for each in vitals),
            steps_per_second=sum(each.rates()[0] for each in vitals),
            mean_return=mean if math.isfinite(mean) else None,
            restarts=self._restart_count,
            workers=[
                WorkerStatus(
                    pid=worker.pid,
                    alive=worker.alive,
                    envs=self.layout.describe_slot(slot),
                    cpu=worker.vitals.rates()[1],
                    cpu_seconds=worker.vitals.totals.cpu_seconds,
                    memory_bytes=worker.memory_bytes if worker.alive else 0,
                )
                for slot, worker in enumerate(self._workers)
            ],
        )

    # ---- Starting a worker. ----

    def _spawn(self) -> Worker:
        worker = Worker(self._router, log=self._output, close_timeout=self.request.step_timeout)
        memory.sacrifice_first(worker.pid)
        self.living.add(worker)
        worker.exit.add_done_callback(lambda _: self._forget(worker))
        return worker

    def _forget(self, worker: Worker) -> None:
        self.living.discard(worker)
        if worker.close_error:
            _log.error("%s: %s", self, text.plain(str(worker.close_error)))

    async def _starting(self, *works: Coroutine[Any, Any, _Result]) -> list[_Result]:
        """Run these together, for a limited time. The first error cancels the rest."""
        seconds = max(self.request.step_timeout, _LEAST_START_SECONDS)
        tasks = [asyncio.create_task(work) for work in works]
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.gather(*tasks)
        except TimeoutError:
            message = f"{self.request.env} did not start within {seconds:g} s; raise step_timeout"
            raise StepTimeout(message) from None
        except WorkerCrashed as error:
            raise WorkerCrashed(f"while starting {self.request.env}, a worker {error}") from None
        finally:
            for task in tasks:
                task.cancel()

    async def _load(self, worker: Worker, measure: bool) -> m.Loaded:
        load = m.Load(self._source, self.request.options, measure)
        return m.expect(await worker.ask(load), m.Loaded)

    async def _attach(self, slot: int, loaded: bool = False, death: str | None = None) -> None:
        worker, plan = self._workers[slot], self.layout.plan
        spec = plan.spec if loaded else (await self._load(worker, measure=False)).spec
        if m.encode(spec) != m.encode(plan.spec) or _fingerprint(self._source) != self._code:
            raise InvalidRequest(
                f"{plan.env} differs between two workers; its set-up must not be random, and after "
                "its file changes you must open a new pool"
            )
        worker.ticks = lambda: read_ticks(self.segment, self.layout.runs_of(slot)[0])
        attach = m.Attach(plan, slot, death, self._replay is not None)
        m.expect(await worker.ask(attach, [self.segment.fileno(), self.mailbox.fileno()]), m.Done)

    async def _record(self, slot: int) -> None:
        if replay := self._replay:
            assert replay.segment
            record = m.Record(replace(replay.contents, origin=None))
            m.expect(await self._workers[slot].ask(record, [replay.segment.fileno()]), m.Done)

    async def _replace(self, slots: list[int], death: str | None = None) -> None:
        """Given the story of a `death`, the new workers take up the commands left on the ring."""
        try:
            for slot in slots:
                dead, self._workers[slot] = self._workers[slot], self._spawn()
                self._past_steps += dead.vitals.totals.steps
                self._past_episodes += dead.vitals.totals.episodes
                self._restart_count += 1
            await self._starting(*(self._attach(slot, death=death) for slot in slots))
            await self._starting(*map(self._record, slots))
        except (EnvServerError, OSError):
            await self._stop(slots)
            raise

    # ---- Losing one. ----

    async def _stop(self, slots: list[int]) -> None:
        await asyncio.gather(*(self._workers[slot].stop() for slot in slots))

    async def _supervise(self, slot: int) -> None:
        """Each time that the slot's worker dies, restart it or fail the pool."""
        quick_crashes, envs = 0, self.layout.describe_slot(slot)
        while True:
            worker = self._workers[slot]
            await asyncio.wait([worker.death, self._supervision], return_when="FIRST_COMPLETED")
            if self._supervision.done():
                return
            story = f"the worker for envs {envs} of {self.request.env} {worker.death.result()}"
            if self.request.on_crash == "raise":
                return self._fail(WorkerCrashed(f"{story}\n{_REVIVE}"))
            steady = self._steps_since_crash(slot) >= _STEADY_STEPS
            quick_crashes = 1 if steady else quick_crashes + 1
            self._crashed_at[slot] = completed_commands(self.segment, self.layout.runs_of(slot))
            self._grace[slot] = _LEAST_START_SECONDS
            if quick_crashes >= _MAX_QUICK_CRASHES:
                too_often = f"That makes {quick_crashes} crashes in quick succession."
                return self._fail(WorkerCrashed(f"{story}\n{too_often} {_REVIVE}"))
            _log.error("%s: restarting, as %s", self, text.plain(story))
            await worker.stop()  # Its envs close before their successors are made.
            try:
                with contextlib.suppress(WorkerCrashed):  # The next turn counts it.
                    await self._replace([slot], f"{story}\n{_REVIVE}")
            except (EnvServerError, OSError) as error:
                self._fail(WorkerCrashed(f"a worker could not be restarted: {error}\n{_REVIVE}"))

    def _steps_since_crash(self, slot: int) -> float:
        runs = self.layout.runs_of(slot)
        commands = completed_commands(self.segment, runs) - self._crashed_at.get(slot, 0)
        return commands % COUNTS / len(runs)

    def _spend_grace(self, slot: int) -> bool:
        """A replacement makes its envs within its first steps, and gets as long as any start."""
        if slot not in self._grace or self._steps_since_crash(slot) >= _FIRST_STEPS:
            return False
        self._grace[slot] -= self.request.step_timeout
        return self._grace[slot] > 0

    def _fail(self, error: EnvServerError) -> None:
        if not self.failure:
            self.failure = m.Failure.of(error)
            _log.warning("%s failed: %s", self, text.plain(str(error)))
            self._supervision.cancel()
            self._alert()


def _fingerprint(source: Source) -> bytes:
    """A library can be rebuilt under a running pool, whose new workers would run other code."""
    if source.kind != "c" or not Path(source.target).is_file():
        return b""
    return hashlib.sha256(Path(source.target).read_bytes()).digest()
