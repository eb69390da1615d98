"""Replay: a named store of steps on a server, sampled by priority."""

import contextlib
import math
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from numbers import Real
from typing import Any, NoReturn, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from envserver._native.replay import Outdated
from envserver.gpu.cuda import Device, is_on_device, to_host
from envserver.gpu.transfer import Upload
from envserver.pool import arguments
from envserver.pool.transport import Backend, Frame
from envserver.protocol import messages as m
from envserver.protocol import replay_messages as r
from envserver.protocol import replay_spec as spec
from envserver.protocol.arrays import read_table
from envserver.protocol.errors import (
    CallOrderError,
    EnvServerError,
    InvalidRequest,
    ServerUnavailable,
    WorkerCrashed,
)
from envserver.protocol.spec import Space
from envserver.replay.client import adding
from envserver.replay.client.calls import Caller
from envserver.replay.client.mapping import Mapping
from envserver.replay.client.samples import Buffers, Bytes, Sample, Sequences, to_device, unpack
from envserver.replay.layout import SampleLayout

_FIRST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.001, 0.05
_ID = np.dtype(np.int64)
_NO_ERRORS = np.empty(0)

# What the store raises in this process. Nothing has changed, and the replay's process, asked the
# same, says what is wrong.
_REFUSALS = (Outdated, ValueError, OSError, MemoryError)


class NotEnoughRows(CallOrderError, TimeoutError):
    """A sample found the replay empty, or its timeout ran out short of `min_size`."""


class Replay:
    """`Client.create_replay` and `Client.replay` make one. Any thread may use it."""

    def __init__(self, caller: Caller, request: r.Create | r.Describe) -> None:
        self.name = request.name
        self._caller = caller
        self._mapping: Mapping | None = None  # It has one once the replay has a schema.
        self._buffers = Buffers()
        description = self._describe(request)
        self.uid = description.uid
        self.parameters = description.parameters
        self.capacity = self.parameters.capacity

    @property
    def backend(self) -> Backend:
        """For envserver's own use: its server."""
        return self._caller.backend

    @property
    def fixed_extras(self) -> Space | None:
        """For envserver's own use: its extras, if they were fixed when this last looked."""
        known = self._mapping
        return known.layout.schema.extras if known and known.description.extras_fixed else None

    def fix_extras(self, extras: Space) -> Space:
        """For envserver's own use: its extras, which are these unless others came first."""
        assert self._mapping
        schema = replace(self._mapping.layout.schema, extras=extras)
        self._describe(r.Bind(self.name, self.uid, schema))
        return self._mapping.layout.schema.extras

    def refresh(self) -> r.Description:
        """For envserver's own use: learn what its schema has become."""
        return self._describe(r.Describe(self.name, self.uid))

    def __repr__(self) -> str:
        return f"<Replay {self.name!r} of up to {self.capacity:,} rows>"

    def __len__(self) -> int:
        return m.expect(self._caller.call(r.Count(self.name, self.uid))[0], r.Counted).count

    def __bool__(self) -> bool:
        """True even when empty, so that `if replay:` asks whether there is one."""
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a replay cannot be copied or pickled; attach with client.replay(name)")

    def sample(
        self,
        k: int,
        min_size: int | None = None,
        timeout: float | None = None,
        *,
        future: bool = False,
        device: Any = None,
        stream: Any = None,
    ) -> Sample:
        """Draw `k` rows by priority, with replacement.

        Given `min_size` or `timeout`, it waits for that many rows (one by default) for that long
        (for ever by default). Given neither, an empty replay raises NotEnoughRows at once.
        With `future`, each row also has an observation from later in its episode. With `device`,
        the arrays are there; `stream` is the only one that will read them, and without it any may.
        """
        cuda = _find_device(device)
        return cast(Sample, self._sample(k, 0, bool(future), cuda, stream, min_size, timeout))

    def sample_sequences(
        self,
        k: int,
        length: int,
        min_size: int | None = None,
        timeout: float | None = None,
        *,
        device: Any = None,
        stream: Any = None,
    ) -> Sequences:
        """Draw `k` runs of up to `length` steps, each by the priority of its first row.

        The other arguments are as in `sample`.
        """
        steps, cuda = _length(length), _find_device(device)
        return cast(Sequences, self._sample(k, steps, False, cuda, stream, min_size, timeout))

    def prefetch(
        self,
        k: int,
        length: int | None = None,
        *,
        min_size: int | None = None,
        timeout: float | None = None,
        future: bool = False,
        device: Any = None,
        stream: Any = None,
    ) -> Iterator[Any]:
        """Samples without end, or with `length` sequences. A thread draws each while the one
        before it is in use. Only the first waits for `min_size`."""
        if future and length is not None:
            raise InvalidRequest("future=True is for rows; leave it out, or leave out length")
        steps, cuda = 0 if length is None else _length(length), _find_device(device)
        draw = partial(self._sample, k, steps, bool(future), cuda, stream)
        return _prefetched(partial(draw, min_size, timeout), draw, cuda)

    def update(self, ids: Any, errors: Any) -> int:
        """Set rows' priorities from their errors. Returns how many had been overwritten."""
        store = self._mapping.store() if self._mapping else None
        if store and store.writable and _are_plain(ids, errors):
            try:
                return store.update(ids, errors.astype(np.float64, "C", copy=False))
            except _REFUSALS:
                pass
        which = arguments.numeric_array("ids", ids)
        errors = to_host(errors, "errors") if is_on_device(errors) else errors
        if which.ndim != 1 or (which.size and which.dtype.kind not in "iu"):
            raise InvalidRequest(
                f"ids must be a sample's `ids`, as integers, not {which.dtype} of shape "
                f"{which.shape}"
            )
        values = adding.finite_errors(errors, which.shape, "id")
        which = np.ascontiguousarray(which, np.int64)
        if store and store.writable:
            with contextlib.suppress(*_REFUSALS):
                return store.update(which, values)
        request, dropped, part = r.Update(self.name, self.uid), 0, r.PART_BYTES // 16
        for first in range(0, len(which), part):
            frames = which[first : first + part].data, values[first : first + part].data
            dropped += m.expect(self._caller.call(request, *frames)[0], r.Counted).count
        return dropped

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        discount: Any,
        next_mask: Any = None,
        errors: Any = None,
        *,
        player: Any = None,
        extras: Any = None,
    ) -> None:
        """Store rows as they are, with no n-step folding: a batch, or one alone.

        With `errors` they get those priorities; otherwise the highest now stored.
        """
        axis = adding.rows_axis(reward)
        values = _NO_ERRORS if errors is None else adding.finite_errors(errors, axis, "row")
        if axis == (0,):
            return
        given = adding.Transitions(
            obs, action, reward, next_obs, discount, next_mask, player, extras, axis
        )
        if not self.fixed_extras and not (told := self.refresh()).extras_fixed:
            self._describe(r.Bind(self.name, self.uid, adding.offer_schema(given, told)))
        while not self._add(given, values):
            self.refresh()

    def get(self, name: str) -> list[NDArray[Any]]:
        """A table of the env that feeds it, such as "graphs", as a list of arrays."""
        data, size = bytearray(), 1
        while len(data) < size:
            reply, frames = self._caller.call(r.ReadTable(self.name, self.uid, name, len(data)))
            size = m.expect(reply, r.Counted).count
            data += frames[0]
        return read_table(data)

    def save(self) -> None:
        """Write it to the server's state directory, and wait until it is on the disk."""
        self._caller.call(r.Save(self.name, self.uid, secrets.token_hex(8)))

    def delete(self) -> None:
        """Free it and remove its file, for every client. Refused while a pool feeds it."""
        self._caller.call(r.Delete(self.name, self.uid))

    def len(self) -> int:
        """The rows that it holds now; the same as `len(replay)`."""
        return self.__len__()

    def _describe(self, request: r.Create | r.Describe | r.Bind) -> r.Description:
        told = m.expect(self._caller.call(request)[0], r.Description)
        if (known := self._mapping) and known.layout.schema == told.schema:
            known.description = told
        elif told.schema:
            self._mapping = Mapping(self._caller, self.name, told)
        return told

    def _add(self, given: adding.Transitions, errors: NDArray[np.float64]) -> bool:
        """False, with nothing stored, if the description is out of date."""
        mapping = self._mapping
        assert mapping
        told, layout = mapping.description, mapping.layout
        arrays = adding.arrays_of(given, layout.schema, told)
        total, part = math.prod(given.axis), r.PART_BYTES // (layout.added_bytes + 8) + 1
        for first in range(0, total, part):
            these = arrays if total <= part else [each[first : first + part] for each in arrays]
            count, theirs = min(part, total - first), errors[first : first + part]
            bounded = bool(told.action_low or first)
            try:
                if (store := mapping.store()) and store.writable and (bounded or not store.bounded):
                    try:
                        store.add(count, layout.columns, these, 0, theirs, 0, 0)
                        continue
                    except _REFUSALS:
                        pass
                receipt = adding.next_receipt()
                request = r.Add(self.name, self.uid, count, layout.extras.bytes, bounded, *receipt)
                reply = self._caller.call(request, *[each.data for each in these], theirs.data)[0]
            except EnvServerError as error:
                account = f"Of the {total:,} rows given to add(), the first {first:,} are stored"
                if isinstance(error, WorkerCrashed | ServerUnavailable):
                    account += f", and the next {count:,} may or may not be"
                raise type(error)(f"{error}\n{account}.") from None
            if isinstance(reply, r.Outdated):
                return False
        return True

    def _sample(
        self,
        k: int,
        length: int,
        future: bool,
        device: Device | None,
        stream: Any,
        min_size: int | None = None,
        timeout: float | None = None,
    ) -> Any:
        k = arguments.whole("k", k, 1, r.MAX_SAMPLE_ROWS)
        least = 1 if min_size is None else arguments.whole("min_size", min_size, 0)
        if least > self.capacity:
            raise InvalidRequest(
                f"min_size={least:,} can never be reached: replay {self.name!r} holds "
                f"{self.capacity:,} rows at most"
            )
        patient = min_size is not None if timeout is None else timeout != 0
        deadline = time.monotonic() + (arguments.seconds("timeout", timeout) if patient else 0)
        request = r.Draw(self.name, self.uid, k, least, length, future)
        nap = _FIRST_NAP_SECONDS
        while True:
            upload = Upload(device, stream) if device else None
            drawn = self._draw(request, upload.take if upload else self._buffers.take)
            if not isinstance(drawn, r.Counted):
                return to_device(unpack(*drawn), upload) if upload else unpack(*drawn)
            if (left := deadline - time.monotonic()) <= 0:
                raise _too_few(request, drawn.count)
            time.sleep(min(nap, left))
            nap = min(2 * nap, _LONGEST_NAP_SECONDS)

    def _draw(
        self, request: r.Draw, take: Callable[[int], Bytes]
    ) -> tuple[Bytes, SampleLayout] | r.Counted:
        """With as little copying as the server's place allows."""
        if not self._mapping and len(self):
            self.refresh()
        if not (mapping := self._mapping):
            return r.Counted(0)
        layout, wanted = mapping.layout, (request.count, request.length, request.future)
        sample = layout.sample(*wanted, False)
        r.check_sample(*wanted, sample.size)
        if (store := mapping.store()) and store.writable:
            try:
                if store.draw(sample, request.min_size, False, out := take(sample.size)):
                    return out, sample
            except _REFUSALS:
                pass
        positions = store is not None and not store.writable and not request.again
        request = replace(request, extras_bytes=layout.extras.bytes, positions=positions)
        reply, frames = self._caller.call(request)
        if isinstance(reply, r.Counted):
            return reply
        if isinstance(reply, r.Outdated):
            self.refresh()
            return self._draw(request, take)
        if not (store and positions):
            return _own_bytes(frames[0]), sample
        with contextlib.suppress(Outdated):
            if mapping.store() is store:  # So the positions are from the process that gave it.
                out = take(sample.size)
                store.expand(layout.sample(*wanted, True), frames[0], sample, out)
                return out, sample
        return self._draw(replace(request, again=True), take)


def _find_device(device: Any) -> Device | None:
    """From a name or a torch.device."""
    return None if device is None or str(device) == "cpu" else Device(str(device))


def _prefetched(
    draw_first: Callable[[], Any], draw: Callable[[], Any], device: Device | None
) -> Iterator[Any]:
    """Only the first may wait for rows, and on the caller's thread, where Ctrl-C ends it."""
    sample = draw_first()
    with ThreadPoolExecutor(1, "envserver-prefetch", device.use if device else None) as thread:
        while True:
            coming = thread.submit(draw)
            yield sample
            sample = coming.result()


def _are_plain(ids: Any, errors: Any) -> bool:
    """Whether they are as a learner usually has them, so that the store can check the rest."""
    return (
        type(ids) is type(errors) is np.ndarray
        and ids.shape == errors.shape == (ids.size,)
        and (ids.dtype, errors.dtype.kind) == (_ID, "f")
    )


def _length(length: int) -> int:
    return arguments.whole("length", length, 1, r.MAX_SAMPLE_ROWS)


def _too_few(request: r.Draw, count: int) -> NotEnoughRows:
    if count >= max(request.min_size, 1) and request.length:
        return NotEnoughRows(
            f"replay {request.name!r} has {count:,} rows, but none that a sequence can start from; "
            "feed it from a pool, since rows given to add() belong to no episode"
        )
    return NotEnoughRows(
        f"replay {request.name!r} has {count:,} rows, and this sample needs "
        f"{max(request.min_size, 1):,}; feed it, or wait for it with sample(k, min_size=..., "
        "timeout=None)"
    )


def _own_bytes(frame: Frame) -> Bytes:
    raw = np.frombuffer(frame, np.uint64)
    return (raw if raw.flags.writeable and raw.flags.aligned else raw.copy()).view(np.uint8)


def check_parameters(
    capacity: Any, n_step: Any, seed: Any, max_error: Any, frame_stack: Any, **numbers: Any
) -> spec.Parameters:
    """`numbers` are gamma, alpha, beta, beta_increment and epsilon."""
    if frame_stack is not None:
        frame_stack = arguments.whole("frame_stack", frame_stack, 1, spec.MAX_FRAME_STACK)
    return spec.Parameters(
        frame_stack=frame_stack,
        capacity=arguments.whole("capacity", capacity, 1, spec.MAX_CAPACITY),
        n_step=arguments.whole("n_step", n_step, 1, spec.MAX_N_STEP),
        seed=None if seed is None else arguments.whole("seed", seed, 0, 2**64 - 1),
        max_error=None if max_error in (None, math.inf) else _number("max_error", max_error),
        **{name: _number(name, value) for name, value in numbers.items()},
    )


def _number(name: str, value: Any) -> float:
    positive = name in ("epsilon", "max_error")
    least, most = (5e-324, 1e308) if positive else (0, spec.MAX_ALPHA if name == "alpha" else 1)
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        wanted = "a finite number above 0" if positive else f"a number from 0 to {most:g}"
        raise InvalidRequest(f"{name} must be {wanted}, not {value!r:.60}")
    return float(value)
