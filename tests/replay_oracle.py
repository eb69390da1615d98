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
    extras: Any = None


class Chain(NamedTuple):
    """One seat's decisions in a stretch of an episode. There is a view after each of them."""

    player: Any
    steps: list
    paid: list
    views: list
    first: bool
    terminated: bool
    truncated: bool


def pick(value, row):
    """One row of an array, dict or tuple, as something hashable that keeps its dtype."""
    if isinstance(value, dict):
        return tuple((name, pick(value[name], row)) for name in sorted(value))
    if isinstance(value, tuple):
        return tuple(pick(each, row) for each in value)
    return None if value is None else (value.dtype.name, value.shape[1:], value[row].tobytes())


def chains_of(steps, last, seats, first, terminated, truncated):
    """Of one episode, or of a stretch of one that ends at the view `last`."""
    for seat in range(seats):
        turns = [t for t, step in enumerate(steps) if step.view.player == seat]
        views = [steps[t].view for t in turns]
        paid = [
            sum(step.rewards[seat] for step in steps[start:stop])
            for start, stop in zip(turns, [*turns[1:], len(steps)], strict=False)
        ]
        if ends := terminated or last.player == seat:
            views.append(last)
        own = [steps[t] for t in turns][: max(0, len(views) - 1)]
        player = seat if seats > 1 else None
        yield Chain(player, own, paid, views, first, bool(terminated), bool(truncated and ends))


def mask_after(view, terminal):
    mask = view.mask
    return (True,) * len(mask) if mask is not None and (terminal or not any(mask)) else mask


def fold(chain, n, gamma):
    """Its rows."""
    for i, step in enumerate(chain.steps):
        k = min(n, len(chain.steps) - i)
        after = chain.views[i + k]
        reward = sum(gamma**j * chain.paid[i + j] for j in range(k))
        terminal = chain.terminated and i + k == len(chain.steps)
        numbers = float(np.float32(reward)), float(np.float32(0 if terminal else gamma**k))
        mask = mask_after(after, terminal)
        yield step.view.obs, step.action, *numbers, after.obs, mask, step.extras, chain.player


def runs(chain, length):
    """Its sequences, without their padding."""
    count = len(chain.steps)
    steps = [
        (
            *(step.view.obs, step.action, float(np.float32(chain.paid[i]))),
            *(chain.terminated and i == count - 1, chain.truncated and i == count - 1),
            *(step.view.mask, step.extras),
        )
        for i, step in enumerate(chain.steps)
    ]
    for start in range(count):
        stop = min(start + length, count)
        after = chain.views[stop]
        mask = mask_after(after, chain.terminated and stop == count)
        yield tuple(steps[start:stop]), chain.first and not start, after.obs, mask, chain.player


def random_extras(rng, count):
    return {"log_prob": rng.random(count), "hidden": rng.random((count, 3, 2), np.float32).mT}


class Journal:
    """Plays a pool at random, with random `extras` if asked, and keeps every episode whole."""

    def __init__(self, pool, n, gamma, seed=0, extras=False):
        self.pool, self.n, self.gamma, self._extras = pool, n, gamma, extras
        self.rows, self.chains = Counter(), []
        self._first = np.ones(pool.num_envs, bool)  # Whether the open steps start an episode.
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

    def cut(self, envs=None, resets=False):
        """Call it before whatever breaks these envs' episodes off."""
        for env in range(self.pool.num_envs) if envs is None else envs:
            first = resets or (self._first[env] and not self._open[env])
            self._end(env, self._view(self.batch, env), False, False)
            self._first[env] = first
        return self

    def lose(self, envs):
        """Keep only the rows of these envs that had all their steps."""
        for env in envs:
            steps, self._open[env] = self._open[env], []
            last, first = self._view(self.batch, env), self._first[env]
            (chain,) = chains_of(steps, last, 1, first, False, False)
            kept = max(0, len(steps) - self.n + 1)
            self.rows.update(list(fold(chain, self.n, self.gamma))[:kept])
            # Only a one-step row knows the view right after it.
            self.chains.append(chain._replace(steps=chain.steps[: max(0, kept - (self.n > 1))]))
            self._first[env] = True

    def sequences(self, length):
        return {run for chain in self.chains for run in runs(chain, length)}

    def close(self):
        self.cut().pool.close()
        return self.rows

    def _choose(self):
        if (mask := self.batch.mask) is None:
            return self._space.sample()
        return np.argmax(mask * self._rng.uniform(1, 2, mask.shape), axis=1)

    def _step(self, actions):
        extras = random_extras(self._rng, len(actions)) if self._extras else None
        before, after = self.batch, self.pool.step(actions, extras=extras)
        actions = actions if actions.dtype.kind == "f" else actions.astype(np.int64)
        reward = after.reward if after.exact_reward is None else after.exact_reward
        lost = np.zeros_like(self._over) if after.restarted is None else after.restarted
        self.lose(np.flatnonzero(lost))
        for env in np.flatnonzero(~self._over & ~lost):
            rewards = np.atleast_1d(reward[env]).tolist()
            step = Step(self._view(before, env), pick(actions, env), rewards, pick(extras, env))
            self._open[env].append(step)
        for row, env in enumerate(after.ended.env_ids):
            self._end(
                env, self._view(after.ended, row), after.terminated[env], after.truncated[env]
            )
            self._first[env] = True
        self.see(after)

    def _view(self, batch, row):
        mask = None if batch.mask is None else tuple(batch.mask[row].tolist())
        player = batch.player[row] if self.pool.seats > 1 else 0
        return View(pick(batch.obs, row), mask, int(player))

    def _end(self, env, last, terminated, truncated):
        steps, self._open[env] = self._open[env], []
        first = bool(self._first[env])
        for chain in chains_of(steps, last, self.pool.seats, first, terminated, truncated):
            self.chains.append(chain)
            self.rows.update(fold(chain, self.n, self.gamma))


def rows_of(sample):
    return [
        (
            pick(sample.obs, i),
            pick(sample.action, i),
            float(sample.reward[i]),
            float(sample.discount[i]),
            pick(sample.next_obs, i),
            None if sample.next_mask is None else tuple(sample.next_mask[i].tolist()),
            pick(sample.extras, i),
            None if sample.player is None else int(sample.player[i]),
        )
        for i in range(len(sample.ids))
    ]


def sequences_of(drawn):
    """As `runs` gives them. The padding must come last, and be blank."""

    def at(value, i):
        if isinstance(value, dict | tuple):
            names = sorted(value) if isinstance(value, dict) else range(len(value))
            parts = [at(value[name], i) for name in names]
            return dict(zip(names, parts, strict=True)) if isinstance(value, dict) else tuple(parts)
        if value is not None:
            assert not value[i][~drawn.valid[i]].any()
            return value[i]
        return None

    def bools(mask):
        return None if mask is None else tuple(mask.tolist())

    assert drawn.mask is None or drawn.mask[~drawn.valid].all()
    for i, count in enumerate(drawn.valid.sum(axis=1)):
        assert count and drawn.valid[i, :count].all()
        obs, action, extras = (at(each, i) for each in (drawn.obs, drawn.action, drawn.extras))
        numbers = [
            at(each, i).tolist() for each in (drawn.reward, drawn.terminated, drawn.truncated)
        ]
        steps = tuple(
            (
                *(pick(obs, t), pick(action, t), *(each[t] for each in numbers)),
                *(None if drawn.mask is None else bools(drawn.mask[i, t]), pick(extras, t)),
            )
            for t in range(count)
        )
        mask = None if drawn.next_mask is None else bools(drawn.next_mask[i])
        player = None if drawn.player is None else int(drawn.player[i])
        yield steps, bool(drawn.first[i]), pick(drawn.next_obs, i), mask, player


def stored_sequences(replay, length):
    """Every sequence, while priorities are equal."""
    return set(sequences_of(replay.sample_sequences(len(replay), length)))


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


def process_pid(client, name):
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
