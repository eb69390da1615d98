"""PettingZoo's parallel envs: a row for each agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from envserver._native.python_driver import PythonDriver
from envserver.worker.hosts.gymnasium.envs import as_number
from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.pettingzoo.agents import Agents
from envserver.worker.hosts.pettingzoo.envs import PettingZooEnvs
from envserver.worker.hosts.whole_runs import Run

_STEP = ("observations", "rewards", "terminations", "truncations", "infos")


class ParallelEnvs(PettingZooEnvs):
    def _step(self, driver: PythonDriver, run: Run) -> None:
        actions = list(run.rows["action"].astype(self.action_dtype))
        alive, rewards = run.rows["alive"].tolist(), [0.0] * run.count
        for start in (np.flatnonzero(~run.idle) * self._spec.row_multiple).tolist():
            agents, chosen = self._agents(run, start), {}
            for name in agents.env.agents:
                row = start + (number := agents.number_of(name))
                chosen[name] = self._action(run, row, agents.fits[number], actions[row])
            obs, paid, terminations, truncations, infos = _dicts(agents.env.step(chosen), _STEP)
            playing = set(map(agents.number_of, agents.env.agents))
            lingering = set()
            for number, name in enumerate(agents.names):
                row, is_playing, is_terminated = start + number, number in playing, False
                if alive[row] or is_playing:
                    rewards[row] = as_number("a reward", paid.get(name, 0))
                if alive[row]:
                    is_terminated, is_truncated = terminations.get(name), truncations.get(name)
                    if is_terminated or is_truncated:
                        run.terminated[row], run.truncated[row] = is_terminated, is_truncated
                        lingering |= playing & {number}
                    elif not is_playing:
                        raise Fault(f"dropped {name!r} from its agents, and did not say it is done")
                elif is_playing:
                    run.rows["alive"][row] = True
                if (is_terminated and name not in obs) or not (alive[row] or is_playing):
                    self._blank(run, row)
                else:
                    self._show_agent(driver, run, row, agents, number, obs, infos)
            if lingering and lingering != playing:
                name = agents.names[min(lingering)]
                raise Fault(f"said that {name!r} is done, and did not drop it from its agents")
        run.reward[:] = run.rows["exact_reward"][:] = rewards

    def _show_start(
        self, driver: PythonDriver, run: Run, row: int, agents: Agents, result: Any
    ) -> None:
        obs, infos = _dicts(result, ("observations", "infos"))
        playing = set(map(agents.number_of, agents.env.agents))
        for number in range(len(agents.names)):
            if number in playing:
                self._show_agent(driver, run, row + number, agents, number, obs, infos)
            else:
                run.rows["alive"][row + number] = False
                self._blank(run, row + number)

    def _show_agent(
        self,
        driver: PythonDriver,
        run: Run,
        row: int,
        agents: Agents,
        number: int,
        obs: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> None:
        if (name := agents.names[number]) not in obs:
            raise Fault(f"returned no observation for {name!r}")
        self._show(driver, run, row, agents.fits[number], obs[name], infos.get(name))

    def _blank(self, run: Run, row: int) -> None:
        for number in range(len(self.leaves)):
            run.rows[f"obs.{number}"][row] = 0
        if self.objects:
            self.objects.current.pop(run.first + row, None)


def _dicts(result: Any, names: tuple[str, ...]) -> Any:
    if isinstance(result, tuple | list) and len(result) == len(names):
        for part in result:
            if not isinstance(part, dict | Mapping):  # The first is quicker to tell.
                break
        else:
            return result
    raise Fault(f"returned {result!r:.80}, not dicts by agent of {', '.join(names)}")
