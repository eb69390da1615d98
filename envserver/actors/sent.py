"""What led to the steps that are in flight, kept until their results come."""

import copy

import numpy as np
from numpy.typing import NDArray

from envserver.actors import rows
from envserver.actors.experience import Decision
from envserver.pool.batch import Batch

_Flags = NDArray[np.bool_]
Sent = tuple[Decision | None, _Flags | None]  # With the envs that use their actions, if not all do.


class SentByBuffer:
    """For a pool whose batches always hold the same envs."""

    def __init__(self) -> None:
        self._sent: dict[int | None, Sent] = {}

    def put(self, batch: Batch, decision: Decision | None, live: _Flags | None) -> None:
        self._sent[batch.buffer] = decision, live

    def pop(self, batch: Batch) -> Sent | None:
        return self._sent.pop(batch.buffer, None)


class SentByEnv:
    """For first-ready batches, whose envs were sent at different times, or never."""

    def __init__(self, num_envs: int) -> None:
        self._live = np.zeros(num_envs, bool)
        self._decisions: Decision | None = None  # With a row for every env.

    def put(self, batch: Batch, decision: Decision | None, live: _Flags | None) -> None:
        self._live[batch.env_ids] = True if live is None else live
        if decision:
            self._decisions = self._decisions or _cut(decision, np.zeros(len(self._live), np.intp))
            rows.assign(vars(self._decisions), batch.env_ids, vars(decision))

    def pop(self, batch: Batch) -> Sent | None:
        live = self._live[batch.env_ids]
        self._live[batch.env_ids] = False
        return self._decisions and _cut(self._decisions, batch.env_ids), live


def _cut(decision: Decision, chosen: NDArray[np.intp]) -> Decision:
    part = copy.copy(decision)
    vars(part).update(rows.take(vars(decision), chosen))
    return part
