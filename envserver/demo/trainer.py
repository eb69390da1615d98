"""Pool -> rollouts -> updates, until the policy balances; then a test on fresh episodes."""

import time
from collections.abc import Iterator
from typing import Literal

import msgspec
import numpy as np

import envserver
from envserver.demo.learner import Learner, Rollout

ENV = "CartPole-v1"
BEST_RETURN = 500
PASS_MARK = 475
TEST_EPISODES = 256

_NUM_ENVS = 1024
_ROLLOUT_STEPS = 32
_GOOD_ENOUGH = 490
_UPDATES_PER_LINE = 5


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

    def print_lines(self, label: str) -> None:
        """Print the transport at the start, then every few updates, and the verdict."""
        name = label if label.isprintable() else ascii(label)
        if self.state == "training" and self.updates == 1:
            print(f"{name}: transport {self.transport}", flush=True)
        if self.state != "training" or self.updates % _UPDATES_PER_LINE == 1:
            print(f"{name}: {self.describe()}", flush=True)


def train(client: envserver.Client, label: str, seed: int, max_updates: int) -> Iterator[Progress]:
    """Yield the progress after each update, and last the verdict."""
    rng = np.random.default_rng(seed)
    training_seed, test_seed = rng.choice(2**31, size=2, replace=False).tolist()
    learner = Learner(obs_size=4, rng=rng)
    with client.open(ENV, num_envs=_NUM_ENVS, label=label) as pool:
        rollouts = collect(pool, learner, training_seed)
        start = time.monotonic()
        for updates in range(1, max_updates + 1):
            learner.update(next(rollouts))
            steps, seconds = updates * _ROLLOUT_STEPS * _NUM_ENVS, time.monotonic() - start
            mean_return = float(np.nanmean(pool.last_episodes().returns))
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
    with client.open(ENV, num_envs=TEST_EPISODES, label=label) as pool:
        scores = envserver.evaluate(
            pool, lambda batch: learner.best(batch.obs), 1, seed=seed, progress=False
        )
    return float(scores.returns.mean())


def collect(pool: envserver.Pool, learner: Learner, seed: int) -> Iterator[Rollout]:
    """Reset the pool, and go on yielding the next steps of every env under the latest policy."""
    obs = pool.reset(seed=seed).obs.astype(float)
    while True:
        steps = []
        for _ in range(_ROLLOUT_STEPS):
            action = learner.sample(obs)
            batch = pool.step(action.astype(np.int64))
            next_obs, ended = batch.obs.astype(float), batch.terminated | batch.truncated
            next_obs[batch.ended.rows] = batch.ended.obs
            steps.append((obs, action, batch.reward, next_obs, batch.terminated, ended))
            obs = batch.obs.astype(float)
        yield Rollout(*map(np.stack, zip(*steps, strict=True)))
