"""One replay, as the coordinator sees it: a segment, and a process that it keeps alive on it."""

import asyncio
import contextlib
import logging
import socket
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from envserver.protocol import messages as m
from envserver.protocol import text
from envserver.protocol.errors import EnvServerError, InvalidRequest, WorkerCrashed
from envserver.protocol.replay_spec import Contents, Origin, Schema, check_schema
from envserver.protocol.status import ReplayStatus
from envserver.replay import files, rows
from envserver.replay.service import tally
from envserver.server.budget import Budget
from envserver.server.router import Router
from envserver.server.workers import Worker
from envserver.shm import segment

_log = logging.getLogger("envserver")

_PROCESS_BYTES = 24 << 20
_MAX_FAILED_STARTS = 5
_LEAST_PATIENCE_SECONDS = 60.0
_SLOWEST_DISK = 2e6  # Bytes a second.


class ServedReplay:
    """`failure` is set if its file could not be restored; it then holds nothing."""

    def __init__(
        self,
        name: str,
        contents: Contents,
        path: Path | None,
        budget: Budget,
        router: Router,
        saved: bool = False,
    ) -> None:
        self.name = name
        self.contents = contents
        self.path = path
        self.segment: BinaryIO | None = None
        self.failure: str | None = None
        self.unsaved = False
        self.pools: set[int] = set()  # Those that feed it.
        self.deletion: asyncio.Task[None] | None = None
        self._budget = budget
        self._router = router
        self._restoring = saved and contents.schema is not None
        self._renumber = saved and path is not None and files.running_mark(path).exists()
        self._keeper: Worker | None = None
        self._told: Contents | None = None  # What the present keeper holds.
        self._briefing: asyncio.Task[None] | None = None
        self._binding = asyncio.Lock()
        self._restarts = 0
        self._closing = False
        self._reserve(contents)
        try:
            if path:
                files.running_mark(path).touch()
        except OSError:
            budget.release(self)
            raise

    def __str__(self) -> str:
        return f"replay {self.name!r}"

    def start(self) -> asyncio.Task[None]:
        """See that a process is on its way to holding the latest contents."""
        if not self._briefing or self._briefing.done():
            self._briefing = asyncio.create_task(self._brief())
            self._briefing.add_done_callback(self._log_error)
        return self._briefing

    async def ready(self) -> Worker:
        """Its process, once that is serving."""
        while not (self._keeper and self._keeper.alive and self._told is self.contents):
            if self.failure or self.deletion:
                raise InvalidRequest(self.failure or f"{self} has been deleted")
            await asyncio.wait([briefing := self.start()])
            if not briefing.cancelled():
                briefing.result()
        return self._keeper

    async def connect(self) -> socket.socket:
        """A new stream to its process."""
        keeper = await self.ready()
        ours, theirs = socket.socketpair()
        with theirs:
            keeper.tell(m.Serve(), [theirs.fileno()])
        return ours

    async def bind(self, schema: Schema, origin: Origin | None = None) -> None:
        """Take the schema and the origin, where it has none yet."""
        check_schema(schema)
        async with self._binding:
            await self.ready()
            before = self.contents
            if origin:
                self._require_fit(schema, origin)
            after = replace(before, schema=before.schema or schema, origin=before.origin or origin)
            if after != before:
                self._reserve(after)
                try:
                    self.segment = self.segment or await self._create_segment(after)
                except BaseException:
                    self._reserve(before)
                    raise
                self.contents = after
            await self.ready()

    async def close(self) -> None:
        """Save, if there is anywhere to, and free everything. A failure sets `unsaved`."""
        try:
            if self.deletion:
                await self.deletion
            elif self.path and not self.failure:
                if not self._restoring:
                    await self._save()
                if not (self._restoring and self._renumber):
                    files.running_mark(self.path).unlink(missing_ok=True)
        except (EnvServerError, OSError) as error:
            self.unsaved = not self.deletion
            _log.error("%s was not saved: %s", self, text.plain(str(error)) or "it took too long")
        await self._free()

    async def delete(self) -> None:
        async with self._binding:
            await self._free()
        if self.path:
            await asyncio.to_thread(_remove, self.path)

    def status(self) -> ReplayStatus:
        counts = tally.peek(self.segment) if self.segment and not self._restoring else tally.Tally()
        parameters, schema = self.contents.parameters, self.contents.schema
        return ReplayStatus(
            name=self.name,
            capacity=parameters.capacity,
            size=counts.size,
            n_step=parameters.n_step,
            gamma=parameters.gamma,
            alpha=parameters.alpha,
            beta=parameters.beta_after(counts.batches),
            added=counts.written,
            sampled=counts.sampled,
            updated=counts.updated,
            dropped_updates=counts.dropped,
            shared_bytes=_segment_bytes(self.contents) if schema else 0,
            pools=sorted(self.pools),
            pid=self._keeper.pid if self._keeper and self._keeper.alive else None,
            restarts=self._restarts,
            repairs=counts.repairs,
        )

    def _reserve(self, contents: Contents) -> None:
        tables = contents.origin.tables.values() if contents.origin else ()
        size = _segment_bytes(contents) + 2 * sum(map(len, tables)) + _PROCESS_BYTES
        row = f"{_row_bytes(contents):,} bytes" + ("" if contents.schema else " at the very least")
        rest = f"their priorities and {text.size(_PROCESS_BYTES)} for its process"
        self._budget.reserve(
            self, size, f"{self}, with {contents.parameters.capacity:,} rows of {row}, {rest},"
        )

    async def _create_segment(self, contents: Contents) -> BinaryIO:
        return await asyncio.to_thread(segment.create, _segment_bytes(contents), str(self))

    def _require_fit(self, schema: Schema, origin: Origin) -> None:
        ours = _traits(self.contents.schema or schema, self.contents.origin or origin)
        for trait, theirs in _traits(schema, origin).items():
            if theirs != ours[trait]:
                raise InvalidRequest(
                    f"{self} holds rows with {trait} {ours[trait]:.400}, and this pool of "
                    f"{origin.env} has {theirs:.400}; open it as the first was, or give it "
                    "another replay"
                )
        if (self.contents.origin or origin).tables != origin.tables:
            assert self.contents.origin
            names = " and ".join(self.contents.origin.tables or origin.tables)
            raise InvalidRequest(
                f"this pool's {names} differ from those that the rows of {self} refer to; open it "
                "with the options that the first pool had, or give it another replay"
            )

    # ---- Its process. ----

    def _patience(self) -> float:
        return _LEAST_PATIENCE_SECONDS + _segment_bytes(self.contents) / _SLOWEST_DISK

    async def _brief(self) -> None:
        try:
            if self._restoring and not self.segment:
                self.segment = await self._create_segment(self.contents)
            await self._brief_a_keeper()
        except WorkerCrashed:
            raise
        except EnvServerError as error:
            assert self.path
            self.failure = report_unusable(self.name, self.path, error)
            self._briefing = None
            await self._free()

    async def _brief_a_keeper(self) -> None:
        for _ in range(_MAX_FAILED_STARTS):
            if not self._keeper or not self._keeper.alive:
                self._restarts += self._keeper is not None
                self._keeper, self._told = Worker(self._router, "envserver.replay.service"), None
                self._keeper.death.add_done_callback(self._on_exit)
            keeper, contents = self._keeper, self.contents
            path = str(self.path) if self.path else None
            hold = m.Hold(self.name, contents, path, self._restoring, self._renumber)
            asking = keeper.ask(hold, [self.segment.fileno()] if self.segment else [])
            try:
                m.expect(await asyncio.wait_for(asking, self._patience()), m.Done)
            except (WorkerCrashed, TimeoutError):
                keeper.kill()
                await asyncio.wait([keeper.death])
            else:
                if self._restoring:
                    _log.info("%s restored", self)
                self._told, self._restoring = contents, False
                return
        raise WorkerCrashed(
            f"the process of {self} failed to start {_MAX_FAILED_STARTS} times; the last "
            f"{keeper.death.result()}. Its rows are kept, and the next call tries again."
        )

    def _on_exit(self, death: asyncio.Future[str]) -> None:
        if self._told and not self._closing:
            _log.error("%s: restarting, as its process %s", self, text.plain(death.result()))
            self.start()

    def _log_error(self, briefing: asyncio.Task[None]) -> None:
        if not briefing.cancelled() and (error := briefing.exception()):
            _log.error("%s: %s", self, text.plain(str(error)))

    async def _save(self) -> None:
        for _ in range(_MAX_FAILED_STARTS):
            keeper = await self.ready()
            with contextlib.suppress(WorkerCrashed):
                m.expect(await asyncio.wait_for(keeper.ask(m.Finish()), self._patience()), m.Done)
                return _log.info("%s saved", self)
        raise WorkerCrashed(f"its process {keeper.death.result()}")

    async def _free(self) -> None:
        self._closing = True
        if self._briefing:
            self._briefing.cancel()
        if self._keeper:
            self._keeper.kill()
            await asyncio.wait([self._keeper.death])
        held, self.segment = self.segment, None
        if held:
            await asyncio.to_thread(held.close)
        self._budget.release(self)


def report_unusable(name: str, path: Path, error: Exception) -> str:
    """Log why a file was not restored, and return the same for those who ask for its replay."""
    message = text.plain(
        f"replay {name!r} was not restored from {path}: {error}. The file is untouched; restart "
        "the server to try again, or move the file away to free the name."
    )
    _log.error("%s", message)
    return message


def _row_bytes(contents: Contents) -> int:
    return rows.RowLayout(contents.schema).row_bytes if contents.schema else rows.LEAST_ROW_BYTES


def _segment_bytes(contents: Contents) -> int:
    return rows.segment_bytes(contents.parameters.capacity, _row_bytes(contents))


def _traits(schema: Schema, origin: Origin) -> dict[str, str]:
    return {
        "observations": rows.describe(schema.observation),
        "actions": rows.describe(schema.action),
        "masks": f"of {schema.mask_size} actions" if schema.mask_size else "off",
        "players": "recorded" if schema.has_player else "not recorded",
        "seats": str(origin.seats),
        "actions from": f"{list(origin.action_low)} to {list(origin.action_high)}",
    }


def _remove(path: Path) -> None:
    for each in (path, files.draft(path), files.running_mark(path)):
        each.unlink(missing_ok=True)
    files.sync_directory(path)
