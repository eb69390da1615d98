"""Answers clients' requests on one replay. Nothing that a client sends is trusted."""

import itertools
from pathlib import Path
from typing import NamedTuple

from envserver._native.replay import Outdated, Store
from envserver.protocol import messages as m
from envserver.protocol import replay_messages as r
from envserver.protocol import text
from envserver.protocol.errors import (
    EnvServerError,
    InvalidRequest,
    OutOfCapacity,
    ServerUnavailable,
    StepTimeout,
)
from envserver.protocol.replay_spec import Contents
from envserver.replay.layout import LOCK_SECONDS, StoreLayout
from envserver.replay.service.replies import ReplyMemory
from envserver.replay.service.saver import Saver
from envserver.replay.stats import ReplayStats

_Answer = tuple[r.Reply, list[memoryview]]


class Storage(NamedTuple):
    """What a replay has once it has a schema."""

    store: Store
    layout: StoreLayout


class ReplayService:
    """Any thread may call it."""

    def __init__(self, hold: m.Hold, storage: Storage | None) -> None:
        self._name = hold.name
        self._memory = ReplyMemory(r.SLICE_SECONDS)
        self.hold(hold.contents, storage)
        self._saver = (
            Saver(Path(hold.path), hold.save_interval, self._to_save) if hold.path else None
        )

    def hold(self, contents: Contents, storage: Storage | None) -> None:
        self._held = contents, storage

    def finish(self) -> None:
        """Take no more changes, and save."""
        assert self._saver
        if storage := self._held[1]:
            try:
                storage.store.seal()
            except TimeoutError:
                raise self._locked() from None
        self._saver.save()

    def answer(self, request: r.Request, payload: memoryview) -> _Answer:
        try:
            return self._answer(request, payload)
        except Outdated:
            return r.Outdated(), []
        except EnvServerError as error:
            failure = error
        except ValueError as error:
            failure = InvalidRequest(str(error))
        except MemoryError:
            failure = OutOfCapacity("the server has too little memory left; ask for fewer rows")
        except BrokenPipeError:
            failure = ServerUnavailable("the server is stopping, and takes no more changes")
        except TimeoutError:
            failure = self._locked()
        return m.Failure.of(failure), []

    def _locked(self) -> EnvServerError:
        return StepTimeout(
            f"a worker has kept replay {self._name!r} locked for {LOCK_SECONDS:g} s; is it "
            "suspended?"
        )

    def _to_save(self) -> tuple[Contents, Store | None]:
        contents, storage = self._held
        return contents, storage.store if storage else None

    def _answer(self, request: r.Request, payload: memoryview) -> _Answer:
        match request:
            case r.Draw():
                return self._draw(request)
            case r.Update():
                half = len(payload) // 2
                return r.Counted(self._storage().store.update(payload[:half], payload[half:])), []
            case r.Add():
                return self._add(request, payload), []
            case r.Count():
                return self._count(), []
            case r.Save():
                if not self._saver:
                    raise InvalidRequest(
                        "this server has no state directory to save in; use connect(state_dir=...)"
                    )
                return m.Done() if self._saver.is_saved(request.token) else m.Later(), []
            case r.ReadTable():
                return self._read_table(request)
        raise InvalidRequest("that request is for the coordinator")

    def _storage(self) -> Storage:
        if not (storage := self._held[1]):
            raise InvalidRequest(f"replay {self._name!r} has had no rows yet")
        return storage

    def _count(self) -> r.Counted:
        storage = self._held[1]
        return r.Counted(ReplayStats(*storage.store.counts()).size if storage else 0)

    def _add(self, request: r.Add, payload: memoryview) -> r.Reply:
        store, layout = self._storage()
        if (store.bounded and not request.bounded) or request.extras_bytes != layout.extras.bytes:
            return r.Outdated()
        sizes = (request.count * column.bytes for column in layout.columns)
        starts = list(itertools.accumulate(sizes, initial=0))
        arrays = [payload[start:stop] for start, stop in itertools.pairwise(starts)]
        errors = payload[starts[-1] :]
        store.add(request.count, layout.columns, arrays, 0, errors, request.sender, request.token)
        return m.Done()

    def _draw(self, request: r.Draw) -> _Answer:
        if not (storage := self._held[1]):
            return r.Counted(0), []
        store, layout = storage
        if request.extras_bytes != layout.extras.bytes:
            return r.Outdated(), []
        wanted = request.count, request.length, request.future
        r.check_sample(*wanted, layout.sample(*wanted, False).size)
        sample = layout.sample(*wanted, request.positions)
        if (out := self._memory.take(sample.size)) is None:
            return m.Later(), []
        if store.draw(sample, request.min_size, request.again, out):
            return m.Done(), [out]
        return self._count(), []

    def _read_table(self, request: r.ReadTable) -> _Answer:
        origin = self._held[0].origin
        tables = origin.tables if origin else {}
        if request.table not in tables:
            remedy = "" if origin else "A replay takes its tables from the first pool to feed it."
            raise text.unknown("table", request.table, tables, remedy)
        table = memoryview(tables[request.table])
        return r.Counted(len(table)), [table[request.offset :][: r.PART_BYTES]]
