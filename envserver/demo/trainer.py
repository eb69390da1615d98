"""Pool -> rollouts -> updates, until the policy balances; then a test on fresh episodes."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

import msgspec
import numpy as np

import envserver
from envserver.demo.learner import Floats, Learner, Rollout

ENV = "CartPole-v1"
BEST_RETURN = 500
PASS_MARK = 475
TEST_EPISODES = 256

_NUM_ENVS = 1024
_ROLLOUT_STEPS = 32
_GOOD_ENOUGH = 490


class Progress(msgspec.Struct, frozen=True):
    """Where a trainer stands. A verdict's `mean_return` is that of the test episodes."""

    state: Literal["training", "learned", "failed"]
    transport: str
    updates: int
    steps: int
    seconds: float
    mean_return: float

    def describe(self) -> str:
        """One line for a person."""
        effort = f"{self.steps:,} steps in {self.seconds:.1f} s"
        if self.state == "training":
            return f"mean return {self.mean_return:5.1f} after {effort}"
        verdict = "learned" if self.state == "learned" else "did not learn"
        score = f"mean return {self.mean_return:.1f} on {TEST_EPISODES} fresh episodes"
        return f"{verdict} {ENV}: {score} (pass mark {PASS_MARK}), after {effort}"


def train(client: envserver.Client, label: str, seed: int, max_updates: int) -> Iterator[Progress]:
    """Yield the progress after each update, and last the verdict."""
    rng = np.random.default_rng(seed)
    training_seed, test_seed = rng.choice(2**31, size=2, replace=False).tolist()
    learner = Learner(obs_size=4, rng=rng)
    with contextlib.closing(client.open(ENV, num_envs=_NUM_ENVS, label=label)) as pool:
        collector = Collector(pool, training_seed)
        start = time.monotonic()
        for updates in range(1, max_updates + 1):
            learner.update(collector.collect(learner))
            steps, seconds = updates * _ROLLOUT_STEPS * _NUM_ENVS, time.monotonic() - start
            mean_return = collector.mean_return()
            progress = Progress("training", pool.transport, updates, steps, seconds, mean_return)
            yield progress
            # Finished episodes are those of earlier policies, so try this one before stopping.
            if (
                mean_return >= _GOOD_ENOUGH
                and _score(client, label, learner, training_seed + updates) >= _GOOD_ENOUGH
            ):
                break
    mean_return = _score(client, label, learner, test_seed)
    state = "learned" if mean_return >= PASS_MARK else "failed"
    yield msgspec.structs.replace(progress, state=state, mean_return=mean_return)


def _score(client: envserver.Client, label: str, learner: Learner, seed: int) -> float:
    with contextlib.closing(client.open(ENV, num_envs=TEST_EPISODES, label=label)) as pool:
        scores = envserver.evaluate(
            pool, lambda batch: learner.best(batch.obs), 1, seed=seed, progress=False
        )
    return float(scores.returns.mean())


class Collector:
    """Acts for one buffer while the workers step the other."""

    def __init__(self, pool: envserver.Pool, seed: int) -> None:
        self._pool = pool
        self._obs: Floats = pool.reset(seed=seed).obs
        self._latest_returns = np.full(pool.num_envs, np.nan)

    def mean_return(self) -> float:
        """Over each env's latest finished episode."""
        return float(np.nanmean(self._latest_returns))

    def collect(self, learner: Learner) -> Rollout:
        """Take the next steps of every env."""
        shape = (_ROLLOUT_STEPS, self._pool.num_envs)
        obs = np.empty((shape[0] + 1, *self._obs.shape))
        rollout = Rollout(
            obs=obs[:-1],
            action=np.empty(shape, bool),
            reward=np.empty(shape),
            next_obs=np.empty_like(obs[1:]),
            terminated=np.empty(shape, bool),
            ended=np.empty(shape, bool),
        )
        obs[0] = self._obs
        for step in range(_ROLLOUT_STEPS + 1):
            for buffer, rows in enumerate(self._pool.buffer_slices):
                if step > 0:
                    batch = self._pool.recv(buffer)
                    obs[step, rows] = batch.obs
                    self._record(batch, rollout, step - 1, rows)
                if step < _ROLLOUT_STEPS:
                    rollout.action[step, rows] = learner.sample(obs[step, rows])
                    self._pool.send(buffer, rollout.action[step, rows].astype(np.int64))
        self._obs = obs[-1]
        return rollout

    def _record(self, batch: envserver.Batch, rollout: Rollout, step: int, rows: slice) -> None:
        rollout.reward[step, rows] = batch.reward
        rollout.terminated[step, rows] = batch.terminated
        rollout.ended[step, rows] = batch.terminated | batch.truncated
        rollout.next_obs[step, rows] = batch.obs
        rollout.next_obs[step, batch.ended.env_ids] = batch.ended.obs
        self._latest_returns[batch.ended.env_ids] = batch.ended.returns
