"""A call's ids -> the slots that have those envs; their answers -> one reply."""

import bisect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.pool.transport import Reply, Rows
from envserver.protocol import messages as m
from envserver.protocol.errors import InvalidRequest
from envserver.shm.layout import Layout


class Routes:
    def __init__(self, layout: Layout) -> None:
        self._runs = runs = [
            (run.index, run.count, run.slot) for runs in layout.runs for run in runs
        ]
        self._starts, self._counts, self._slots = np.array(runs, np.int64).T.copy()
        self._every_slot = sorted(set(self._slots.tolist()))

    def slots(self, ids: bytes | None) -> list[int]:
        """Those that a call goes to."""
        if ids is None:
            return self._every_slot
        if len(ids) == 8:  # For one env, NumPy would take longer than the call does.
            env_id = int.from_bytes(ids, sys.byteorder)
            index, count, slot = self._runs[bisect.bisect(self._runs, (env_id + 1,)) - 1]
            if 0 <= env_id - index < count:
                return [slot]
        slots: list[int] = np.bincount(self.owners(ids)).nonzero()[0].tolist()
        return slots

    def ids(self, ids: bytes | None) -> NDArray[Any]:
        if ids is not None:
            return np.frombuffer(ids, np.int64)
        return np.concatenate([np.arange(index, index + count) for index, count, _ in self._runs])

    def owners(self, ids: bytes | None) -> NDArray[Any]:
        """The slot of each env that a call names."""
        if ids is None:
            return np.repeat(self._slots, self._counts)
        listed = np.frombuffer(ids, np.int64)
        runs = self._starts.searchsorted(listed, "right") - 1
        strays = (listed - self._starts[runs]).view(np.uint64) >= self._counts[runs].view(np.uint64)
        if np.count_nonzero(strays):
            raise InvalidRequest(f"env {listed[strays][0]} is not in this pool")
        owners: NDArray[Any] = self._slots[runs]
        return owners

    def join(self, ids: bytes | None, answers: Mapping[int, m.Answer], rows: Rows) -> Reply:
        """Each slot's items are for its own envs, in the call's order."""
        items = [item for answer in answers.values() for item in answer.items]
        if items and len(answers) > 1:
            own = {slot: iter(answer.items) for slot, answer in answers.items()}
            items = [next(own[slot]) for slot in self.owners(ids).tolist()]
        return Reply(rows, items, [each for answer in answers.values() for each in answer.payloads])


def place_rows(rows: Rows, places: Any, frame: Any, blocks: Iterable[tuple[int, int]]) -> None:
    """Copy one server's share of a call's rows to where its envs stand. See Call.blocks."""
    whole, share = rows.reshape(-1), np.frombuffer(frame, np.uint8)
    envs, own, at = len(rows), len(share) // rows.shape[1], 0
    for planes, size in blocks:
        end = at + planes * size
        given = share[at * own : end * own].reshape(planes, own, size)
        whole[at * envs : end * envs].reshape(planes, envs, size)[:, places] = given
        at = end
