"""Meets a quota of episodes by rollouts, as a Loop does by steps."""

import numpy as np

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
                self.lost += int(np.count_nonzero(rollout.restarted & quota.counting))
            self._count(rollout.ended)

    def _count(self, ended: RolloutEnded) -> None:
        """A quota takes one ending of each env at a time."""
        left = np.arange(len(ended.env_ids))
        while len(left := left[self._quota.counting[ended.env_ids[left]]]):
            ids, firsts = np.unique(ended.env_ids[left], return_index=True)
            rows, left = left[firsts], np.delete(left, firsts)
            scores = ended.terminated[rows], ended.returns[rows], ended.lengths[rows]
            game_over = None if ended.game_over is None else ended.game_over[rows]
            some = Ended(ids, ids, None, *scores, None, None, game_over=game_over)
            self.episodes += self._quota.add(some)
