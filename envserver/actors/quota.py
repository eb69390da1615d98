"""Each env's first few episodes."""

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from envserver.actors import rows
from envserver.pool import arguments
from envserver.pool.batch import Ended
from envserver.pool.pool import Pool
from envserver.pool.rollouts import RolloutEnded
from envserver.protocol.errors import InvalidRequest

_MAX_EPISODES = 1 << 28


def whole_games(ended: Ended) -> NDArray[np.intp]:
    """The rows whose returns are scores: not those of games that go on, or are abandoned."""
    if ended.game_over is None:
        return np.arange(len(ended.rows))
    return np.flatnonzero(rows.on_host("game_over", ended.game_over) & ~np.isnan(ended.returns))


class Quota:
    """Taking whichever episodes finish first would favour short ones, so each env owes as many.

    Where agents join and leave, the episodes are their env's, since an agent may sit any out. Its
    score is then for all of its play in one, and stays NaN if there was none.
    """

    def __init__(self, pool: Pool, episodes_per_env: int) -> None:
        num_envs, seats = pool.num_envs, pool.seats
        episodes_per_env = arguments.whole("episodes_per_env", episodes_per_env, 1)
        self.owed = num_envs * episodes_per_env  # Scores: one for each agent of an episode.
        self.total = self.owed // pool.agents  # Episodes.
        if self.owed * seats > _MAX_EPISODES:
            raise InvalidRequest(
                f"episodes_per_env may be at most {_MAX_EPISODES // (num_envs * seats):,} for "
                f"this pool, since every score is kept, not {episodes_per_env:,}"
            )
        shape = (num_envs, episodes_per_env)
        self.returns = np.full(shape + ((seats,) if seats > 1 else ()), np.nan)
        self.lengths = np.zeros(shape, np.int64)
        self.counting = np.ones(num_envs, bool)
        self.lost = 0  # Owed episodes that a crash cut short. An env's agents lose one together.
        self._counts = np.zeros(num_envs, np.int64)
        self._agents = pool.agents

    @property
    def played(self) -> int:
        """Episodes, out of `total`."""
        return int(self._counts.sum()) // self._agents

    def add(self, ended: Ended) -> int:
        """Record the episodes that are still owed, and return how many there were."""
        if ended.game_over is not None and np.isnan(ended.returns).any():
            raise InvalidRequest(
                "this pool abandons its games, so they have no scores; use evaluate, or leave out "
                "episodic_life"
            )
        kept = whole_games(ended)
        kept = kept[self.counting[ended.env_ids[kept]]]
        if not len(kept):
            return 0
        ids, returns = ended.env_ids[kept], ended.returns[kept]
        places = ids, self._counts[ids]
        if ended.env_over is not None:
            returns = returns + np.where(self.lengths[places], self.returns[places], 0)
            firsts = np.unique(ids[ended.env_over[kept]] // self._agents) * self._agents
            ids = (firsts[:, None] + np.arange(self._agents)).ravel()
        self.returns[places] = returns
        self.lengths[places] += ended.lengths[kept]
        self._counts[ids] += 1
        self.counting[ids] = self._counts[ids] < self.lengths.shape[1]
        self.owed -= len(ids)
        return len(kept)

    def add_rollout(self, ended: RolloutEnded) -> None:
        """`add` takes one ending of each row at a time, and an env's agents in step."""
        ended = structs.replace(ended, obs=None, mask=None, mask_bits=None, player=None)
        left = np.arange(len(ended.env_ids))
        if ended.env_over is not None:
            for in_step in np.split(left, np.flatnonzero(np.diff(ended.steps)) + 1):
                self.add(rows.take(ended, in_step))
            return
        while len(left := left[self.counting[ended.env_ids[left]]]):
            firsts = np.unique(ended.env_ids[left], return_index=True)[1]
            self.add(rows.take(ended, left[firsts]))
            left = np.delete(left, firsts)

    def lose(self, ids: NDArray[np.int64]) -> None:
        """Forget these rows' unfinished episodes."""
        ids = ids[self.counting[ids]]
        self.returns[ids, self._counts[ids]] = np.nan
        self.lengths[ids, self._counts[ids]] = 0
        self.lost += len(np.unique(ids // self._agents))
