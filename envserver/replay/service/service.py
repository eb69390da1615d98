"""Answers clients' requests on one replay. Nothing that a client sends is trusted."""

import contextlib
import hashlib
import itertools
import os
import socket
import time
from pathlib import Path

from msgspec.structs import astuple

from envserver._native.replay import Outdated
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
from envserver.replay import wire
from envserver.replay.layout import LOCK_SECONDS, OpenStore, StoreLayout
from envserver.replay.service.loading import restore
from envserver.replay.service.saver import Saver
from envserver.replay.stats import ReplayStats

_Answer = tuple[r.Reply | None, list[memoryview]]  # None: the segment's descriptor.


class ReplayService:
    """The main thread calls `hold`, before anything else, and `finish`. Any thread may `serve`."""

    def __init__(self) -> None:
        self._store: OpenStore | None = None  # It has one once it has a schema.
        self._segment: list[int] = []  # Then also a descriptor, which local clients may map.
        self._saver: Saver | None = None
        self._memory = wire.ReplyMemory(r.SLICE_SECONDS)

    def hold(self, hold: m.Hold, lifeline: socket.socket) -> None:
        self._name, contents, store = hold.name, hold.contents, self._store
        if contents.schema:
            with open(socket.recv_fds(lifeline, 1, 1)[1][0], "rb") as segment:
                if not store or store.layout.schema != contents.schema:
                    layout = StoreLayout(contents.schema, contents.parameters)
                    store = OpenStore(segment.fileno(), layout, contents, LOCK_SECONDS)
                    _make_ready(store, hold)
                if not self._segment:
                    access = os.O_RDWR if hold.shares_lock else os.O_RDONLY
                    self._segment = [os.open(f"/proc/self/fd/{segment.fileno()}", access)]
            store.bounded = bool(contents.origin and contents.origin.action_low)
        if self._saver:
            self._saver.held = contents, store
        elif hold.path:
            self._saver = Saver(Path(hold.path), hold.save_interval, (contents, store))
        self._store, self._origin = store, contents.origin

    def finish(self) -> None:
        """Take no more changes, and save."""
        assert self._saver
        try:
            if self._store:
                self._store.seal()
        except TimeoutError:
            raise self._locked() from None
        self._saver.start().result()

    def serve(self, descriptor: int) -> None:
        """One client's stream, to its end. While idle, it keeps nothing of its last reply."""
        with socket.socket(fileno=descriptor) as stream, contextlib.suppress(OSError):
            room = wire.offer_room(stream)
            while True:
                self._send(stream, *self._answer(*wire.receive(stream, room)))

    def _send(self, stream: socket.socket, reply: r.Reply | None, arrays: list[memoryview]) -> None:
        if reply is None:
            socket.send_fds(stream, [b"m"], self._segment, socket.MSG_NOSIGNAL)
        elif arrays and arrays[0].nbytes > wire.SMALL_BYTES:
            # Others may be waiting for this memory. A client that is cut off asks again.
            stream.settimeout(LOCK_SECONDS)
            wire.send(stream, m.encode(reply), arrays)
            stream.settimeout(None)
        else:
            wire.send(stream, m.encode(reply), arrays)

    def _answer(self, header: bytes, payload: memoryview) -> _Answer:
        try:
            return self._carry_out(r.decode_request(header), payload)
        except Outdated:
            return r.Outdated(), []
        except (wire.MemoryBusy, BlockingIOError):
            return m.Later(), []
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

    def _carry_out(self, request: r.Request, payload: memoryview) -> _Answer:
        store = self._store
        match request:
            case r.Draw() if store:
                return self._draw(store, request)
            case r.Update() if store:
                half = len(payload) // 2
                return r.Counted(store.update(payload[:half], payload[half:])), []
            case r.Add() if store:
                return _add(store, request, payload), []
            case r.Update() | r.Add():
                raise InvalidRequest(f"replay {self._name!r} has had no rows yet")
            case r.Count() | r.Draw():
                return r.Counted(store.stats().size if store else 0), []
            case r.Save():
                if not self._saver:
                    raise InvalidRequest(
                        "this server has no state directory to save in; use connect(state_dir=...)"
                    )
                return m.Done() if self._saver.is_saved(request.token) else m.Later(), []
            case r.ReadTable():
                return self._read_table(request)
            case r.Map():
                return None, []
        raise InvalidRequest("that request is for the coordinator")

    def _draw(self, store: OpenStore, request: r.Draw) -> _Answer:
        layout = store.layout
        if request.extras_bytes != layout.extras.bytes:
            return r.Outdated(), []
        wanted = request.count, request.length, request.future
        r.check_sample(*wanted, layout.sample(*wanted, False).size)
        sample = layout.sample(*wanted, request.positions)
        out = self._memory.take(sample.size)
        if store.draw(sample, request.min_size, request.again, out):
            return m.Done(), [out]
        return r.Counted(store.stats().size), []

    def _read_table(self, request: r.ReadTable) -> _Answer:
        origin = self._origin
        tables = origin.tables if origin else {}
        if request.table not in tables:
            remedy = "" if origin else "A replay takes its tables from the first pool to feed it."
            raise text.unknown("table", request.table, tables, remedy)
        table = memoryview(tables[request.table])
        return r.Counted(len(table)), [table[request.offset :][: r.PART_BYTES]]


def _add(store: OpenStore, request: r.Add, payload: memoryview) -> r.Reply:
    layout = store.layout
    if (store.bounded and not request.bounded) or request.extras_bytes != layout.extras.bytes:
        return r.Outdated()
    sizes = (request.count * column.bytes for column in layout.columns)
    starts = list(itertools.accumulate(sizes, initial=0))
    arrays = [payload[start:stop] for start, stop in itertools.pairwise(starts)]
    errors = payload[starts[-1] :]
    store.add(request.count, layout.columns, arrays, 0, errors, request.sender, request.token)
    return m.Done()


def _make_ready(store: OpenStore, hold: m.Hold) -> None:
    if store.ready:
        store.keep(0, 0)  # The last process may have died in a save.
        store.reformat()
    elif hold.path and hold.restore:
        restore(Path(hold.path), store, hold.renumber)
    else:
        # Far from any other replay's, so that their ids are refused here; and exact as a float64.
        hashed = int.from_bytes(hashlib.sha256(b"%d" % hold.contents.entropy).digest()) % 2**50
        store.begin(astuple(ReplayStats(first_id=time.time_ns() if hold.renumber else hashed)), [])
        store.finish()
