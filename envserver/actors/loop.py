"""recv -> count -> experience callback -> policy -> send, for each buffer in turn."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import structs

from envserver.actors import rows
from envserver.actors.experience import VIEW, Experience, Flags, Sent, outcome
from envserver.actors.gate import Gate
from envserver.actors.quota import Quota, whole_games
from envserver.actors.seats import Policy, split
from envserver.pool.batch import Batch
from envserver.pool.pool import Pool
from envserver.protocol.errors import CallOrderError, EnvServerError

log = logging.getLogger("envserver.actors")

OnExperience = Callable[[Experience], object]


class Loop:
    """Runs on one thread. Any other may read the counters and use the gate."""

    def __init__(
        self, pool: Pool, policy: Policy, quota: Quota | None, on_experience: OnExperience | None
    ) -> None:
        self.gate = Gate()
        self.loops = self.steps = self.episodes = 0
        self._pool, self._policy, self._quota = pool, policy, quota
        self._on_experience = on_experience and self.gate.unblocking(on_experience)
        self._mode = pool.plan.autoreset
        self._action_space = pool.plan.spec.action.stands_for or pool.plan.spec.action
        self._agents_may_leave = pool.plan.spec.agents_may_leave
        self._tracing = False
        self._sent = Sent(pool.num_envs, first_ready=bool(pool.batch_size))

    def run(self, whole: Batch | None = None) -> None:
        """Until the quota is met or the gate says to stop. The pool is left idle.

        Given a batch of the whole pool to start from, it steps all buffers at once.
        """
        self._tracing = log.isEnabledFor(logging.DEBUG)
        self.gate.enter()
        try:
            if whole or self._mode == "disabled":  # Its resets need an idle pool.
                self._run_whole_pool(whole or self._show_state(self._pool.reset))
            else:
                self._run_buffers()
        except Exception:
            with contextlib.suppress(EnvServerError):
                self._pool.drain()
            raise
        finally:
            self.gate.leave()
            self._trace("ended after %d loops and %d steps", self.loops, self.steps)

    def _show_state(self, reset: Callable[..., Any]) -> Any:
        """A reset of no env shows them as they stand; a new pool needs a real one."""
        self._pool.drain()
        try:
            return reset(where=np.zeros(self._pool.num_envs, bool))
        except CallOrderError:
            return reset()

    def _run_whole_pool(self, batch: Batch) -> None:
        while self._observe(batch):
            if self._mode == "disabled":
                batch = self._reset_finished(batch)
            batch = self._act(batch, self._pool.step)

    def _run_buffers(self) -> None:
        pool, buffers = self._pool, len(self._pool.buffer_slices)
        if len(pool.in_flight) < buffers:
            self._show_state(pool.async_reset)
        watched = self._quota or self._on_experience or self._tracing or self._agents_may_leave
        plain = not watched and self._mode == "same_step" and pool.plan.on_crash == "raise"
        while self._observe(batch := pool.recv()):
            self._act(batch, functools.partial(pool.send, batch.buffer))
            if plain and self.loops == buffers and not pool.batch_size:
                self._run_plainly()
                break
        while pool.in_flight:
            self._account(pool.recv())

    def _run_plainly(self) -> None:
        """`_observe` and `_act` where every row counts. A turn may take only microseconds."""
        recv, send, policy, gate = self._pool.recv, self._pool.send, self._policy, self.gate
        while not gate.attention or self._may_go_on():
            batch = recv()
            self.steps += len(batch.env_ids)
            if len(batch.ended.rows):
                self.episodes += len(whole_games(batch.ended))
            if type(actions := policy(batch)) is tuple:
                actions, extras = self._split(actions)
                send(batch.buffer, actions, extras=extras)
            else:
                send(batch.buffer, actions)
            self.loops += 1

    def _observe(self, batch: Batch) -> bool:
        """Take in a batch, and say whether to act on it."""
        self._account(batch)
        if self._quota and not self._quota.owed:
            return False
        return not self.gate.attention or self._may_go_on()

    def _may_go_on(self) -> bool:
        if not self.gate.stopping:
            self._trace("paused")
            self.gate.leave()
            self.gate.enter()
        return not self.gate.stopping

    def _account(self, batch: Batch) -> None:
        self._trace("buffer %s: observed %d endings", batch.buffer, len(batch.ended.rows))
        quota, experience = self._quota, None
        counted = quota.counting[batch.env_ids] if quota else None
        if batch.restarted is not None:
            if quota:
                quota.lose(batch.env_ids[batch.restarted])
            counted = _both(counted, ~batch.restarted)
        if sent := self._sent.pop(batch):
            decision, live = sent
            real = counted if live is None else _both(counted, live)
            self.steps += len(batch.env_ids) if real is None else int(np.count_nonzero(real))
            experience = outcome(decision, batch, real) if decision else None
        if len(batch.ended.rows):
            self.episodes += quota.add(batch.ended) if quota else len(whole_games(batch.ended))
            self._trace("buffer %s: finished episodes, %d so far", batch.buffer, self.episodes)
        if experience and self._on_experience and len(experience.env_ids):
            self._trace("buffer %s: handing over experience", batch.buffer)
            self.gate.leave()  # It may wait on the thread that is pausing, as a full queue does.
            self._on_experience(experience)
            self.gate.enter()

    def _act(self, batch: Batch, send: Callable[..., Any]) -> Any:
        live = ~_awaiting_reset(batch) if self._mode == "next_step" else None
        if self._agents_may_leave:
            live = rows.on_host("alive", batch.alive).copy()
        # Copied before the policy or the next step can change it.
        decision = rows.copy_fields(batch, VIEW) if self._on_experience else None
        self._trace("buffer %s: calling the policy on %d envs", batch.buffer, len(batch.env_ids))
        actions, extras = self._split(self._policy(batch))
        if decision:
            actions = decision["action"] = rows.copy_actions("actions", actions, self._action_space)
        self.loops += 1
        self._trace("buffer %s: acting", batch.buffer)
        result = send(actions, extras=extras)
        self._sent.put(batch, decision, live)  # Only once the pool has checked the actions.
        return result

    def _split(self, decided: Any) -> tuple[Any, Any]:
        """A pool with no replay drops the extras, so that one policy can train and be evaluated."""
        actions, extras = split(decided, self._action_space)
        return actions, extras if self._pool.feeds_replay else None

    def _reset_finished(self, batch: Batch) -> Batch:
        """The batch as same-step autoreset would have given it."""
        if not (finished := self._due_for_reset(batch)).any():
            return batch
        kept = rows.copy_fields(batch, rows.STEP_RESULTS)
        kept.update(ended=batch.ended, info=batch.info)
        while finished.any():  # More than once only if a worker is lost meanwhile.
            self._account(batch := self._pool.reset(where=finished))
            if batch.info is not None:
                kept["info"] = rows.merge_infos(kept["info"], batch.info, finished)
            finished = self._due_for_reset(batch)
            if batch.restarted is not None:
                kept["restarted"] |= batch.restarted
                rows.assign(kept["truncated"], np.flatnonzero(batch.restarted), True)
        return structs.replace(batch, **kept)

    def _due_for_reset(self, batch: Batch) -> Flags:
        if not self._agents_may_leave:
            return rows.finished(batch)
        by_env = rows.on_host("alive", batch.alive).reshape(-1, self._pool.agents)
        return np.repeat(~by_env.any(axis=1), self._pool.agents)

    def _trace(self, message: str, *values: object) -> None:
        if self._tracing:
            log.debug("%s: " + message, self._pool.plan.env, *values)


def _both(flags: Flags | None, others: Flags) -> Flags:
    return others if flags is None else flags & others


def _awaiting_reset(batch: Batch) -> Flags:
    finished = rows.finished(batch)
    if batch.ended.game_over is not None:
        finished[batch.ended.rows] = rows.on_host("game_over", batch.ended.game_over)
    return finished
