"""One replay, as the coordinator sees it: a segment, and a process that it keeps alive on it."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from envserver.protocol import messages as m
from envserver.protocol import text
from envserver.protocol.errors import EnvServerError, InvalidRequest, WorkerCrashed
from envserver.protocol.replay_spec import Contents, Origin, Schema, check_schema
from envserver.protocol.status import ReplayStatus
from envserver.replay import directory, stats
from envserver.replay.layout import LEAST_SCHEMA, StoreLayout, stack_axis
from envserver.replay.schemas import describe
from envserver.server.budget import Budget
from envserver.server.router import Router
from envserver.server.settings import Settings
from envserver.server.workers import Worker
from envserver.shm import segment

_log = logging.getLogger("envserver")

_PROCESS_BYTES = 24 << 20
_MAX_FAILED_STARTS = 5
_LEAST_TIMEOUT_SECONDS = 60.0
_SLOWEST_DISK = 2e6  # Bytes a second.
_ACCOUNT_SECONDS = 1.0


class ServedReplay:
    """`failure` is set if its file could not be restored; it then holds nothing."""

    def __init__(
        self,
        name: str,
        contents: Contents,
        path: Path | None,
        saved: bool,
        settings: Settings,
        budget: Budget,
        router: Router,
    ) -> None:
        self.name = name
        self.contents = contents
        self.path = path
        self.segment: BinaryIO | None = None
        self.failure: str | None = None
        self.unsaved = False
        self.pools: set[int] = set()  # Those that feed it.
        self.deletion: asyncio.Task[None] | None = None
        self._settings, self._budget, self._router = settings, budget, router
        self._restoring = saved and contents.schema is not None
        self._renumber = saved and path is not None and directory.running_mark(path).exists()
        self._process: Worker | None = None
        self._told: Contents | None = None  # What the present process holds.
        self._briefing: asyncio.Task[None] | None = None
        self._binding = asyncio.Lock()
        self._next_account: asyncio.TimerHandle | None = None
        self._has_warned = False
        self._restarts = 0
        self._closing = False
        self._reserve(contents)
        try:
            if path:
                directory.running_mark(path).touch()
                directory.sync_directory(path)
        except OSError:
            self._budget.release(self)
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
        while not (self._process and self._process.alive and self._told is self.contents):
            if self.failure or self.deletion:
                raise InvalidRequest(self.failure or f"{self} has been deleted")
            await asyncio.wait([briefing := self.start()])
            if not briefing.cancelled():
                briefing.result()
        return self._process

    async def connect(self) -> socket.socket:
        """A new stream to its process."""
        process = await self.ready()
        ours, theirs = socket.socketpair()
        with theirs:
            process.tell(m.Serve(), [theirs.fileno()])
        return ours

    async def bind(self, schema: Schema, origin: Origin | None = None) -> None:
        """Take the schema and the origin, where it has none yet. Without one, fix the extras."""
        check_schema(schema)
        async with self._binding:
            await self.ready()
            before = self.contents
            if origin:
                self._require_fit(schema, origin)
            after = replace(before, schema=self._merge(schema), origin=before.origin or origin)
            after = after if origin else replace(after, extras_fixed=True)
            if after != before:
                self._reserve(after)
                try:
                    await self._provide_segment(after)
                except BaseException:
                    self._reserve(before)
                    raise
                self.contents = after
                self._account()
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
                    directory.running_mark(self.path).unlink(missing_ok=True)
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
        counts, parameters = self._counts(), self.contents.parameters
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
            evicted=counts.evicted,
            saved_at=counts.saved_ns / 1e9 or None,
            shared_bytes=self._shared_bytes(),
            pools=sorted(self.pools),
            pid=self._process.pid if self._process and self._process.alive else None,
            restarts=self._restarts,
            repairs=counts.repairs,
        )

    def _counts(self) -> stats.ReplayStats:
        if not self.segment or self._restoring:
            return stats.ReplayStats()
        return stats.peek(self.segment)

    # ---- Its memory. ----

    def _shared_bytes(self) -> int:
        return os.fstat(self.segment.fileno()).st_size if self.segment else 0

    def _bytes_for(self, contents: Contents) -> int:
        tables = contents.origin.tables.values() if contents.origin else ()
        shared = max(_layout(contents).segment_bytes, self._shared_bytes())
        return shared + 2 * sum(map(len, tables)) + _PROCESS_BYTES

    def _reserve(self, contents: Contents) -> None:
        layout = _layout(contents)
        row = f"{layout.row_bytes + layout.step_bytes:,} bytes"
        row += "" if contents.schema else " at the very least"
        rest = f"their priorities and {text.size(_PROCESS_BYTES)} for its process"
        purpose = f"{self}, with {layout.capacity:,} rows of {row}, {rest},"
        self._budget.reserve(self, self._bytes_for(contents), purpose)

    async def _provide_segment(self, contents: Contents) -> None:
        size = _layout(contents).segment_bytes
        if not self.segment:
            self.segment = await asyncio.to_thread(segment.create, size, str(self))
        elif size > self._shared_bytes():
            await asyncio.to_thread(segment.extend, self.segment, size, str(self))

    def _account(self) -> None:
        """Writers grow the segment themselves, so count that, and say how far they may go on."""
        if self._next_account:
            self._next_account.cancel()
        if not self.segment or self._closing or not _layout(self.contents).frame_bytes:
            return
        if not self._binding.locked():  # Otherwise more may be reserved than the contents show.
            self._budget.charge(self, self._bytes_for(self.contents))
        room = self._budget.memory_free if self._restoring else self._budget.room_to_grow(self)
        stats.allow(self.segment, self._shared_bytes() + room)
        counts = self._counts()
        is_short = counts.evicted and counts.size < self.contents.parameters.capacity
        if is_short and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s holds only %s rows: its observations share few frames, and there is no memory "
                "for more. Raise `envserver serve --memory`, or enlarge /dev/shm.",
                self,
                f"{counts.size:,}",
            )
        self._next_account = asyncio.get_running_loop().call_later(_ACCOUNT_SECONDS, self._account)

    # ---- Its schema. ----

    def _merge(self, schema: Schema) -> Schema:
        """The schema to have, once `schema` has been offered."""
        ours, declared = self.contents.schema, self.contents.parameters.frame_stack
        if ours:
            if schema.frame_stack > 1 and not ours.frame_stack:
                _log.warning(
                    "%s was begun with no frame stack, so it stores each of this pool's stacks "
                    "whole. A replay made with frame_stack=%d would store each frame once.",
                    self,
                    schema.frame_stack,
                )
            is_fixed = self.contents.extras_fixed or self._counts().written
            return ours if is_fixed else replace(ours, extras=schema.extras)
        leaves = schema.observation.leaves()
        if declared and declared > 1 and all(stack_axis(each, declared) is None for each in leaves):
            raise InvalidRequest(
                f"{self} has frame_stack={declared}, and no array of the observation "
                f"{describe(schema.observation):.400} has a first or last axis of {declared} frames"
            )
        return replace(schema, frame_stack=declared or schema.frame_stack)

    def _require_fit(self, schema: Schema, origin: Origin) -> None:
        first = self.contents.origin or origin
        ours = _traits(self.contents.schema or schema, first)
        for trait, theirs in _traits(schema, origin).items():
            if theirs != ours[trait]:
                raise InvalidRequest(
                    f"{self} holds rows with {trait} {ours[trait]:.400}, and this pool of "
                    f"{origin.env} has {theirs:.400}; open it as the first was, or give it "
                    "another replay"
                )
        if first.tables != origin.tables:
            names = " and ".join(first.tables or origin.tables)
            raise InvalidRequest(
                f"this pool's {names} differ from those that the rows of {self} refer to; open it "
                "with the options that the first pool had, or give it another replay"
            )

    # ---- Its process. ----

    def _timeout(self) -> float:
        return _LEAST_TIMEOUT_SECONDS + self._bytes_for(self.contents) / _SLOWEST_DISK

    async def _brief(self) -> None:
        try:
            if self._restoring and not self.segment:
                await self._provide_segment(self.contents)
                self._account()
            await self._brief_a_process()
        except WorkerCrashed:
            raise
        except EnvServerError as error:
            assert self.path
            self.failure = report_unusable(self.name, self.path, error)
            if not self._renumber:  # It gave out no ids.
                directory.running_mark(self.path).unlink(missing_ok=True)
            self._briefing = None
            await self._free()

    async def _brief_a_process(self) -> None:
        for _ in range(_MAX_FAILED_STARTS):
            if not self._process or not self._process.alive:
                self._restarts += self._process is not None
                self._process, self._told = Worker(self._router, "envserver.replay.service"), None
                self._process.death.add_done_callback(self._on_exit)
            process, contents = self._process, self.contents
            path = str(self.path) if self.path else None
            terms = self._settings.save_interval, self._settings.embedded
            hold = m.Hold(self.name, contents, path, self._restoring, self._renumber, *terms)
            asking = process.ask(hold, [self.segment.fileno()] if self.segment else [])
            try:
                m.expect(await asyncio.wait_for(asking, self._timeout()), m.Done)
            except (WorkerCrashed, TimeoutError):
                process.kill()
                await asyncio.wait([process.death])
            else:
                restored, self._told, self._restoring = self._restoring, contents, False
                if restored:
                    self._account()
                    self._log_restored()
                return
        raise WorkerCrashed(
            f"the process of {self} failed to start {_MAX_FAILED_STARTS} times; the last "
            f"{process.death.result()}. Its rows are kept, and the next call tries again."
        )

    def _log_restored(self) -> None:
        counts = self._counts()
        story = f"{self} restored with {counts.size:,} rows"
        if counts.saved_ns:
            saved = time.localtime(counts.saved_ns / 1e9)
            story += time.strftime(", as saved on %Y-%m-%d at %H:%M:%S %Z", saved)
        if self._renumber:
            _log.warning("%s. The server did not stop cleanly, so later rows are lost.", story)
        else:
            _log.info("%s", story)

    def _on_exit(self, death: asyncio.Future[str]) -> None:
        if self._told and not self._closing:
            _log.error("%s: restarting, as its process %s", self, text.plain(death.result()))
            self.start()

    def _log_error(self, briefing: asyncio.Task[None]) -> None:
        if not briefing.cancelled() and (error := briefing.exception()):
            _log.error("%s: %s", self, text.plain(str(error)))

    async def _save(self) -> None:
        for _ in range(_MAX_FAILED_STARTS):
            process = await self.ready()
            with contextlib.suppress(WorkerCrashed):
                m.expect(await asyncio.wait_for(process.ask(m.Finish()), self._timeout()), m.Done)
                return _log.info("%s saved", self)
        raise WorkerCrashed(f"its process {process.death.result()}")

    async def _free(self) -> None:
        self._closing = True
        if self._briefing:
            self._briefing.cancel()
        if self._process:
            self._process.kill()
            await asyncio.wait([self._process.death])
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


def _layout(contents: Contents) -> StoreLayout:
    return StoreLayout(contents.schema or LEAST_SCHEMA, contents.parameters)


def _traits(schema: Schema, origin: Origin) -> dict[str, str]:
    return {
        "observations": describe(schema.observation),
        "actions": describe(schema.action),
        "masks": f"of {schema.mask_size} actions" if schema.mask_size else "off",
        "players": "recorded" if schema.has_player else "not recorded",
        "seats": str(origin.seats),
        "actions from": f"{list(origin.action_low)} to {list(origin.action_high)}",
    }


def _remove(path: Path) -> None:
    for each in (path, directory.draft(path), directory.running_mark(path)):
        each.unlink(missing_ok=True)
    directory.sync_directory(path)
