"""Cutting and copying by row: arrays on the host or a device, and dicts and tuples of them."""

import copy
from collections.abc import Callable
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
from envserver.protocol.spec import Space


def on_host(name: str, value: Any) -> NDArray[Any]:
    """A NumPy array, fetched from the device if that is where it lies."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    return numeric_array(name, to_host(value, name) if is_on_device(value) else value)


def copy_actions(name: str, actions: Any, space: Space) -> Any:
    """On the host, as `take` would give them. The pool checks their shapes and values."""
    if space.is_leaf or (space.parts and isinstance(actions, np.ndarray)):
        return on_host(name, actions).copy()
    if space.is_object and isinstance(actions, list | tuple | np.ndarray):
        return _object_array(copy.deepcopy(actions))
    return map_parts(copy_actions, name, actions, space) if space.parts else actions


def map_parts(
    function: Callable[[str, Any, Space], Any], name: str, actions: Any, space: Space
) -> Any:
    """A Dict's or Tuple's actions, with `function(name, actions, space)` in place of each part."""
    parts = [function(*part) for part in action_parts(name, actions, space)]
    return dict(zip(space.names, parts, strict=True)) if space.names else tuple(parts)


def take(value: Any, rows: NDArray[np.intp] | int | None = None) -> Any:
    """A copy of one row, of some, or of all. On a device, any stream may read it at once.

    Text and the like come as object arrays.
    """
    if value is None:
        return None
    if isinstance(value, Objects):
        value = _object_array(value)
    if isinstance(value, dict):
        return {name: take(part, rows) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(take(part, rows) for part in value)
    if isinstance(value, np.ndarray):
        return value.copy() if rows is None else value.take(rows, axis=0)
    with (device := device_of(value)).computing("copying rows"):
        part = value.copy() if rows is None else value.take(rows, axis=0)
    return device.array(part.data, part.shape, part.dtype)


def assign(target: Any, rows: NDArray[np.intp], source: Any) -> None:
    """Overwrite some rows in place; with no source, with zeros."""
    if isinstance(target, dict | tuple):
        for key in target if isinstance(target, dict) else range(len(target)):
            assign(target[key], rows, None if source is None else source[key])
    elif isinstance(source, Objects):
        target[rows] = _object_array(source)
    elif isinstance(target, np.ndarray):
        target[rows] = 0 if source is None else source
    elif target is not None:
        with device_of(target).computing("writing rows"):
            target[rows] = 0 if source is None else source


def cut_ended(ended: Ended, rows: NDArray[np.intp]) -> Ended:
    """The endings among `rows`, which ascend, as those of a batch that has only these rows."""
    places = np.searchsorted(rows, ended.rows)
    kept = np.flatnonzero(np.append(rows, -1)[places] == ended.rows)
    part = Ended(*(take(field, kept) for field in structs.astuple(ended)))
    part.rows = places[kept]
    return part


def cut_batch(batch: Batch, rows: NDArray[np.intp]) -> Batch:
    """A batch that has only `rows`, which ascend."""
    fields = structs.asdict(batch)
    buffer, ended = fields.pop("buffer"), fields.pop("ended")
    return Batch(buffer=buffer, ended=cut_ended(ended, rows), **take(fields, rows))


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
