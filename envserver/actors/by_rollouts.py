"""Meets a quota of episodes by rollouts, as a Loop does by steps."""

from collections.abc import Iterator

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from envserver.actors import rows
from envserver.actors.quota import Quota
from envserver.pool.batch import Ended
from envserver.pool.pool import Pool
from envserver.pool.rollouts import RolloutEnded

_LEAST_STEPS = 8
_MOST_BYTES = 32 << 20  # In one rollout, roughly.
_ROW_BYTES = 32  # Of one step, besides its observation and mask.


class RolloutLoop:
    """Any thread may read the counters."""

    def __init__(self, pool: Pool, quota: Quota) -> None:
        self.steps = self.episodes = self.lost = 0
        self._pool, self._quota = pool, quota

    def run(self, _first: object) -> None:
        """Rollouts grow with the steps so far, so that at most an eighth is played in vain."""
        pool, quota, played = self._pool, self._quota, 0
        row_bytes = pool.plan.spec.observation.nbytes + pool.plan.mask_size + _ROW_BYTES
        most = max(_MOST_BYTES // (pool.num_envs * row_bytes), 1)
        while quota.owed:
            rollout = pool.rollout(steps := min(max(played // 8, _LEAST_STEPS), most))
            played += steps
            self.steps += steps * int(np.count_nonzero(quota.counting))
            if rollout.restarted is not None:
                self.lost += quota.lose(np.flatnonzero(rollout.restarted))
            self._count(rollout.ended)

    def _count(self, ended: RolloutEnded) -> None:
        scores = structs.replace(ended, obs=None, mask=None, mask_bits=None, player=None)
        fields = structs.astuple(scores)[: len(Ended.__struct_fields__)]
        for some in self._in_turn(ended):
            self.episodes += self._quota.add(Ended(*rows.take(fields, some)))

    def _in_turn(self, ended: RolloutEnded) -> Iterator[NDArray[np.intp]]:
        """A quota takes one ending of each row at a time, and an env's agents in step."""
        left = np.arange(len(ended.env_ids))
        if ended.env_over is not None:
            yield from np.split(left, np.flatnonzero(np.diff(ended.steps)) + 1)
            return
        while len(left := left[self._quota.counting[ended.env_ids[left]]]):
            firsts = np.unique(ended.env_ids[left], return_index=True)[1]
            yield left[firsts]
            left = np.delete(left, firsts)
