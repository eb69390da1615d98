"""Replay: a named store of n-step transitions on a server, sampled by priority."""

import math
import secrets
import time
from numbers import Real
from typing import Any, NoReturn

import msgspec
import numpy as np
from numpy.typing import NDArray

from envserver.pool import arguments, spaces
from envserver.pool.transport import Backend, Frame
from envserver.protocol import messages as m
from envserver.protocol import replay_messages as r
from envserver.protocol.arrays import read_table
from envserver.protocol.errors import (
    CallOrderError,
    EnvServerError,
    InvalidRequest,
    ServerUnavailable,
    WorkerCrashed,
)
from envserver.protocol.replay_spec import MAX_ALPHA, MAX_CAPACITY, MAX_N_STEP, Parameters
from envserver.replay.client import rows as replay_rows
from envserver.replay.client.calls import Caller
from envserver.replay.rows import RowLayout

_FIRST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.001, 0.05


class NotEnoughRows(CallOrderError, TimeoutError):
    """A sample found the replay empty, or its timeout ran out short of `min_size`."""


class Sample(msgspec.Struct, eq=False):
    """Rows drawn from a replay, in arrays that are the caller's. What does not apply is None."""

    obs: Any
    action: NDArray[Any]
    reward: NDArray[np.float32]
    """The discounted sum over the row's steps."""
    next_obs: Any
    discount: NDArray[np.float32]
    """gamma ** k for the k steps taken; 0 after termination."""
    next_mask: Any
    """All true where `discount` is 0."""
    player: Any
    """The seat that acted, whose views and rewards these are."""
    weights: NDArray[np.float32]
    ids: NDArray[np.int64]


class Replay:
    """`Client.create_replay` and `Client.replay` make one. Any thread may use it."""

    def __init__(self, caller: Caller, request: r.Create | r.Describe) -> None:
        self.name = request.name
        self._caller = caller
        self._layout: RowLayout | None = None
        self._describe(request)
        self.uid = self._description.uid
        self.parameters = self._description.parameters
        self.capacity = self.parameters.capacity

    @property
    def backend(self) -> Backend:
        """For envserver's own use: its server."""
        return self._caller.backend

    def __repr__(self) -> str:
        return f"<Replay {self.name!r} of up to {self.capacity:,} rows>"

    def __len__(self) -> int:
        return m.expect(self._caller.call(r.Count(self.name, self.uid))[0], r.Counted).count

    def __bool__(self) -> bool:
        """True even when empty, so that `if replay:` asks whether there is one."""
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a replay cannot be copied or pickled; attach with client.replay(name)")

    def sample(self, k: int, min_size: int | None = None, timeout: float | None = None) -> Sample:
        """Draw `k` rows by priority, with replacement.

        Given `min_size` or `timeout`, it waits for that many rows (one by default) for that long
        (for ever by default). Given neither, an empty replay raises NotEnoughRows at once.
        """
        k = arguments.whole("k", k, 1, r.MAX_SAMPLE_ROWS)
        least = 1 if min_size is None else arguments.whole("min_size", min_size, 0)
        if least > self.capacity:
            raise InvalidRequest(
                f"min_size={least:,} can never be reached: replay {self.name!r} holds "
                f"{self.capacity:,} rows at most"
            )
        patient = min_size is not None if timeout is None else timeout != 0
        deadline = time.monotonic() + (arguments.seconds("timeout", timeout) if patient else 0)
        request, nap = r.Draw(self.name, self.uid, k, least), _FIRST_NAP_SECONDS
        while True:
            reply, frames = self._caller.call(request)
            if not isinstance(reply, r.Counted):
                return self._unpack(frames[0], k)
            if (left := deadline - time.monotonic()) <= 0:
                raise NotEnoughRows(
                    f"replay {self.name!r} has {reply.count:,} rows, and this sample needs "
                    f"{max(least, 1):,}; feed it, or wait for it with sample(k, min_size=..., "
                    "timeout=None)"
                )
            time.sleep(min(nap, left))
            nap = min(2 * nap, _LONGEST_NAP_SECONDS)

    def update(self, ids: Any, errors: Any) -> int:
        """Set rows' priorities from their errors. Returns how many had been overwritten."""
        which = arguments.numeric_array("ids", ids)
        if which.ndim != 1 or (which.size and which.dtype.kind not in "iu"):
            raise InvalidRequest(
                f"ids must be a sample's `ids`, as integers, not {which.dtype} of shape "
                f"{which.shape}"
            )
        values = replay_rows.finite_errors(errors, which.shape, "id")
        which = np.ascontiguousarray(which, np.int64)
        request, dropped, part = r.Update(self.name, self.uid), 0, r.PART_BYTES // 16
        for first in range(0, len(which), part):
            frames = (_frame(each[first : first + part]) for each in (which, values))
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
    ) -> None:
        """Store rows as they are, with no n-step folding: a batch, or one alone.

        With `errors` they get those priorities; otherwise the highest now stored.
        """
        given = replay_rows.Transitions(obs, action, reward, next_obs, discount, next_mask, player)
        axis = replay_rows.rows_axis(reward)
        values = np.empty(0) if errors is None else replay_rows.finite_errors(errors, axis, "row")
        if axis == (0,):
            return
        if not self._layout:
            self._describe(r.Describe(self.name, self.uid))
        if not self._layout:
            schema = replay_rows.infer_schema(given)
            replay_rows.pack(given, RowLayout(schema), (), ())  # Refused rows must bind nothing.
            self._describe(r.Bind(self.name, self.uid, schema))
        while not self._store(given, values):
            self._describe(r.Describe(self.name, self.uid))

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

    def _describe(self, request: r.Create | r.Describe | r.Bind) -> None:
        self._description = m.expect(self._caller.call(request)[0], r.Description)
        if schema := self._description.schema:
            self._layout = RowLayout(schema)

    def _store(self, given: replay_rows.Transitions, errors: NDArray[np.float64]) -> bool:
        """False, with nothing stored, if the description is out of date."""
        assert self._layout
        low, high = self._description.action_low, self._description.action_high
        rows = replay_rows.pack(given, self._layout, low, high)
        part = r.PART_BYTES // (self._layout.row_bytes + 8) + 1
        for first in range(0, len(rows), part):
            these, theirs = rows[first : first + part], errors[first : first + part]
            request = r.Add(self.name, self.uid, len(theirs), bounded=bool(low or first))
            try:
                reply = self._caller.call(request, _frame(these), _frame(theirs))[0]
            except EnvServerError as error:
                doubtful = len(these) if isinstance(error, WorkerCrashed | ServerUnavailable) else 0
                account = (
                    f"Of the {len(rows):,} rows given to add(), the first {first:,} are stored"
                )
                if doubtful:
                    account += f", and the next {doubtful:,} may or may not be"
                raise type(error)(f"{error}\n{account}.") from None
            if isinstance(reply, r.Outdated):
                return False
        return True

    def _unpack(self, frame: Frame, count: int) -> Sample:
        if not self._layout:
            self._describe(r.Describe(self.name, self.uid))
        layout = self._layout
        assert layout
        raw = np.frombuffer(frame, np.uint64)
        if not (raw.flags.writeable and raw.flags.aligned):
            raw = raw.copy()
        (ids, weights, *starts), _ = layout.sample_starts(count)
        arrays: list[Any] = [
            np.ndarray((count, *field.shape), field.dtype, raw, start)
            for field, start in zip(layout.fields, starts, strict=True)
        ]
        schema, leaves, mask = layout.schema, layout.leaves, None
        if schema.mask_size:
            mask = np.unpackbits(arrays.pop(), 1, schema.mask_size, "little").view(bool)
        player = arrays.pop() if schema.has_player else None
        return Sample(
            obs=spaces.assemble(schema.observation, tuple(arrays[:leaves])),
            action=arrays[leaves],
            reward=arrays[-2],
            next_obs=spaces.assemble(schema.observation, tuple(arrays[leaves + 1 : -2])),
            discount=arrays[-1],
            next_mask=mask,
            player=player,
            weights=np.ndarray(count, np.float32, raw, weights),
            ids=np.ndarray(count, np.int64, raw, ids),
        )


def check_parameters(
    capacity: Any, n_step: Any, seed: Any, max_error: Any, **numbers: Any
) -> Parameters:
    """`numbers` are gamma, alpha, beta, beta_increment and epsilon."""
    return Parameters(
        capacity=arguments.whole("capacity", capacity, 1, MAX_CAPACITY),
        n_step=arguments.whole("n_step", n_step, 1, MAX_N_STEP),
        seed=None if seed is None else arguments.whole("seed", seed, 0, 2**64 - 1),
        max_error=None if max_error in (None, math.inf) else _number("max_error", max_error),
        **{name: _number(name, value) for name, value in numbers.items()},
    )


def _number(name: str, value: Any) -> float:
    positive = name in ("epsilon", "max_error")
    least, most = (5e-324, 1e308) if positive else (0, MAX_ALPHA if name == "alpha" else 1)
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        wanted = "a finite number above 0" if positive else f"a number from 0 to {most:g}"
        raise InvalidRequest(f"{name} must be {wanted}, not {value!r:.60}")
    return float(value)


def _frame(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
