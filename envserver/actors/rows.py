"""Cutting and copying by row: arrays on the host or a device, and dicts and tuples of them."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from envserver.gpu.cuda import device_of, is_on_device, to_host
from envserver.pool.actions import action_parts
from envserver.pool.arguments import numeric_array
from envserver.pool.batch import Batch, Ended
from envserver.pool.infos import Info, one_env
from envserver.pool.spaces import Objects
from envserver.protocol import pickles
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Space

STEP_RESULTS = ("reward", "exact_reward", "terminated", "truncated", "restarted")


def on_host(name: str, value: Any) -> NDArray[Any]:
    """A NumPy array, fetched from the device if that is where it lies."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    return numeric_array(name, to_host(value, name) if is_on_device(value) else value)


def finished(batch: Batch) -> NDArray[np.bool_]:
    terminated: NDArray[np.bool_] = on_host("terminated", batch.terminated)
    truncated: NDArray[np.bool_] = on_host("truncated", batch.truncated)
    return terminated | truncated


def copy_actions(name: str, actions: Any, space: Space, count: int | None = None) -> Any:
    """On the host, as `take` would give them. With no `count` of rows, the pool checks shapes."""
    if space.is_leaf or (space.parts and count is None and isinstance(actions, np.ndarray)):
        actions = on_host(name, actions).copy()
    elif space.parts:
        parts = [copy_actions(*part, count) for part in action_parts(name, actions, space)]
        return dict(zip(space.names, parts, strict=True)) if space.names else tuple(parts)
    elif isinstance(actions, np.ndarray) and actions.dtype.kind == "U" and actions.ndim:
        actions = _object_array(actions.tolist())  # Python's own strings, as the pool would send.
    elif isinstance(actions, list | tuple | np.ndarray):
        actions = _object_array(copy.deepcopy(actions))
    if count is not None and (shape := getattr(actions, "shape", ())) != (count, *space.shape):
        raise InvalidRequest(
            f"{name} must have shape {(count, *space.shape)}, a row for each in its batch, not "
            f"{shape}"
        )
    return actions


def take(value: Any, rows: NDArray[np.intp] | int | None = None) -> Any:
    """A copy of one row, of some, or of all. On a device, any stream may read it at once.

    Text, graphs and the like come as object arrays. Their items are copies too.
    """
    if value is None:
        return None
    if isinstance(value, np.ndarray):
        part = value.copy() if rows is None else value.take(rows, axis=0)
        return pickles.copy(part) if value.dtype.hasobject else part
    if isinstance(value, Objects):
        return take(_object_array(value), rows)
    if isinstance(value, dict):
        return {name: take(part, rows) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(take(part, rows) for part in value)
    if isinstance(value, Ended):
        return type(value)(*take(structs.astuple(value), rows))
    with (device := device_of(value)).computing("copying rows"):
        part = value.copy() if rows is None else value.take(rows, axis=0)
    return device.array(part.data, part.shape, part.dtype)


def table_like(value: Any, count: int) -> Any:
    """Arrays of the same kinds with `count` rows, for `assign` to fill."""
    return take(value, np.zeros(count, np.intp))


def copy_fields(batch: Batch, names: Iterable[str]) -> dict[str, Any]:
    return {name: take(getattr(batch, name)) for name in names}


def assign(target: Any, rows: NDArray[np.intp], source: Any) -> None:
    """Overwrite some rows in place; with no source, with zeros."""
    if target is None:
        return
    if isinstance(target, dict | tuple):
        for key in target if isinstance(target, dict) else range(len(target)):
            assign(target[key], rows, None if source is None else source[key])
    elif isinstance(source, Objects):
        target[rows] = take(source)
    elif isinstance(target, np.ndarray):
        target[rows] = 0 if source is None else source
    else:
        with device_of(target).computing("writing rows"):
            target[rows] = 0 if source is None else source


def cut_ended(ended: Ended, rows: NDArray[np.intp]) -> Ended:
    """The endings among `rows`, which ascend, as those of a batch that has only these rows."""
    places = np.searchsorted(rows, ended.rows)
    kept = np.flatnonzero(np.append(rows, -1)[places] == ended.rows)
    part: Ended = take(ended, kept)
    part.rows = places[kept]
    return part


def cut_batch(batch: Batch, rows: NDArray[np.intp], ended: Ended) -> Batch:
    """A batch that has only `rows`, and these endings."""
    fields = structs.asdict(batch)
    del fields["buffer"], fields["ended"]
    return Batch(buffer=batch.buffer, ended=ended, **take(fields, rows))


def merge_infos(old: Info, new: Info, renewed: NDArray[np.bool_]) -> Info:
    """`new` speaks of the envs that were just reset; the others keep what `old` says."""
    merged = dict(new)
    for key, before in old.items():
        if (mark := f"_{key}") not in old or not (kept := old[mark] & ~renewed).any():
            continue
        after: Any = new.get(key, {} if isinstance(before, dict) else before)
        present = merged[mark] = kept | new.get(mark, False)
        if isinstance(before, dict) and isinstance(after, dict):
            merged[key] = merge_infos(before, after, renewed)
        elif _are_alike(before, after):
            merged[key] = after.astype(np.result_type(before, after))
            merged[key][kept] = before[kept]
        else:
            merged[key] = np.empty(len(kept), object)
            for row in np.flatnonzero(present).tolist():
                merged[key][row] = one_env(old if kept[row] else new, row)[key]
    return merged


def _object_array(items: Any) -> NDArray[np.object_]:
    return np.fromiter(items, object, len(items))


def _are_alike(*columns: Any) -> bool:
    numeric = all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in columns)
    return numeric and len({each.shape for each in columns}) == 1
