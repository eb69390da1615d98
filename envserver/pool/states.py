"""Envs' states as rows of bytes: a tag that says whose they are, then the runner's entry.

Where entries differ in size, each has its length before it and zeros after it.
"""

import hashlib
from typing import Any

import msgspec
import numpy as np

from envserver.pool import snapshots
from envserver.pool.dispatcher import Dispatcher
from envserver.pool.transport import Rows
from envserver.protocol import calls
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Plan
from envserver.shm.layout import round_up

_WORD = 8


class States:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._row_bytes = plan.spec.state_row_bytes
        digest = hashlib.sha256(msgspec.msgpack.encode(snapshots.env_identity(plan.spec))).digest()
        self._tag = int.from_bytes(digest[:_WORD], "little") >> 1

    def fetch(self, dispatcher: Dispatcher, ids: bytes | None) -> Rows:
        if self._row_bytes:
            return dispatcher.call(calls.GetState(self._tag, ids=ids)).rows
        entries = dispatcher.call(calls.Save(statistics=False, ids=ids)).items
        longest = round_up(max(map(len, entries), default=0), _WORD)
        rows = np.zeros((len(entries), 2 * _WORD + longest), np.uint8)
        for row, entry in zip(rows, entries, strict=True):
            row[: 2 * _WORD].view(np.uint64)[:] = self._tag, len(entry)
            row[2 * _WORD :][: len(entry)] = np.frombuffer(entry, np.uint8)
        return rows

    def call_to_set(self, states: Any, ids: bytes | None) -> tuple[calls.Call, Rows | None]:
        """Checked, and not yet made."""
        count = self._plan.num_envs if ids is None else len(ids) // 8
        rows = _as_rows(states)
        if rows is None or rows.dtype != np.uint8 or rows.ndim != 2 or len(rows) != count:
            given = f"{rows.dtype} of shape {rows.shape}" if rows is not None else type(states)
            raise InvalidRequest(
                f"states must be uint8 rows from get_state(), one for each of {count} envs, so of "
                f"shape ({count}, bytes), not {given}"
            )
        width = rows.shape[1]
        fits = width == self._row_bytes if self._row_bytes else width >= 2 * _WORD
        if not fits or (rows[:, :_WORD].view(np.uint64) != self._tag).any():
            raise InvalidRequest(
                f"not every row is a state of {self._plan.env} with this pool's options (and for a "
                "Python env, its max_episode_steps); take them from get_state() of such a pool"
            )
        if self._row_bytes:
            return calls.SetState(ids=ids), rows
        sizes = rows[:, _WORD : 2 * _WORD].view(np.uint64).ravel().tolist()
        if max(sizes, default=0) > width - 2 * _WORD:
            raise InvalidRequest("a state is cut short; give its whole row")
        items = tuple(row[2 * _WORD :][:n].tobytes() for row, n in zip(rows, sizes, strict=True))
        return calls.Load(statistics=False, ids=ids, items=items), None


def _as_rows(states: object) -> Rows | None:
    """The rows in a list may differ in width."""
    if isinstance(states, np.ndarray):
        return np.ascontiguousarray(states)
    if not isinstance(states, list | tuple) or not all(
        isinstance(row, np.ndarray) and row.ndim == 1 and row.dtype == np.uint8 for row in states
    ):
        return None
    rows = np.zeros((len(states), max(map(len, states), default=0)), np.uint8)
    for row, state in zip(rows, states, strict=True):
        row[: len(state)] = state
    return rows
