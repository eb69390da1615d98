"""`evaluate`: unbiased scores for a policy."""

import contextlib
import math
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from envserver.actors.actors import require_free
from envserver.actors.loop import Loop, log
from envserver.actors.quota import Quota
from envserver.actors.seats import Policies, combine
from envserver.pool.policy import Policy
from envserver.pool.pool import Pool
from envserver.pool.seeds import Seed
from envserver.protocol.errors import CallOrderError, EnvServerError, InvalidRequest, WorkerCrashed

_BAR_AFTER_SECONDS = 0.5
_BAR_EVERY_SECONDS = 0.1
_WHOLE_GAMES = "whole_games"
_LEAST_STEPS = 8  # In one rollout.
_MOST_BYTES = 32 << 20  # In one rollout, roughly.
_ROW_BYTES = 32  # Of one step, besides its observation and mask.


class Evaluation(Struct, eq=False):
    """The first episodes of every env."""

    returns: NDArray[np.float64]
    """Shaped (envs, episodes), with a last axis by seat where there are several."""
    lengths: NDArray[np.int64]
    """Shaped (envs, episodes). Where an agent took no part in one, 0, and its return is NaN."""
    lost: int = 0
    """Under on_crash="restart": episodes that a crash cut short, and that were played anew."""
    agents: int = 1
    """Consecutive rows that are one env."""

    @property
    def mean(self) -> Any:
        """The mean return: a number, or an array by seat."""
        return self.returns[self.lengths > 0].mean(axis=0)

    def interval(self, confidence: float = 0.95) -> tuple[Any, Any]:
        """Student's confidence interval for the mean return. One episode leaves it unbounded.

        The agents of one episode share its luck, so together they are one sample.
        """
        if not 0 < confidence < 1:
            raise InvalidRequest(f"confidence must lie between 0 and 1, such as 0.95: {confidence}")
        count, reach = self.lengths.size // self.agents, math.inf
        if count > 1:
            deviations = self.returns - self.mean
            deviations[self.lengths == 0] = 0
            by_env = deviations.reshape(-1, self.agents, *deviations.shape[1:]).sum(axis=1)
            spread = by_env.std(axis=(0, 1), ddof=1)
            error = spread * math.sqrt(count) / np.count_nonzero(self.lengths)
            reach = _student_quantile(confidence, count - 1) * error
        return self.mean - reach, self.mean + reach

    def __repr__(self) -> str:
        columns = np.atleast_1d(self.mean, *self.interval())
        scores = [f"{m:.5g} (95% CI {a:.5g} to {b:.5g})" for m, a, b in zip(*columns, strict=True)]
        if len(scores) > 1:
            scores = [f"for seat {seat}: {score}" for seat, score in enumerate(scores)]
        return f"<mean return {', '.join(scores)}; episodes: {self.lengths.size // self.agents:,}>"


def evaluate(
    pool: Pool,
    policy: Policies | Policy | list[Policy],
    episodes_per_env: int,
    seed: Seed = None,
    *,
    progress: bool | None = None,
) -> Evaluation:
    """Reset the pool, and score the first `episodes_per_env` episodes of every env.

    A function runs on this thread, on batches of the whole pool, so that even one that draws
    random numbers plays the same episodes for any workers and buffers. A Policy runs in the
    workers. Nothing reaches a replay. `progress=None` shows a bar if standard error is a terminal.
    """
    require_free(pool)
    quota = Quota(pool, episodes_per_env)
    given: Any = policy
    seats = given if isinstance(given, list | tuple) else [given]
    in_workers = any(isinstance(each, Policy) for each in seats)
    loop = RolloutLoop(pool, quota) if in_workers else Loop(pool, combine(pool, given), quota, None)
    acting = pool.lent_to(given) if in_workers else contextlib.nullcontext()
    shown = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    bar = _bar(loop, quota, bool(progress)) if shown else contextlib.nullcontext()
    with _playing_whole_games(pool):
        if pool.plan.spec.keeps_score and pool.plan.autoreset == "disabled":
            pool.reset()  # This one may only let a game go on past a lost life.
        first = pool.reset(seed)
        with acting, pool.unrecorded(), bar:
            loop.run(first)
    if quota.lost:
        log.warning("crashes cost %d episodes, so long ones may be under-counted", quota.lost)
    return Evaluation(quota.returns, quota.lengths, quota.lost, pool.agents)


class RolloutLoop:
    """Meets a quota by rollouts, as a Loop does by steps."""

    def __init__(self, pool: Pool, quota: Quota) -> None:
        self._pool, self._quota, self.steps = pool, quota, 0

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
                quota.lose(np.flatnonzero(rollout.restarted))
            quota.add_rollout(rollout.ended)


@contextlib.contextmanager
def _playing_whole_games(pool: Pool) -> Iterator[None]:
    """An env that would end its games early, as Atari's episodic_life does, offers this value."""
    if not pool.plan.spec.keeps_score or _WHOLE_GAMES not in pool.plan.spec.values:
        yield
        return
    pool.drain()
    before: Any = False
    with contextlib.suppress(CallOrderError):  # A pool that was never reset cannot say.
        before = pool.get(_WHOLE_GAMES)
    pool.put(_WHOLE_GAMES, True)
    try:
        yield
        if not pool.get(_WHOLE_GAMES).all():
            raise WorkerCrashed("a restarted worker cut its games short; evaluate again")
    finally:
        with contextlib.suppress(EnvServerError):
            pool.put(_WHOLE_GAMES, before)


@contextlib.contextmanager
def _bar(loop: Loop | RolloutLoop, quota: Quota, asked_for: bool) -> Iterator[None]:
    """A bar that nobody asked for appears only on a long run, and leaves no trace."""
    from rich import progress
    from rich.console import Console

    done = threading.Event()

    def draw() -> None:
        if not asked_for and done.wait(_BAR_AFTER_SECONDS):
            return
        with progress.Progress(
            "evaluating",
            progress.BarColumn(),
            "{task.completed:,}/{task.total:,} episodes, {task.fields[steps]:,} steps",
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=not asked_for,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            task, over = bar.add_task("", total=quota.total, steps=0), False
            while not over:
                over = done.wait(_BAR_EVERY_SECONDS)
                bar.update(task, completed=quota.played, steps=loop.steps, refresh=True)

    thread = threading.Thread(target=draw, name="envserver-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _student_quantile(confidence: float, freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the density is cos(angle) ** (freedom - 1)."""
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    mass = np.append(0, np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, angles))
