"""A batch, its actions and the next batch -> the transitions that really happened."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver.actors import rows
from envserver.pool.batch import Batch, Ended
from envserver.pool.spaces import map_arrays

VIEW = ("obs", "mask", "mask_bits", "player")  # What a policy is shown of a state.
_RESULTS = ("env_ids", "reward", "terminated", "truncated", "info")

Flags = NDArray[np.bool_]
Decision = dict[str, Any]  # Copies of the VIEW that a policy was shown, and of its "action".


class Experience(Struct, eq=False, kw_only=True):
    """One transition per row, in arrays that are the receiver's to keep.

    What does not apply is None.
    """

    env_ids: NDArray[np.int64]
    obs: Any
    mask: Any
    mask_bits: Any
    player: Any
    """The seat that acted, whose view `obs` is."""
    action: Any
    reward: Any
    """With a last axis by seat where there are several."""
    terminated: Any
    truncated: Any
    next_obs: Any
    """Where an episode ended, its final observation; zeros if the env hides that."""
    next_mask: Any
    next_mask_bits: Any
    next_player: Any
    """The seat whose view `next_obs` is."""
    info: Any
    """A Python env's, as in the batch that followed. For a final step's, see `ended.info`."""
    ended: Ended
    """The episodes that these transitions ended; its `rows` are rows of this."""


def outcome(decision: Decision, batch: Batch, real: Flags | None) -> Experience:
    """The rows that are `real`, or all of them."""
    ended, after = batch.ended, rows.copy_fields(batch, VIEW)
    if len(ended.rows):
        rows.assign(after, ended.rows, {name: getattr(ended, name) for name in VIEW})
    fields = decision | rows.copy_fields(batch, _RESULTS)
    fields |= {f"next_{name}": value for name, value in after.items()}
    if real is None or real.all():
        return Experience(ended=rows.take(ended), **fields)
    kept = np.flatnonzero(real)
    return Experience(ended=rows.cut_ended(ended, kept), **rows.take(fields, kept))


class Sent:
    """What led to the steps in flight: a decision, and the envs that use their actions, if not all.

    It is kept by env for first-ready batches, whose envs were sent at different times, or never.
    """

    def __init__(self, num_envs: int, first_ready: bool) -> None:
        self._by_buffer: dict[int | None, tuple[Decision | None, Flags | None]] = {}
        self._live = np.zeros(num_envs, bool) if first_ready else None
        self._by_env: Decision | None = None

    def put(self, batch: Batch, decision: Decision | None, live: Flags | None) -> None:
        if self._live is None:
            self._by_buffer[batch.buffer] = decision, live
            return
        self._live[batch.env_ids] = True if live is None else live
        if decision:
            self._by_env = self._by_env or rows.table_like(decision, len(self._live))
            actions = self._by_env["action"], decision["action"]
            self._by_env["action"] = map_arrays(_widened, *actions)
            rows.assign(self._by_env, batch.env_ids, decision)

    def pop(self, batch: Batch) -> tuple[Decision | None, Flags | None] | None:
        if self._live is None:
            return self._by_buffer.pop(batch.buffer, None)
        live = self._live[batch.env_ids]
        self._live[batch.env_ids] = False
        return rows.take(self._by_env, batch.env_ids), live


def _widened(held: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    """A policy may give integers for one batch and floats for the next."""
    return held.astype(np.result_type(held, new), copy=False)
