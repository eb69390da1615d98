"""Actions that the board would not take as they came: convert them, or say what is wrong."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.client.arguments import numeric_array
from envserver.protocol.errors import CallOrderError, EnvServerError, InvalidRequest
from envserver.shm.layout import Layout

_BOARD_DTYPES = {"float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"}


def conform(actions: object, layout: Layout, rows: slice) -> NDArray[Any]:
    """The same values in a form that the board reads. No bad value is rounded into a good one."""
    array = numeric_array("actions", actions)
    shape = (rows.stop - rows.start, *layout.plan.spec.action.shape)
    if array.shape != shape:
        raise InvalidRequest(
            f"actions must have shape {shape}, one row each for envs {rows.start}-{rows.stop - 1}, "
            f"not {array.shape}"
        )
    with np.errstate(over="ignore"):
        dtype = array.dtype.name if array.dtype.name in _BOARD_DTYPES else "float64"
        return np.require(array, dtype, ["C", "ALIGNED"])


def explain(
    reason: str, culprit: int, actions: NDArray[Any], layout: Layout, rows: slice
) -> EnvServerError:
    """The error for the board's refusal of `actions.flat[culprit]`."""
    row, part = divmod(culprit, layout.action_size)
    env, value = rows.start + row, actions.flat[culprit].item()
    if reason == "finished":
        return CallOrderError(
            f"env {env}'s episode is over and autoreset is disabled; reset it first, with "
            'reset(where=...) on a pool or options={"reset_mask": ...} on a vector env'
        )
    action = f"action {value}" + (f" (part {part})" if layout.action_size > 1 else "")
    if reason == "masked":
        fault = "is illegal now; choose among those that its mask allows, as sample_legal does"
    elif layout.action_low:
        low, high = layout.action_low[part], layout.action_high[part]
        fault = f"must be a whole number from {low} to {high}"
    else:
        fault = f"must be a finite {layout.columns['action'].dtype}"
    return InvalidRequest(f"{action} for env {env} {fault}. No env was stepped.")
