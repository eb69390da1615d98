"""Actions that the queue would not take as they came: convert them, or say what is wrong."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.pool import spaces
from envserver.pool.arguments import numeric_array
from envserver.protocol import calls, packed_actions, values
from envserver.protocol.errors import CallOrderError, EnvServerError, InvalidRequest
from envserver.protocol.spec import Space
from envserver.shm.layout import Layout

_QUEUE_DTYPES = {"float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"}


class Rows:
    """The envs that some actions are for."""

    def __init__(self, spans: list[slice], layout: Layout, columns: Mapping[str, Any]) -> None:
        self.layout, self._spans, self._columns = layout, spans, columns
        self.count = sum(span.stop - span.start for span in spans)

    def ids(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(span.start, span.stop) for span in self._spans])

    def fillers(self) -> NDArray[np.bool_]:
        """Those whose next step ignores its action. Where games span episodes, none is sure to."""
        if "alive" in self._columns:
            alive: NDArray[np.bool_] = self._columns["alive"]
            return ~alive[self.ids()]
        over: NDArray[np.bool_] = self._columns["terminated"] | self._columns["truncated"]
        plan = self.layout.plan
        return over[self.ids()] & (plan.autoreset == "next_step" and not plan.spec.keeps_score)

    def __str__(self) -> str:
        first, stop = self._spans[0].start, self._spans[-1].stop
        return f"envs {first}-{stop - 1}" if stop - first == self.count else "the batch's envs"


def conform(actions: object, rows: Rows) -> NDArray[Any]:
    """The same values in a form that the queue reads. No bad value is rounded into a good one."""
    space = rows.layout.plan.spec.action
    if space.stands_for and space.stands_for.parts and not space.is_packed:
        array = np.concatenate(list(_flatten("actions", actions, space.stands_for, rows)), axis=1)
    else:
        array = _rows_of("actions", actions, space, rows)
    with np.errstate(over="ignore"):
        dtype = array.dtype.name if array.dtype.name in _QUEUE_DTYPES else "float64"
        return np.require(array, dtype, ["C", "ALIGNED"])


def pack(
    actions: object, rows: Rows, trusted: bool
) -> tuple[NDArray[np.uint8], calls.HoldActions | None]:
    """Actions that have objects in them as rows of bytes, and a call for those with no room."""
    space = rows.layout.plan.spec.action
    assert space.stands_for
    singles, size = _split("actions", actions, space.stands_for, rows), space.size
    packed = [values.pack(each, "an action", trusted=trusted) for each in singles]
    table = np.frombuffer(b"".join(packed_actions.write(each, size) for each in packed), np.uint8)
    held = None
    if long := [row for row, each in enumerate(packed) if not packed_actions.fits(each, size)]:
        ids, items = rows.ids()[long].tobytes(), tuple(packed[row] for row in long)
        held = calls.HoldActions(ids=ids, items=items)
    return table.reshape(rows.count, size), held


def _split(name: str, actions: Any, space: Space, rows: Rows) -> list[Any]:
    """Each env's own action."""
    if space.is_leaf:
        return list(_checked_leaf(name, actions, space, rows).astype(space.dtype))
    if space.parts:
        parts = (_split(*part, rows) for part in action_parts(name, actions, space))
        singles = list(zip(*parts, strict=True))
        if space.names:
            return [dict(zip(space.names, each, strict=True)) for each in singles]
        return singles
    if isinstance(actions, np.ndarray) and actions.ndim:
        actions = actions.tolist() if actions.dtype.kind == "U" else list(actions)
    if not isinstance(actions, list | tuple) or len(actions) != rows.count:
        raise InvalidRequest(
            f"{name} must be a tuple or list of {rows.count}, one each for {rows}, not "
            f"{actions!r:.60}"
        )
    for row, each in enumerate(actions if space.kind == "text" else ()):
        if not isinstance(each, str) and not rows.fillers()[row]:
            raise InvalidRequest(
                f"{name} must be strings, not {each!r:.60} for env {rows.ids()[row]}. No env was "
                "stepped."
            )
    return list(actions)


def _rows_of(name: str, actions: object, space: Space, rows: Rows) -> NDArray[Any]:
    shape = (rows.count, *space.shape)
    if isinstance(actions, tuple) and actions and getattr(actions[0], "shape", None) == shape:
        raise InvalidRequest(
            f"{name} must be one array, not a tuple that starts with one; from sample_legal or a "
            "model's predict, take [0]"
        )
    array = numeric_array(name, actions)
    if array.shape != shape:
        raise InvalidRequest(
            f"{name} must have shape {shape}, one row each for {rows}, not {array.shape}"
        )
    return array


def _flatten(name: str, actions: Any, space: Space, rows: Rows) -> Iterator[NDArray[np.float64]]:
    """Each array of a Dict's or Tuple's actions, as columns."""
    if space.is_leaf:
        yield _checked_leaf(name, actions, space, rows).reshape(rows.count, -1)
        return
    for part in action_parts(name, actions, space):
        yield from _flatten(*part, rows)


def _checked_leaf(name: str, actions: Any, space: Space, rows: Rows) -> NDArray[np.float64]:
    array = _rows_of(name, actions, space, rows).astype(np.float64)
    if space.dtype.startswith("float"):
        fits, wanted = np.abs(array) <= np.finfo(space.dtype).max, f"finite {space.dtype}s"
    else:
        low, high = spaces.bounds(space)
        fits = (array >= low) & (array <= high) & (array == np.floor(array))
        wanted = f"whole numbers from {low} to {high}"
    if not fits.all():
        fillers = rows.fillers()
        array[fillers], fits[fillers] = 0 if space.dtype.startswith("float") else low, True
    if not fits.all():
        place = tuple(np.argwhere(~fits)[0])
        raise InvalidRequest(
            f"{name} must be {wanted}, not {array[place]:g} for env {rows.ids()[place[0]]}. "
            "No env was stepped."
        )
    return array


def action_parts(name: str, actions: Any, space: Space) -> list[tuple[str, Any, Space]]:
    """The name, the actions and the space of each part of a Dict or Tuple."""
    keys: Sequence[str | int] = space.names or range(len(space.parts))
    if space.kind == "dict" and not (isinstance(actions, Mapping) and set(actions) == set(keys)):
        raise InvalidRequest(f"{name} must be a dict of {list(keys)}, each with a row per env")
    if space.kind == "tuple" and not (isinstance(actions, tuple) and len(actions) == len(keys)):
        raise InvalidRequest(f"{name} must be a tuple of {len(keys)}, each with a row per env")
    parts = zip(keys, space.parts, strict=True)
    return [(f"{name}[{key!r}]", actions[key], part) for key, part in parts]


def explain(reason: str, culprit: int, actions: NDArray[Any], rows: Rows) -> EnvServerError:
    """The error for the queue's refusal of `actions.flat[culprit]`."""
    layout = rows.layout
    row, part = divmod(culprit, layout.action_size)
    env, value = rows.ids()[row], actions.flat[culprit].item()
    if reason == "finished":
        return CallOrderError(
            f"env {env}'s episode is over and autoreset is disabled; reset it first, with "
            'reset(where=...) on a pool or options={"reset_mask": ...} on a vector env'
        )
    action = f"action {value}" + (f" (part {part})" if layout.action_size > 1 else "")
    if reason == "masked":
        fault = "is illegal now; choose one that its mask allows (see sample_legal, MaskablePPO)"
    elif layout.action_low:
        low, high = layout.action_low[part], layout.action_high[part]
        fault = f"must be a whole number from {low} to {high}"
    else:
        fault = f"must be a finite {layout.columns['action'].dtype}"
    return InvalidRequest(f"{action} for env {env} {fault}. No env was stepped.")
