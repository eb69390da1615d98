"""Answers clients' requests on one replay. Nothing that a client sends is trusted."""

import concurrent.futures
import threading
from pathlib import Path

from envserver._native.replay import Store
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
from envserver.replay import files
from envserver.replay.rows import RowLayout
from envserver.replay.service.tally import Tally

LOCK_SECONDS = 5.0

_REMEMBERED_SAVES = 256

_Answer = tuple[r.Reply, list[memoryview]]


class Desk:
    """Any thread may call it."""

    def __init__(self, name: str, path: Path | None, contents: Contents) -> None:
        self._name = name
        self._path = path
        self._held: tuple[Contents, Store | None] = (contents, None)
        self._layout: RowLayout | None = None
        self._changing = threading.Lock()  # So that no change is accepted after the last save.
        self._finished = False
        self._saver = concurrent.futures.ThreadPoolExecutor(1)
        self._saves: dict[str, concurrent.futures.Future[None]] = {}
        self._saves_lock = threading.Lock()

    def hold(self, contents: Contents, store: Store | None) -> None:
        self._layout = RowLayout(contents.schema) if contents.schema else None
        self._held = contents, store

    def finish(self) -> None:
        """Take no more changes, and save."""
        with self._changing:
            self._finished = True
        self._saver.submit(self._write).result()

    def answer(self, header: bytearray, payload: bytearray) -> _Answer:
        try:
            return self._answer(r.decode_request(header), memoryview(payload))
        except EnvServerError as error:
            failure = error
        except ValueError as error:
            failure = InvalidRequest(str(error))
        except MemoryError:
            failure = OutOfCapacity("the server has too little memory left; ask for fewer rows")
        except TimeoutError:
            failure = StepTimeout(
                f"a worker has kept replay {self._name!r} locked for {LOCK_SECONDS:g} s; is it "
                "suspended?"
            )
        return m.Failure.of(failure), []

    def _answer(self, request: r.Request, payload: memoryview) -> _Answer:
        contents, store = self._held
        match request:
            case r.Draw():
                return self._draw(request)
            case r.Update():
                half = len(payload) // 2
                with self._changing:
                    return r.Counted(self._writable().update(payload[:half], payload[half:])), []
            case r.Add():
                if (split := len(payload) - 8 * request.errors) < 0:
                    raise InvalidRequest("there must be an error for each row")
                if not request.bounded and contents.origin and contents.origin.action_low:
                    return r.Outdated(), []
                with self._changing:
                    self._writable().add(payload[:split], payload[split:])
                return m.Done(), []
            case r.Count():
                return r.Counted(Tally(*store.counts()).size if store else 0), []
            case r.Save():
                return self._save(request.token), []
            case r.ReadTable():
                return self._read_table(request)
        raise InvalidRequest("that request is for the coordinator")

    def _writable(self) -> Store:
        if self._finished:
            raise ServerUnavailable("the server is stopping, and takes no more changes")
        if not (store := self._held[1]):
            raise InvalidRequest(f"replay {self._name!r} has had no rows yet")
        return store

    def _draw(self, request: r.Draw) -> _Answer:
        store, layout = self._held[1], self._layout
        if not store or not layout:
            return r.Counted(0), []
        starts, size = layout.sample_starts(request.count)
        if size > r.MAX_PAYLOAD_BYTES:
            raise OutOfCapacity(
                f"{request.count:,} rows take {text.size(size)}, and a sample may take "
                f"{text.size(r.MAX_PAYLOAD_BYTES)}; ask for fewer"
            )
        out = memoryview(bytearray(size))
        if store.sample(request.count, request.min_size, out, starts):
            return m.Done(), [out]
        return r.Counted(Tally(*store.counts()).size), []

    def _read_table(self, request: r.ReadTable) -> _Answer:
        origin = self._held[0].origin
        tables = origin.tables if origin else {}
        if request.table not in tables:
            remedy = "" if origin else "A replay takes its tables from the first pool to feed it."
            raise text.unknown("table", request.table, tables, remedy)
        table = memoryview(tables[request.table])
        return r.Counted(len(table)), [table[request.offset :][: r.PART_BYTES]]

    def _save(self, token: str) -> r.Reply:
        if not self._path:
            raise InvalidRequest(
                "this server has no state directory to save in; use connect(state_dir=...)"
            )
        with self._saves_lock:
            if token not in self._saves:
                latest = next(reversed(self._saves.values()), None)
                if not latest or latest.running() or latest.done():  # One that waits will do.
                    latest = self._saver.submit(self._write)
                self._saves[token] = latest
            save = self._saves[token]
            if len(self._saves) > _REMEMBERED_SAVES:
                del self._saves[next(iter(self._saves))]
        if concurrent.futures.wait([save], r.SLICE_SECONDS).not_done:
            return m.Later()
        save.result()
        return m.Done()

    def _write(self) -> None:
        assert self._path
        try:
            files.save(self._path, *self._held)
        except OSError as error:
            raise EnvServerError(
                f"{self._path} could not be written: {error}. Any earlier save is as it was."
            ) from None
