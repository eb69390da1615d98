"""The endings that a seat's policy has yet to be shown, kept until it next moves."""

from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from envserver.actors import rows
from envserver.pool.batch import Batch, Ended
from envserver.pool.infos import Info, spread


class UnseenEndings:
    """For each env, the first ending since the policy last moved there.

    It took no part in the episodes of any later ones.
    """

    def __init__(self, num_envs: int) -> None:
        self._unseen = np.zeros(num_envs, bool)
        self._listed = np.zeros(num_envs, bool)  # Unseen, and in `ended`: not lost in a crash.
        # Fields of the batch and of its `ended`, with a row for each env.
        self._results: dict[str, Any] = {}
        self._ended: dict[str, Any] = {}
        self._info: Info | None = None

    def keep(self, batch: Batch, finished: NDArray[np.bool_]) -> None:
        """Take in the endings of a batch that has every seat's rows."""
        if not len(new := np.flatnonzero(finished & ~self._unseen[batch.env_ids])):
            return
        ids = batch.env_ids[new]
        results = {name: getattr(batch, name) for name in rows.STEP_RESULTS}
        self._write(self._results, ids, rows.take(results, new))
        self._unseen[ids] = True
        ended = batch.ended
        if len(new) < np.count_nonzero(finished):
            ended = rows.cut_ended(ended, new)
        if not len(ended.rows):
            return
        fields = structs.asdict(ended)
        info = fields.pop("info")
        self._write(self._ended, ended.env_ids, fields)
        if info is not None:
            info = spread(info, ended.env_ids, len(self._listed))
            self._info = rows.merge_infos(self._info or {}, info, ~self._listed)
        self._listed[ended.env_ids] = True

    def cut(self, batch: Batch, own: NDArray[np.intp]) -> Batch:
        """The rows `own` of that batch, with their envs' endings, which are then forgotten."""
        ids = batch.env_ids[own]
        due, listed = np.flatnonzero(self._unseen[ids]), np.flatnonzero(self._listed[ids])
        # Until an ending is kept, none is listed, and the batch's own give the empty arrays.
        table = Ended(**self._ended, info=self._info) if self._ended else batch.ended
        ended = structs.replace(rows.take(table, ids[listed]), rows=listed)
        part = rows.cut_batch(batch, own, ended)
        if len(due):
            ids = ids[due]
            for name, values in rows.take(self._results, ids).items():
                rows.assign(getattr(part, name), due, values)
            self._unseen[ids] = self._listed[ids] = False
        return part

    def _write(self, table: dict[str, Any], ids: NDArray[np.int64], fields: dict[str, Any]) -> None:
        if not table:
            table |= rows.table_like(fields, len(self._unseen))
        rows.assign(table, ids, fields)
