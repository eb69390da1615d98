"""PettingZoo's AEC envs: a seat for each agent."""

from typing import Any

import numpy as np

from envserver._native.python_driver import PythonDriver
from envserver.worker.hosts.gymnasium.envs import as_number
from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.pettingzoo.agents import Agents
from envserver.worker.hosts.pettingzoo.envs import PettingZooEnvs
from envserver.worker.hosts.whole_runs import Run


class TurnBasedEnvs(PettingZooEnvs):
    """An agent that is done gets its step(None) here, so the trainer sees only real moves."""

    def _step(self, driver: PythonDriver, run: Run) -> None:
        actions = run.rows["action"].astype(self.action_dtype)
        rewards = run.reward.reshape(run.count, -1)
        for row in np.flatnonzero(~run.idle).tolist():
            agents = self._agents(run, row)
            env, fit = agents.env, agents.fits[agents.number_of(agents.env.agent_selection)]
            env.step(self._action(run, row, fit, actions[row]))
            for name, reward in env.rewards.items():
                rewards[row, agents.number_of(name)] = as_number("a reward", reward)
            terminations, truncations = env.terminations, env.truncations
            playing = [name for name in env.agents if not (terminations[name] or truncations[name])]
            if playing:
                agents.playing = playing
                _dismiss(env)
                self._show_mover(driver, run, row, agents)
            else:  # Those that were done before this move have no say in how the game ended.
                cut_short = list(filter(truncations.get, agents.playing))
                run.terminated[row] = all(map(terminations.get, cut_short))
                run.truncated[row] = bool(cut_short)
                self._show_mover(driver, run, row, agents)
                _dismiss(env)

    def _show_start(
        self, driver: PythonDriver, run: Run, row: int, agents: Agents, result: Any
    ) -> None:
        agents.playing = list(agents.env.agents)
        self._show_mover(driver, run, row, agents)

    def _show_mover(self, driver: PythonDriver, run: Run, row: int, agents: Agents) -> None:
        env = agents.env
        seat = agents.number_of(name := env.agent_selection)
        if self._spec.seats > 1:
            run.rows["player"][row] = seat
        self._show(driver, run, row, agents.fits[seat], env.observe(name), env.infos.get(name))


def _dismiss(env: Any) -> None:
    """The agents that are done, for as long as it is the turn of one."""
    while (count := len(env.agents)) and (
        env.terminations[name := env.agent_selection] or env.truncations[name]
    ):
        env.step(None)
        if len(env.agents) >= count:
            raise Fault(f"did not drop {name!r} from its agents in the step(None) after its end")
