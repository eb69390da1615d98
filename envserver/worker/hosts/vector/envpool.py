"""`envpool:ID`: a pool of EnvPool's for each run, whose arrays are copied to the run's rows.

It is driven by the calls under its Gymnasium interface, which take and give plain lists of arrays.
"""

import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver._native.python_driver import PythonDriver
from envserver.protocol.spec import Plan
from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.gymnasium.making import Maker
from envserver.worker.hosts.vector.envpool_spec import MASK, PLAYER, Task
from envserver.worker.hosts.whole_runs import Columns, Flags, Run, WholeRuns

_Ids = NDArray[np.int32]
_Arrays = dict[str, NDArray[Any]]

_SEEDS = 2**31  # EnvPool's are int32.
# A pool of envs with several players answers only in whole batches, so spare envs are reset to fill
# them up. Where most steps are followed by a few resets, batches are this small.
_SMALL_BATCH = 32


class _Pool:
    """`count` envs, any of which can be stepped or reset."""

    def __init__(self, task: Task, seeds: list[int], resets_often: bool) -> None:
        self.count = len(seeds)
        self.ids = np.arange(self.count, dtype=np.int32)
        self.awaiting = np.zeros(self.count, bool)  # Envs whose next step is EnvPool's autoreset.
        self._task, self._players = task, task.players
        small = task.players > 1 and resets_often
        self._batch = min(self.count, _SMALL_BATCH) if small else self.count
        spares = self._batch - 1 if task.players > 1 else 0
        self._spares = np.arange(self.count, self.count + spares, dtype=np.int32)
        self._pool = task.make(seeds + [0] * spares, self._batch)
        self._names: list[str] = self._pool._state_keys

    def step(self, ids: _Ids, actions: NDArray[Any]) -> _Arrays:
        actors = ids if len(actions) == len(ids) else ids.repeat(self._players)
        self._pool._send([ids, actors, actions])
        return self._receive(ids)

    def reset(self, ids: _Ids) -> _Arrays:
        self._pool._reset(ids)
        return self._receive(ids)

    def close(self) -> None:
        self._pool.close()

    def _receive(self, ids: _Ids) -> _Arrays:
        if self._players == 1:
            return dict(zip(self._names, self._pool._recv(), strict=True))
        if missing := -len(ids) % self._batch:
            self._pool._reset(self._spares[:missing])
        batches = [self._pool._recv() for _ in range(0, len(ids), self._batch)]
        arrays = {
            name: (parts[0] if len(parts) == 1 else np.concatenate(parts))[
                : len(ids) * (self._players if self._task.is_per_player(name) else 1)
            ]
            for name, *parts in zip(self._names, *batches, strict=True)
        }
        if not np.array_equal(arrays["info:players.env_id"], ids.repeat(self._players)):
            raise Fault("did not answer with a row for each player of each env, in order")
        return arrays


class EnvPools(WholeRuns):
    """EnvPool takes seeds only as it makes its envs, so they are made at each seeded reset."""

    _culprit = "EnvPool, from env {} on,"

    def __init__(self, maker: Maker, plan: Plan, columns: Columns) -> None:
        super().__init__(maker, plan, columns)
        self._task = task = Task(maker)
        self._copies = [(f"obs.{number}", name) for number, name in enumerate(task.leaves)]
        self._copies += [(f"info.{number}", name) for number, name in enumerate(task.infos)]
        self._per_player = set(filter(task.is_per_player, task.arrays))
        self._done: Flags = np.zeros(0, bool)  # The envs that EnvPool reset in the latest step.

    def _make_run(self, run: Run, replacing: bool) -> None:
        """Not until its first reset, which may bring seeds."""

    def _step(self, driver: PythonDriver, run: Run) -> None:
        pool: Any = self.envs[run.first]
        task, ids = self._task, pool.ids
        actions = run.rows["action"].astype(task.action_dtype).reshape(-1, *task.action_shape)
        if (sitting_out := run.idle & ~pool.awaiting).any():  # EnvPool did not end their episodes.
            ids = ids[~sitting_out]
            actions = actions[self._rows(ids)]
        self._done = pool.awaiting.copy()
        if not len(ids):
            return
        arrays = pool.step(ids, actions)
        rows = self._show(run, ids, arrays)
        done, truncated = (self._by_row(arrays, name) for name in ("done", "trunc"))
        run.reward.reshape(run.count, -1)[rows] = arrays["reward"].reshape(len(done), -1)
        run.terminated[rows], run.truncated[rows] = done & ~truncated, truncated
        pool.awaiting[ids] = arrays["done"]

    def _reset(self, driver: PythonDriver, run: Run, is_autoreset: bool) -> None:
        wanted = run.reset != 0
        if is_autoreset:
            wanted &= ~self._done
        else:
            self._seed(run)
        if len(ids := np.flatnonzero(wanted).astype(np.int32)):
            pool: Any = self.envs[run.first]
            self._show(run, ids, pool.reset(ids))
            pool.awaiting[ids] = False
        if is_autoreset and self._task.takes_turns:  # The runner has put seat 0 in their place.
            run.rows["player"][:] = run.rows[f"info.{self._task.infos.index(PLAYER)}"]

    def _seed(self, run: Run) -> None:
        seeds = run.seeds()
        if run.first in self.envs and all(seed is None for seed in seeds):
            return
        if not run.reset.all():
            raise Fault("takes seeds only for all of its envs at once")
        self.close(run.first)
        drawn = [secrets.randbelow(_SEEDS) if seed is None else seed % _SEEDS for seed in seeds]
        pool: Any = _Pool(self._task, drawn, self._plan.autoreset != "next_step")
        self.envs[run.first] = pool

    def _rows(self, ids: _Ids) -> Any:
        agents = self._spec.row_multiple
        return ids if agents == 1 else (ids[:, None] * agents + np.arange(agents)).ravel()

    def _by_row(self, arrays: _Arrays, name: str) -> NDArray[Any]:
        agents = self._spec.row_multiple
        shared = agents > 1 and name not in self._per_player
        return arrays[name].repeat(agents, axis=0) if shared else arrays[name]

    def _show(self, run: Run, ids: _Ids, arrays: _Arrays) -> Any:
        """Returns their rows."""
        rows = slice(None) if len(ids) == len(run.idle) else self._rows(ids)
        if self._task.takes_turns:
            run.rows["player"][rows] = arrays[PLAYER]
            movers = np.arange(len(ids)) * self._task.players + arrays[PLAYER]
            for name in self._per_player.intersection(self._task.leaves):
                arrays[name] = arrays[name][movers]
        count = len(ids) * self._spec.row_multiple
        for column, name in self._copies:
            target = run.rows[column]
            target[rows] = self._by_row(arrays, name).reshape(count, *target.shape[1:])
        if self._mask_size:
            run.show_masks(self._by_row(arrays, MASK).reshape(count, -1), rows)
        return rows
