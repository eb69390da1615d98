"""What PettingZoo's two interfaces share: their spec, and how an agent's view reaches a row."""

import abc
from typing import Any

from msgspec.structs import replace

from envserver._native.python_driver import PythonDriver
from envserver.protocol.spec import MAX_SEATS, EnvSpec
from envserver.worker.hosts.gymnasium import masks
from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.gymnasium.spec import mask_room
from envserver.worker.hosts.pettingzoo.agents import Agents
from envserver.worker.hosts.pettingzoo.padding import Fit
from envserver.worker.hosts.whole_runs import Run, WholeRuns


def complete_spec(spec: EnvSpec, agents: Agents) -> EnvSpec:
    """`spec` is that of `agents` as a Gymnasium env."""
    assert spec.traits
    count, takes_turns = len(agents.names), agents.takes_turns
    if takes_turns and count > MAX_SEATS:
        raise Fault(
            f"has {count} agents that take turns, and the most is {MAX_SEATS}; if they act at "
            "once, open its parallel_env"
        )
    is_masked = masks.can_be_masked(spec) and (
        any(fit.lacks_choices or fit.observes_mask for fit in agents.fits)
        or masks.is_spelt_in(agents.layers)
    )
    return replace(
        spec,
        name=str(agents.metadata.get("name", type(agents.layers[-1]).__name__)),
        seats=count if takes_turns else 1,
        row_multiple=1 if takes_turns else count,
        has_agents=not takes_turns,
        exact_rewards=not takes_turns,
        has_mask=spec.has_mask or is_masked,
        packed_infos_bytes=spec.packed_infos_bytes + is_masked * mask_room(spec),
        states="none",
        why_no_states="PettingZoo gives no way to save an env's state",
        traits=replace(spec.traits, interface="turns" if takes_turns else "parallel"),
    )


class PettingZooEnvs(WholeRuns):
    """A `row` is counted from its run's first."""

    def _make_run(self, run: Run, replacing: bool) -> None:
        # A step's infos, by row. Which of them are final is known only after the time limit.
        self._unsorted: list[tuple[int, dict[Any, Any]]] = []
        wanted = self._spec.row_multiple * self._spec.seats
        for row in range(0, run.count, self._spec.row_multiple):
            self._running = run.first + row
            self.make(self._running, replacing)
            if (count := len(self._agents(run, row).names)) != wanted:
                raise Fault(f"has {count} possible agents, and the pool's first env has {wanted}")
            self._check_limit(self._agents(run, row).own_limit)

    def finish(self, first: int, count: int) -> bytes:
        if self._unsorted:
            self._sort_infos(self._runs[first], before_resets=False)
        return super().finish(first, count)

    def _reset(self, driver: PythonDriver, run: Run, is_autoreset: bool) -> None:
        self._sort_infos(run, before_resets=True)
        for number, (flag, seed) in enumerate(zip(run.reset.tolist(), run.seeds(), strict=True)):
            if not flag:
                continue
            agents = self._agents(run, row := number * self._spec.row_multiple)
            if is_autoreset:
                result = agents.env.reset()
            else:
                seed = self._seed_for(self._running, seed)
                result = agents.env.reset(seed=seed, options=self.reset_options)
            self._show_start(driver, run, row, agents, result)
            for each, info in self._unsorted:
                self._notice_masks(info)
                self.infos.add(run.first + each, info)
            self._unsorted.clear()

    @abc.abstractmethod
    def _show_start(
        self, driver: PythonDriver, run: Run, row: int, agents: Agents, result: Any
    ) -> None:
        """`result` is what the env's reset returned."""

    def _agents(self, run: Run, row: int) -> Agents:
        """The env that starts at this row, which is about to run."""
        self._running = run.first + row
        return self.envs[self._running]  # type: ignore[return-value]

    def _action(self, run: Run, row: int, fit: Fit, action: Any) -> Any:
        if self.encodes_actions:
            return self.decode_action(run.first + row, action)
        return action[fit.trim] if fit.trim else action

    def _show(
        self, driver: PythonDriver, run: Run, row: int, fit: Fit, obs: Any, info: Any
    ) -> None:
        driver.show(run.first + row, fit.pad(obs) if fit.pad else obs)
        if info:
            if not isinstance(info, dict):
                raise Fault(f"returned {info!r:.80} as an agent's info, which must be a dict")
            self._unsorted.append((row, info))
        if self._mask_size:
            mask = obs[masks.KEY] if fit.observes_mask else info.get(masks.KEY) if info else None
            packed = fit.pack_mask(mask)
            run.rows["mask_bits"][row].data.cast("B")[: len(packed)] = packed

    def _sort_infos(self, run: Run, before_resets: bool) -> None:
        ended = run.ended()
        for row, info in self._unsorted:
            if self._same_step and ended[row]:
                self.infos.add(run.first + row, info, True)
            if not (before_resets and run.reset[row // self._spec.row_multiple]):
                self.infos.add(run.first + row, info)
        self._unsorted.clear()
