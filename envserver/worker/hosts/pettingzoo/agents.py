"""A PettingZoo env, as the host sees a Gymnasium one: with one pair of spaces, and attributes."""

import sys
from typing import Any

import gymnasium

from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.pettingzoo import padding

_WRAPPED = ("env", "aec_env")  # Where PettingZoo's wrappers keep the env within them.


def is_pettingzoo(env: object) -> bool:
    package = sys.modules.get("pettingzoo")
    return package is not None and isinstance(env, package.AECEnv | package.ParallelEnv)


class Agents(gymnasium.Env[Any, Any]):
    """Its `env` is what gets stepped and reset."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.takes_turns = isinstance(env, sys.modules["pettingzoo"].AECEnv)
        self.names = list(getattr(env, "possible_agents", ()))
        if not self.names:
            raise Fault("needs possible_agents, so that each agent can have a row or a seat")
        self.numbers = {name: number for number, name in enumerate(self.names)}
        self.playing: list[Any] = []  # If they take turns: those not done before the next move.
        own = [(env.observation_space(name), env.action_space(name)) for name in self.names]
        self.observation_space = padding.widen([each[0] for each in own])
        self.action_space = padding.widen_actions([each[1] for each in own])
        self.fits = [padding.Fit(each, (self.observation_space, self.action_space)) for each in own]
        self.metadata = dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env, "render_mode", None)
        self.layers = [env]  # The outermost first.
        while inner := list(filter(is_pettingzoo, map(vars(self.layers[-1]).get, _WRAPPED))):
            self.layers.append(inner[0])

    def number_of(self, name: object) -> int:
        if name not in self.numbers:
            raise Fault(f"has the agent {name!r:.60} in play, which is not in its possible_agents")
        return self.numbers[name]

    def own_limit(self) -> object:
        """PettingZoo's envs call it max_cycles. In a cycle, each agent takes a turn."""
        cycles = getattr(self.layers[-1], "max_cycles", None)
        return cycles and cycles * (len(self.names) if self.takes_turns else 1)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(next((each for each in self.layers if hasattr(each, name)), self.env), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Its wrappers pass on reads and not writes, so the one that holds it must be found."""
        holders = (each for each in self.layers if name in vars(each) or hasattr(type(each), name))
        setattr(next(holders, self.layers[-1]), name, value)
        return True

    def close(self) -> None:
        self.env.close()
