"""A batch, its actions and the next batch -> the transitions that really happened."""

from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from envserver.actors import rows
from envserver.pool.batch import Batch, Ended

_VIEW = ("obs", "mask", "mask_bits", "player")  # What a policy is shown of a state.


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


class Decision:
    """What a policy was shown, copied before the policy or the next step can change it."""

    def __init__(self, batch: Batch) -> None:
        self.shown = rows.take({name: getattr(batch, name) for name in _VIEW})
        self.action: Any = None

    def outcome(self, batch: Batch, real: NDArray[np.bool_] | None) -> Experience:
        """The rows that are `real`, or all of them."""
        ended = batch.ended
        after = {f"next_{name}": rows.take(getattr(batch, name)) for name in _VIEW}
        if len(ended.rows):
            for name in _VIEW:
                rows.assign(after[f"next_{name}"], ended.rows, getattr(ended, name))
        fields = self.shown | after | {"action": self.action}
        for name in ("env_ids", "reward", "terminated", "truncated", "info"):
            fields[name] = rows.take(getattr(batch, name))
        if real is None or real.all():
            return Experience(ended=Ended(*rows.take(structs.astuple(ended))), **fields)
        kept = np.flatnonzero(real)
        return Experience(ended=rows.cut_ended(ended, kept), **rows.take(fields, kept))
