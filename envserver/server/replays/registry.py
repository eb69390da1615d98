"""A server's replays by name: restored at its start, and saved at its stop."""

import asyncio
import contextlib
import os
import secrets
import socket
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import asdict, replace

from envserver.protocol import messages as m
from envserver.protocol import replay_messages as r
from envserver.protocol import text
from envserver.protocol.errors import CallOrderError, EnvServerError, InvalidRequest, OutOfCapacity
from envserver.protocol.replay_spec import Contents, Schema, check_name
from envserver.protocol.status import ReplayStatus
from envserver.replay import directory, files
from envserver.server.budget import Budget
from envserver.server.replays.served_replay import ServedReplay, report_unusable
from envserver.server.router import Router
from envserver.server.settings import Settings

MAX_REPLAYS = 256

_Result = TypeVar("_Result")


class Replays:
    """It has the state directory to itself from its creation until `close`."""

    def __init__(self, settings: Settings, budget: Budget, router: Router) -> None:
        state_dir = settings.state_dir
        self._make_replay = partial(ServedReplay, settings=settings, budget=budget, router=router)
        self._lock = directory.lock_directory(Path(state_dir)) if state_dir else None
        self._directory = Path(state_dir, "replays") if state_dir else None
        self._replays: dict[str, ServedReplay] = {}
        self._unusable: dict[str, str] = {}  # Why each file was not restored.
        self._bindings: dict[tuple[ServedReplay, Schema], asyncio.Future[Any]] = {}
        if self._directory:
            directory.remove_leftovers(self._directory)
            for path in sorted(self._directory.glob(f"*{directory.SUFFIX}")):
                self._restore(path)

    async def close(self) -> None:
        """Call it once every pool has closed."""
        await asyncio.gather(*self._bindings.values())
        await asyncio.gather(*(replay.close() for replay in self._replays.values()))
        if self._lock:
            self._lock.close()

    def require_saved(self) -> None:
        """After `close`."""
        if lost := [str(replay) for replay in self._replays.values() if replay.unsaved]:
            raise EnvServerError(f"the server stopped without saving {', '.join(lost)}")

    def find(self, name: str, uid: str | None = None) -> ServedReplay:
        self._sort_out_failures()
        if name in self._unusable:
            raise InvalidRequest(self._unusable[name])
        replay = self._replays.get(name)
        if replay and not replay.deletion and uid in (None, replay.contents.uid):
            return replay
        if uid is not None:
            raise InvalidRequest(
                f"replay {name!r} is not on this server: it was deleted, or was never saved "
                "before a restart, or is another server's"
            )
        known = (each.name for each in self._replays.values() if not each.deletion)
        raise text.unknown("replay", name, known, "Make one with create_replay().")

    async def answer(self, header: bytes) -> r.Reply:
        return await _within_a_slice(self._answer(r.decode_request(header)))

    async def connect(self, name: str, uid: str) -> socket.socket | m.Later:
        return await _within_a_slice(self.find(name, uid).connect())

    def status(self) -> list[ReplayStatus]:
        self._sort_out_failures()
        unusable = self._unusable.items()
        return [replay.status() for replay in self._replays.values()] + [
            ReplayStatus(name=text.plain(name), failure=failure) for name, failure in unusable
        ]

    def _restore(self, path: Path) -> None:
        name = path.name.removesuffix(directory.SUFFIX)
        try:
            with files.reading(path) as saved:
                contents = saved.contents
            is_settled = contents.extras_fixed or saved.counts.written
            if not is_settled and directory.running_mark(path).exists():
                # Clients may know it by a schema that it has lost, and would misread its next.
                contents = replace(contents, uid=secrets.token_hex(8))
            self._serve(check_name(name), contents, saved=True)
        except (EnvServerError, OSError) as error:
            self._unusable[name] = report_unusable(name, path, error)

    def _serve(self, name: str, contents: Contents, saved: bool) -> ServedReplay:
        replay = self._make_replay(name, contents, self._path(name), saved)
        self._replays[name] = replay
        replay.start()
        return replay

    def _path(self, name: str) -> Path | None:
        return self._directory and self._directory / f"{name}{directory.SUFFIX}"

    def _has_file(self, name: str) -> bool:
        path = self._path(name)
        return path is not None and os.path.lexists(path)

    def _sort_out_failures(self) -> None:
        for name, replay in list(self._replays.items()):
            if replay.failure:
                self._unusable[name] = replay.failure
                del self._replays[name]
        self._unusable = {name: why for name, why in self._unusable.items() if self._has_file(name)}

    async def _answer(self, request: r.Request) -> r.Reply:
        match request:
            case r.Create():
                replay = await self._create(request)
            case r.Describe():
                replay = await self._attach(request.name, request.uid)
            case r.Bind():
                replay = self.find(request.name, request.uid)
                await self._bind(replay, request.schema)
            case r.Delete():
                await self._delete(request)
                return m.Done()
            case _:
                raise InvalidRequest("that request is for the replay's own process")
        held, origin = replay.contents, replay.contents.origin
        low, high = (origin.action_low, origin.action_high) if origin else ((), ())
        return r.Description(
            held.uid, held.parameters, held.schema, low, high, held.entropy, held.extras_fixed
        )

    async def _bind(self, replay: ServedReplay, schema: Schema) -> None:
        """It may take many slices. A repeated request joins it, or would never hear its error."""
        if (key := (replay, schema)) not in self._bindings:
            self._bindings[key] = asyncio.gather(replay.bind(schema), return_exceptions=True)
            self._bindings[key].add_done_callback(lambda _: self._bindings.pop(key))
        [error] = await asyncio.shield(self._bindings[key])
        if error:
            raise error

    async def _attach(self, name: str, uid: str | None) -> ServedReplay:
        """A file that was copied in since the start is restored now."""
        self._sort_out_failures()
        path = self._path(check_name(name))
        is_new = name not in self._replays and name not in self._unusable
        if path and is_new and self._has_file(name):
            self._restore(path)
        replay = self.find(name, uid)
        await replay.ready()
        return replay

    async def _create(self, request: r.Create) -> ServedReplay:
        name, parameters = check_name(request.name), request.parameters
        while name in self._replays and (deletion := self._replays[name].deletion):
            await asyncio.wait([deletion])
        self._sort_out_failures()
        if name in self._replays or self._has_file(name):
            replay = await self._attach(name, None)
            if not request.exist_ok:
                raise InvalidRequest(
                    f"{replay} exists already; pass exist_ok=True, attach with client.replay(), "
                    "or delete it"
                )
            for key, ours in asdict(replay.contents.parameters).items():
                if (theirs := getattr(parameters, key)) != ours:
                    raise InvalidRequest(
                        f"{replay} exists with {key}={ours}, not {theirs}; use the same "
                        "parameters or another name, or delete it"
                    )
            return replay
        if len(self._replays) >= MAX_REPLAYS:
            raise OutOfCapacity(f"a server holds at most {MAX_REPLAYS} replays; delete one")
        entropy = secrets.randbits(63) if parameters.seed is None else parameters.seed
        return self._serve(name, Contents(secrets.token_hex(8), parameters, entropy), saved=False)

    async def _delete(self, request: r.Delete) -> None:
        """One that has gone already is no error."""
        replay = self._replays.get(request.name)
        if not replay or replay.contents.uid != request.uid or replay.failure:
            return
        if replay.pools:
            numbers = ", ".join(map(str, sorted(replay.pools)))
            raise CallOrderError(
                f"{replay} is still fed by open pools ({numbers} in `envserver status`); close "
                "them first"
            )
        replay.deletion = replay.deletion or asyncio.create_task(self._forget(replay))
        await asyncio.shield(replay.deletion)

    async def _forget(self, replay: ServedReplay) -> None:
        try:
            await replay.delete()
        finally:
            del self._replays[replay.name]


async def _within_a_slice(work: Coroutine[Any, Any, _Result]) -> _Result | m.Later:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(r.SLICE_SECONDS):
            return await work
    return m.Later()
