"""Pool: stepping, and all else that a trainer can ask of its envs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.pool import arguments, seeds, snapshots, spaces
from envserver.pool.batch import Batch, LastEpisodes
from envserver.pool.python_pool import PythonPool
from envserver.protocol import text, values
from envserver.protocol.arrays import convert, read_table
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.messages import Order
from envserver.protocol.spec import Space

_NOT_HOSTED = "a PufferLib env offers its host no way to"


class Pool(PythonPool):
    """Envs leased from a server. `Client.open` makes one."""

    def __repr__(self) -> str:
        state = "closed" if self.closed else self.transport
        return f"<Pool of {self.num_envs} x {self.plan.env!r}, {state}>"

    def last_episodes(self) -> LastEpisodes:
        """Each env's latest finished episode, counting the steps that are in flight."""
        per_seat = (self.seats,) if self.seats > 1 else ()
        answer = self._perform(Order("last_episodes", ids=self._ids(None)))
        table = np.frombuffer(answer.data, [("length", "i8"), ("return", "f8", per_seat)])
        lengths, returns = table["length"].copy(), table["return"].copy()
        returns[lengths == 0] = math.nan
        return LastEpisodes(lengths > 0, returns, lengths)

    def log(self) -> dict[str, float]:
        """The mean of each field that the envs have logged since the last call."""
        totals: dict[str, list[float]] = {}
        for payload in self._perform(Order("log")).payloads:
            for name, (total, count) in values.unpack(payload).items():
                sums = totals.setdefault(name, [0.0, 0.0])
                sums[0] += total
                sums[1] += count
        return {name: total / count for name, (total, count) in totals.items() if count}

    def get(self, name: str, env_ids: Any = None) -> Any:
        """A named value, with a row per env; or a shared table, as a list of arrays."""
        spec = self.plan.spec
        if name in spec.tables:
            if env_ids is not None:
                raise InvalidRequest(f"{name!r} is shared by all envs; leave out env_ids")
            payload = self._perform(Order("table", name, self._ids([0]))).payloads[0]
            return read_table(payload)
        space, ids = self._value_space(name), self._ids(env_ids)
        data = self._perform(Order("get", name, ids)).data
        return np.frombuffer(data, space.dtype).reshape(len(ids) // 8, *space.shape).copy()

    def put(self, name: str, value: Any, env_ids: Any = None) -> None:
        """Set a named value: one for all of the envs, or a row for each."""
        if name in self.plan.spec.tables:
            raise InvalidRequest(f"{name!r} is read-only; it is set by open()'s options")
        space, ids = self._value_space(name), self._ids(env_ids)
        data = _fit(name, value, space, len(ids) // 8).tobytes()
        self._require_idle("put()", playing=False)
        self._perform(Order("put", name, ids, data))

    def render(self, env_id: int = 0) -> NDArray[np.uint8]:
        """One env as an RGB picture: height x width x 3."""
        env_id = arguments.whole("env_id", env_id, 0, self.num_envs - 1)
        if self.plan.spec.python:
            return self._python_picture(env_id)
        if not (shape := self.plan.spec.render_shape):
            why = _NOT_HOSTED if self.plan.spec.resets_itself else "it has no render hook"
            raise InvalidRequest(f"{self.plan.env} cannot render: {why}")
        self._require_playing("render()")
        data = self._perform(Order("render", ids=self._ids([env_id]))).data
        return np.frombuffer(data, np.uint8).reshape(*shape, 3).copy()

    def snapshot(self) -> bytes:
        """Every env's state, random stream, step count and statistics."""
        self._require_snapshots()
        self._require_idle("snapshot()")
        order = Order("pickle" if self.plan.spec.python else "snapshot", ids=self._ids(None))
        return snapshots.pack(self.plan, self._perform(order).items)

    def restore(self, blob: bytes) -> Batch:
        """Go back to a snapshot of a pool of the same envs, and return the batch to act on."""
        self._require_snapshots()
        entries = tuple(snapshots.unpack(self.plan, blob))
        self._start_over()
        try:
            self._perform(Order("restore", ids=self._ids(None), items=entries))
        except InvalidRequest as error:
            raise InvalidRequest(
                f"{error}\nOther envs may have been restored: call reset(), or restore() another "
                "snapshot."
            ) from None
        self._ring_reset(seeds.KEEP, 0)
        return self._receive(None)

    def action_masks(self, out: NDArray[np.bool_] | None = None) -> NDArray[np.bool_]:
        """Every env's legal actions now, as bools; written into `out` if it is given."""
        return self._masks("mask", "dense", self.plan.shows_mask, out)

    def action_mask_bits(self, out: NDArray[np.uint64] | None = None) -> NDArray[np.uint64]:
        """The same, packed: action `a` is bit `a % 64` of word `a // 64`."""
        return self._masks("mask_bits", "packed", self.plan.shows_mask_bits, out)

    def _masks(self, column: str, form: str, shown: bool, out: NDArray[Any] | None) -> NDArray[Any]:
        if not self.plan.spec.has_mask:
            raise InvalidRequest(f"{self.plan.env} has no action masks; every action is legal")
        if not shown:
            raise InvalidRequest(
                f'{form} masks are off; open the pool with masks="{form}" or "both"'
            )
        self._require_idle("reading the masks")
        masks = self._columns[column]
        if out is None:
            return masks.copy()
        fits = isinstance(out, np.ndarray) and (out.shape, out.dtype) == (masks.shape, masks.dtype)
        if not fits or not out.flags.writeable:
            raise InvalidRequest(
                f"out must be a writable array such as np.empty({masks.shape}, np.{masks.dtype})"
            )
        out[...] = masks
        return out

    def _python_picture(self, env_id: int) -> NDArray[np.uint8]:
        self._require_playing("render()")
        if (mode := self.get_attr("render_mode", [env_id])[0]) != "rgb_array":
            raise InvalidRequest(
                f"{self.plan.env} was made with render_mode={mode!r}; for pictures, open it with "
                'options={"render_mode": "rgb_array"}'
            )
        picture = np.asarray(self.call_on([env_id], "render")[0])
        if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3:
            raise InvalidRequest(
                f"{self.plan.env}'s render() gave {picture.dtype} of shape {picture.shape}, not "
                "uint8 of height x width x 3"
            )
        return picture

    def _value_space(self, name: str) -> Space:
        spec = self.plan.spec
        if name not in spec.values:
            raise text.unknown("value", name, [*spec.values, *spec.tables])
        return spec.values[name].space

    def _require_snapshots(self) -> None:
        if self.plan.spec.python and not self.plan.spec.can_snapshot:
            raise InvalidRequest(
                "a Python env's snapshot is a pickle, which a shared server never takes from a "
                "client; connect with no address"
            )
        if not self.plan.spec.can_snapshot:
            why = "a C env needs .plain_state, or .save and .load"
            why = _NOT_HOSTED if self.plan.spec.resets_itself else why
            raise InvalidRequest(f"{self.plan.env} cannot be saved: {why}")


def _fit(name: str, value: object, space: Space, count: int) -> NDArray[Any]:
    """`count` rows of the value's own dtype, refusing whatever the conversion would change."""
    given = arguments.numeric_array(name, value)
    if given.shape not in (space.shape, (count, *space.shape)):
        raise InvalidRequest(
            f"{name!r} takes shape {space.shape} for all envs alike or {(count, *space.shape)} for "
            f"each, not {given.shape}"
        )
    given = np.broadcast_to(given, (count, *space.shape))
    rows, kept = convert(given, space.dtype)
    low, high = spaces.bounds(space)
    if not (fits := kept & (rows >= low) & (rows <= high)).all():
        place = tuple(np.argwhere(~fits)[0])
        raise InvalidRequest(
            f"{name!r} takes {space.dtype} values from {low[place[1:]]} to {high[place[1:]]}, not "
            f"{given[place]}"
        )
    return rows
