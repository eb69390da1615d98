"""What a trainer reads from its envs, or sets on them, between steps."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.pool import arguments, spaces
from envserver.pool.attributes import Attributes
from envserver.pool.batch import LastEpisodes
from envserver.pool.dispatcher import Dispatcher
from envserver.protocol import calls, text, values
from envserver.protocol.arrays import convert, read_table
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import NOT_HOSTED, EnvSpec, Space

_FIRST_ENV = bytes(8)
_PICTURES_BYTES = 1 << 22  # Of one call, so that they are still in the cache when they are copied.
_bounds = functools.lru_cache(64)(spaces.bounds)


def last_episodes(dispatcher: Dispatcher) -> LastEpisodes:
    rows = dispatcher.call(calls.LastEpisodes()).rows
    lengths, returns = rows.view(np.int64)[:, 0].copy(), rows.view(np.float64)[:, 1:].copy()
    returns[lengths == 0] = math.nan
    return LastEpisodes(lengths > 0, returns[:, 0] if returns.shape[1] == 1 else returns, lengths)


def log(dispatcher: Dispatcher) -> dict[str, float]:
    totals: dict[str, list[float]] = {}
    for payload in dispatcher.call(calls.Log()).payloads:
        for name, (total, count) in values.unpack(payload).items():
            sums = totals.setdefault(name, [0.0, 0.0])
            sums[0] += total
            sums[1] += count
    return {name: total / count for name, (total, count) in totals.items() if count}


def get(dispatcher: Dispatcher, name: str, env_ids: Any) -> Any:
    layout = dispatcher.layout
    if name in layout.plan.spec.tables:
        if env_ids is not None:
            raise InvalidRequest(f"{name!r} is shared by all envs; leave out env_ids")
        return read_table(dispatcher.call(calls.ReadTable(name, ids=_FIRST_ENV)).payloads[0])
    space, ids = _space_of(layout.plan.spec, name), arguments.packed_ids(env_ids, layout.num_envs)
    rows = dispatcher.call(calls.Get(name, ids=ids)).rows
    return rows.view(space.dtype).reshape(len(rows), *space.shape)


def put(dispatcher: Dispatcher, name: str, value: Any, env_ids: Any) -> None:
    layout = dispatcher.layout
    if name in layout.plan.spec.tables:
        raise InvalidRequest(f"{name!r} is read-only; it is set by open()'s options")
    space, ids = _space_of(layout.plan.spec, name), arguments.packed_ids(env_ids, layout.num_envs)
    rows = _fit(name, value, space, layout.num_envs if ids is None else len(ids) // 8)
    dispatcher.require_idle("put()", playing=False)
    dispatcher.call(calls.Put(name, ids=ids), rows.view(np.uint8))


def render(dispatcher: Dispatcher, attributes: Attributes, env_id: int) -> NDArray[np.uint8]:
    plan = dispatcher.layout.plan
    env_id = arguments.whole("env_id", env_id, 0, plan.num_envs - 1)
    if not (plan.spec.render_shape or plan.spec.has_attributes):
        why = NOT_HOSTED if plan.spec.resets_itself else "it has no render hook"
        raise InvalidRequest(f"{plan.env} cannot render: {why}")
    dispatcher.require_playing("render()")
    if shape := plan.spec.render_shape:
        return dispatcher.call(calls.Render(ids=np.int64(env_id).tobytes())).rows.reshape(*shape, 3)
    if (mode := attributes.ask(calls.GetAttr, "render_mode", [env_id])[0]) != "rgb_array":
        raise InvalidRequest(
            f"{plan.env} was made with render_mode={mode!r}; for pictures, open it with "
            'options={"render_mode": "rgb_array"}'
        )
    [drawn] = attributes.ask(calls.CallMethod, "render", [env_id], arguments=[(), {}])
    picture = np.asarray(drawn)
    if picture.dtype != np.uint8 or picture.ndim != 3 or picture.shape[2] != 3:
        raise InvalidRequest(
            f"{plan.env}'s render() gave {picture.dtype} of shape {picture.shape}, not uint8 of "
            "height x width x 3"
        )
    return picture


def render_all(dispatcher: Dispatcher, attributes: Attributes) -> list[NDArray[np.uint8]]:
    """Each call takes every nth env, so that all of the workers draw."""
    plan = dispatcher.layout.plan
    if not (shape := plan.spec.render_shape):
        return [render(dispatcher, attributes, env_id) for env_id in range(plan.num_envs)]
    dispatcher.require_playing("render()")
    each_call = max(_PICTURES_BYTES // calls.Render().row_bytes(plan.spec), plan.slots)
    stride = math.ceil(plan.num_envs / each_call)
    pictures: list[Any] = [None] * plan.num_envs
    for first in range(stride):
        ids = None if stride == 1 else np.arange(first, plan.num_envs, stride).tobytes()
        pictures[first::stride] = dispatcher.call(calls.Render(ids=ids)).rows.reshape(-1, *shape, 3)
    return pictures


def masks(dispatcher: Dispatcher, form: str, out: NDArray[Any] | None) -> NDArray[Any]:
    """`form` is "dense" or "packed"."""
    plan = dispatcher.layout.plan
    if not plan.spec.has_mask:
        raise InvalidRequest(f"{plan.env} has no action masks; every action is legal")
    if plan.masks not in (form, "both"):
        raise InvalidRequest(f'{form} masks are off; open the pool with masks="{form}" or "both"')
    dispatcher.require_idle("reading the masks")
    column = dispatcher.columns["mask" if form == "dense" else "mask_bits"]
    if out is None:
        return column.copy()
    fits = isinstance(out, np.ndarray) and (out.shape, out.dtype) == (column.shape, column.dtype)
    if not fits or not out.flags.writeable:
        raise InvalidRequest(
            f"out must be a writable array such as np.empty({column.shape}, np.{column.dtype})"
        )
    out[...] = column
    return out


def check_put(spec: EnvSpec, call: calls.Put, rows: NDArray[np.uint8] | None) -> None:
    """For rows that a client has converted: an env's `put` relies on its bounds."""
    space = _space_of(spec, call.name)
    if rows is not None and not rows.size % space.nbytes:  # Otherwise the call itself is refused.
        given = rows.view("uint8" if space.dtype == "bool" else space.dtype)
        _fit(call.name, given.reshape(-1, *space.shape), space, rows.size // space.nbytes)


def _space_of(spec: EnvSpec, name: str) -> Space:
    if name not in spec.values:
        raise text.unknown("value", name, [*spec.values, *spec.tables])
    return spec.values[name].space


def _is_in_parts(value: object, space: Space) -> bool:
    """As MuJoCo's set_state takes it."""
    if not isinstance(value, tuple | list) or len(value) < 2:
        return False
    has_axes = all(isinstance(part, np.ndarray) and part.ndim for part in value)
    return has_axes and (sum(part.shape[-1] for part in value),) == space.shape


def _fit(name: str, value: object, space: Space, count: int) -> NDArray[Any]:
    """`count` rows of the value's own dtype, refusing whatever the conversion would change."""
    if _is_in_parts(value, space):
        raise InvalidRequest(
            f"{name!r} is one array of shape {space.shape}; join its parts, as in "
            "np.concatenate((qpos, qvel), axis=-1)"
        )
    given = arguments.numeric_array(name, value)
    if given.shape not in (space.shape, (count, *space.shape)):
        raise InvalidRequest(
            f"{name!r} takes shape {space.shape} for all envs alike or {(count, *space.shape)} for "
            f"each, not {given.shape}"
        )
    rows, kept = convert(given, space.dtype)
    low, high = _bounds(space)
    fits = kept & (rows >= low) & (rows <= high)
    if np.count_nonzero(fits) < fits.size:
        given, fits = (np.broadcast_to(each, (count, *space.shape)) for each in (given, fits))
        place = tuple(np.argwhere(~fits)[0])
        raise InvalidRequest(
            f"{name!r} takes {space.dtype} values from {low[place[1:]]} to {high[place[1:]]}, not "
            f"{given[place]}"
        )
    table = np.empty((count, *space.shape), space.dtype)
    table[...] = rows
    return table
