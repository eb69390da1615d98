"""Trainers' requests -> the catalog, the budget and the pools. No step passes through here."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec
from msgspec.structs import replace

from envserver import __version__
from envserver.protocol import messages as m
from envserver.protocol import text
from envserver.protocol.errors import CallOrderError, EnvServerError, InvalidRequest, OutOfCapacity
from envserver.protocol.status import Status
from envserver.server.budget import Budget
from envserver.server.catalog import Catalog
from envserver.server.pools.memory_monitor import MemoryMonitor
from envserver.server.pools.served_pool import ServedPool
from envserver.server.replays.registry import Replays
from envserver.server.replays.served_replay import ServedReplay
from envserver.server.router import Router
from envserver.server.settings import Settings

_log = logging.getLogger("envserver")

_CLOSE_SLICE_SECONDS = 0.2  # A trainer that awaits a close hears this often that the server lives.
_RETRY_SECONDS = 0.5
_SAVE_DELAY_SECONDS = 10.0  # At a stop, pools may hold up the saving of replays for this long.


class Coordinator:
    """The state that all connections share."""

    def __init__(self, settings: Settings, catalog: Catalog, router: Router) -> None:
        self.settings = settings
        self.catalog = catalog
        self.router = router
        self.budget = Budget(settings)
        self.pools: list[ServedPool] = []  # With those that are starting or closing.
        self.memory = MemoryMonitor(settings, self.budget, self.pools)
        self.replays = Replays(settings, self.budget, router)
        self.pool_numbers = itertools.count(1)
        self._leases: dict[asyncio.Task[None], Lease] = {}
        self._started_at = time.monotonic()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """However the block ends, every pool is then closed and every replay saved."""
        needed_to_stop = self.router.route, self.memory.run
        tasks = [asyncio.create_task(_keep_running(work)) for work in needed_to_stop]
        try:
            yield
        finally:
            await self._stop()
            for task in tasks:
                task.cancel()

    async def accept(self) -> None:
        """Let trainers in, until cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                lifeline, _ = await loop.sock_accept(self.router.listener)
            except OSError as error:
                _log.error("cannot accept a trainer: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                lease = Lease(self, lifeline)
                self._leases[holding := asyncio.create_task(lease.hold())] = lease
                holding.add_done_callback(self._leases.pop)

    async def _stop(self) -> None:
        self.router.listener.shutdown(socket.SHUT_RDWR)  # New trainers are refused at once.
        for lease in self._leases.values():
            lease.end()
        if self._leases:
            await asyncio.wait(self._leases, timeout=_SAVE_DELAY_SECONDS)
        await self.replays.close()
        if self._leases:
            _log.warning(
                "waiting for the envs of %d pools to close; a second SIGTERM or Ctrl-C kills them",
                len(self._leases),
            )
            await asyncio.wait(self._leases)

    def kill_workers(self) -> None:
        """For a stop that envs are holding up. The replays are still saved."""
        _log.warning("told again to stop, so the envs that have not closed are killed")
        for pool in self.pools:
            for worker in pool.living:
                worker.kill("the server was told twice to stop")

    def status(self) -> Status:
        return Status(
            version=__version__,
            pid=os.getpid(),
            uptime_seconds=time.monotonic() - self._started_at,
            cores=self.settings.cores,
            memory_budget=self.settings.memory,
            memory_used=self.budget.memory_used,
            pools=[pool.status() for pool in self.pools if pool.is_open],
            replays=self.replays.status(),
        )


async def _keep_running(work: Callable[[], Awaitable[None]]) -> None:
    """Until cancelled, even if it has a bug."""
    while True:
        try:
            await work()
        except Exception:
            _log.exception("one of the server's tasks failed, and is started again")
            await asyncio.sleep(_RETRY_SECONDS)


class Lease:
    """One connection, and the one pool that it may hold for as long as its lifeline is open."""

    def __init__(self, server: Coordinator, lifeline: socket.socket) -> None:
        self._server = server
        self._lifeline = lifeline
        self._token = b""
        self._pool: ServedPool | None = None
        self._held = contextlib.ExitStack()  # What is given back once its pool has closed.
        self._requests: set[asyncio.Task[None]] = set()
        self._releasing: asyncio.Task[EnvServerError | None] | None = None

    async def hold(self) -> None:
        """Runs until the trainer hangs up or dies, or until `end`, and then frees its pool."""
        router = self._server.router
        with self._lifeline:
            with contextlib.suppress(OSError), router.greet(self._lifeline, self._hear) as token:
                self._token = token
                await asyncio.get_running_loop().sock_recv(self._lifeline, 1)
            for request in self._requests:
                request.cancel()
            await self._release()

    def end(self) -> None:
        """The trainer learns of it at once, unless it is waiting for its envs to close."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RD if self._releasing else socket.SHUT_RDWR)

    def _hear(self, number: bytes, body: bytes) -> None:
        task = asyncio.create_task(self._answer(number, body))
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)

    async def _answer(self, number: bytes, body: bytes) -> None:
        reply: m.Reply
        try:
            reply = await self._handle(m.decode_request(body))
        except EnvServerError as error:
            reply = m.Failure.of(error)
        except msgspec.DecodeError as error:
            reply = m.Failure.of(InvalidRequest(f"the request is malformed: {error}"))
        except OSError as error:
            reply = m.Failure.of(OutOfCapacity(f"the server's system refused: {error}"))
        except Exception as error:  # The trainer is waiting, so even a bug needs a reply.
            _log.exception("a request failed")
            reply = m.Failure.of(EnvServerError(f"the server failed: {error!r}; see its log"))
        self._server.router.send(self._token, number, reply)

    async def _handle(self, request: m.Request) -> m.Reply:
        match request:
            case m.GetStatus():
                await self._server.memory.measure()
                return self._server.status()
            case m.ListEnvs():
                return m.Envs(self._server.catalog.names)
            case m.ReplayCall():
                answer = await self._server.replays.answer(request.header)
                return m.ReplayAnswer(m.encode(answer))
            case m.ReplayConnect():
                stream = await self._server.replays.connect(request.name, request.uid)
                if isinstance(stream, m.Later):
                    return stream
                with stream:
                    socket.send_fds(self._lifeline, [b"s"], [stream.fileno()])
                return m.Done()
            case m.Open():
                return await self._open(request)
            case m.Feed():
                return await self._feed(request)
            case m.Close():
                if self._pool and not self._releasing and not self._pool.is_open:
                    raise CallOrderError("the pool is still opening; hang up to give it up")
                await asyncio.wait([releasing := self._release()], timeout=_CLOSE_SLICE_SECONDS)
                if not releasing.done():
                    return m.Later()
                return m.Failure.of(error) if (error := releasing.result()) else m.Done()
        if not self._pool or not self._pool.is_open or self._releasing:
            raise CallOrderError("this connection has no open pool")
        match request:
            case m.Abort():
                return await self._pool.abort(request.slots)
            case m.Reserve():
                self._server.budget.reserve(self, request.size, request.purpose)
            case m.Revive():
                await self._pool.revive()
        return self._pool.failure or m.Done()

    async def _open(self, request: m.Open) -> m.Opened:
        server = self._server
        if self._pool or self._releasing:
            raise CallOrderError("a connection opens one pool, once")
        source = server.catalog.find(request)
        replay = None if request.replay is None else server.replays.find(request.replay)
        number = next(server.pool_numbers)
        shared = not server.settings.embedded
        pool = ServedPool(number, request, source, server.router, self._alert, replay, shared)
        server.budget.admit(pool, request)
        self._pool = pool
        server.pools.append(pool)
        self._held.callback(server.pools.remove, pool)
        self._held.callback(server.budget.release, pool)
        self._held.callback(server.budget.release, self)
        if replay:
            self._join(replay, number)
        try:
            await server.memory.start_if_it_fits(pool)
        except Exception as error:
            _log.info("%s was refused: %s", pool, text.plain(str(error)))
            await asyncio.shield(self._release())
            raise
        socket.send_fds(self._lifeline, [b"s"], [pool.segment.fileno(), pool.mailbox.fileno()])
        pool.is_open = True
        trainer, workers = text.plain(request.trainer), pool.layout.plan.slots
        _log.info("%s opened for %s; workers: %d", pool, trainer, workers)
        self._held.callback(_log.info, "%s closed", pool)
        return m.Opened(pool.layout.plan)

    async def _feed(self, request: m.Feed) -> m.Feeding:
        if not self._server.settings.embedded:
            raise InvalidRequest("on a shared server, only its own workers feed a replay")
        replay = self._server.replays.find(request.replay)
        self._join(replay, next(self._server.pool_numbers))
        await replay.bind(request.schema, request.origin)
        assert replay.segment
        socket.send_fds(self._lifeline, [b"s"], [replay.segment.fileno()])
        return m.Feeding(replace(replay.contents, origin=None))

    def _join(self, replay: ServedReplay, number: int) -> None:
        """The replay counts this connection among its pools until it is released."""
        replay.pools.add(number)
        self._held.callback(replay.pools.discard, number)

    def _alert(self) -> None:
        with contextlib.suppress(OSError):  # The trainer is gone, or has unread alerts.
            self._lifeline.send(b"!")

    def _release(self) -> asyncio.Task[EnvServerError | None]:
        self._releasing = self._releasing or asyncio.create_task(self._close_pool())
        return self._releasing

    async def _close_pool(self) -> EnvServerError | None:
        with self._held:
            return await self._pool.close() if self._pool else None
