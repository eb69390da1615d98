"""The rows that a replay should hold, worked out by brute force from what a trainer saw."""

import contextlib
import os
import secrets
import signal
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector.utils import batch_space

from tests.support import eventually, is_gone


class View(NamedTuple):
    obs: Any
    mask: Any
    player: int


class Step(NamedTuple):
    view: View
    action: Any
    rewards: list


def pick(value, row):
    """One row of an array, dict or tuple, as something hashable that keeps its dtype."""
    if isinstance(value, dict):
        return tuple((name, pick(value[name], row)) for name in sorted(value))
    if isinstance(value, tuple):
        return tuple(pick(each, row) for each in value)
    return None if value is None else (value.dtype.name, value.shape[1:], value[row].tobytes())


def fold(steps, last, terminated, n, gamma, seats):
    """The rows of one episode, or of a stretch of one that ends at the view `last`."""
    for seat in range(seats):
        turns = [t for t, step in enumerate(steps) if step.view.player == seat]
        views = [steps[t].view for t in turns]
        paid = [
            sum(step.rewards[seat] for step in steps[start:stop])
            for start, stop in zip(turns, [*turns[1:], len(steps)], strict=False)
        ]
        if terminated or last.player == seat:
            views.append(last)
        for i in range(len(views) - 1):
            k = min(n, len(views) - 1 - i)
            after = views[i + k]
            reward = sum(gamma**j * paid[i + j] for j in range(k))
            discount = 0.0 if terminated and i + k == len(turns) else gamma**k
            mask = after.mask
            if mask is not None and (discount == 0 or not any(mask)):
                mask = (True,) * len(mask)
            numbers = float(np.float32(reward)), float(np.float32(discount))
            player = seat if seats > 1 else None
            yield views[i].obs, steps[turns[i]].action, *numbers, after.obs, mask, player


class Journal:
    """Plays a pool at random, and keeps every episode whole."""

    def __init__(self, pool, n, gamma, seed=0):
        self.pool, self.n, self.gamma = pool, n, gamma
        self.rows = Counter()
        self._rng = np.random.default_rng(seed)
        self._space = batch_space(pool.action_space, pool.num_envs)
        self._space.seed(seed)
        self._open = [[] for _ in range(pool.num_envs)]
        self.see(pool.reset(seed=seed))

    def see(self, batch):
        self.batch = batch
        self._over = batch.terminated | batch.truncated
        self._over &= self.pool.plan.autoreset != "same_step"

    def play(self, steps, actions=None):
        for _ in range(steps):
            if self.pool.plan.autoreset == "disabled" and self._over.any():
                self.see(self.pool.reset(where=self._over))
            self._step(self._choose() if actions is None else np.asarray(actions))
        return self

    def cut(self, envs=None):
        """Call it before whatever breaks these envs' episodes off."""
        for env in range(self.pool.num_envs) if envs is None else envs:
            self._end(env, self._view(self.batch, env), False)
        return self

    def lose(self, envs):
        """Keep only the rows of these envs that had all their steps."""
        for env in envs:
            steps, self._open[env] = self._open[env], []
            rows = list(fold(steps, self._view(self.batch, env), False, self.n, self.gamma, 1))
            self.rows.update(rows[: max(0, len(steps) - self.n + 1)])

    def close(self):
        self.cut().pool.close()
        return self.rows

    def _choose(self):
        if (mask := self.batch.mask) is None:
            return self._space.sample()
        return np.argmax(mask * self._rng.uniform(1, 2, mask.shape), axis=1)

    def _step(self, actions):
        before, after = self.batch, self.pool.step(actions)
        actions = actions if actions.dtype.kind == "f" else actions.astype(np.int64)
        reward = after.reward if after.exact_reward is None else after.exact_reward
        lost = np.zeros_like(self._over) if after.restarted is None else after.restarted
        self.lose(np.flatnonzero(lost))
        for env in np.flatnonzero(~self._over & ~lost):
            rewards = np.atleast_1d(reward[env]).tolist()
            self._open[env].append(Step(self._view(before, env), pick(actions, env), rewards))
        for row, env in enumerate(after.ended.env_ids):
            self._end(env, self._view(after.ended, row), after.terminated[env])
        self.see(after)

    def _view(self, batch, row):
        mask = None if batch.mask is None else tuple(batch.mask[row].tolist())
        player = batch.player[row] if self.pool.seats > 1 else 0
        return View(pick(batch.obs, row), mask, int(player))

    def _end(self, env, last, terminated):
        steps, self._open[env] = self._open[env], []
        self.rows.update(fold(steps, last, terminated, self.n, self.gamma, self.pool.seats))


def rows_of(sample):
    return [
        (
            pick(sample.obs, i),
            pick(sample.action, i),
            float(sample.reward[i]),
            float(sample.discount[i]),
            pick(sample.next_obs, i),
            None if sample.next_mask is None else tuple(sample.next_mask[i].tolist()),
            None if sample.player is None else int(sample.player[i]),
        )
        for i in range(len(sample.ids))
    ]


def by_id(replay):
    """Every row. While priorities are equal, each slice of a stratified sample is one row."""
    sample = replay.sample(len(replay))
    rows = dict(zip(sample.ids.tolist(), rows_of(sample), strict=True))
    assert len(rows) == len(replay)
    return rows


def stored(replay):
    return Counter(by_id(replay).values())


def add_numbered(replay, first, count, errors=None):
    """Rows whose every field follows from their number."""
    numbers = np.arange(first, first + count)
    obs = np.stack([numbers, -numbers], axis=1).astype(np.float32)
    replay.add(obs, numbers % 5, numbers / 2, obs + 1, 0.5, errors=errors)


def numbers_of(sample):
    """Those of rows from `add_numbered`, which must be whole."""
    numbers = sample.obs[:, 0].astype(np.int64)
    assert np.array_equal(sample.obs[:, 1], -numbers)
    assert np.array_equal(sample.next_obs, sample.obs + 1)
    assert np.array_equal(sample.action, numbers % 5)
    assert np.array_equal(sample.reward, numbers / 2)
    assert (sample.discount == 0.5).all()
    return numbers


def status_of(client, name):
    return next((each for each in client.status()["replays"] if each["name"] == name), {})


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: is_gone(pid))


def keeper_pid(client, name):
    return eventually(lambda: status_of(client, name)["pid"])


@contextlib.contextmanager
def replay_maker(client):
    """Gives create_replay without its name, and afterwards deletes what that made."""
    made = []

    def make(capacity=100_000, **parameters):
        made.append(client.create_replay(secrets.token_hex(6), capacity, **parameters))
        return made[-1]

    yield make
    for replay in made:
        if not status_of(client, replay.name).get("pools"):
            replay.delete()
