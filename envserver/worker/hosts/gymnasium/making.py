"""A Source -> Gymnasium envs."""

import functools
import importlib
import importlib.util
import inspect
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import parse_env_id

from envserver.envs.vectorized import Vectorized
from envserver.protocol.spec import Source
from envserver.worker.hosts.gymnasium import script
from envserver.worker.hosts.gymnasium.faults import OLD_GYM, Fault
from envserver.worker.hosts.pettingzoo.agents import Agents, is_pettingzoo
from envserver.worker.hosts.vector.many import Many

Env = gymnasium.Env[Any, Any]


class Maker:
    """Call it with an env's id. `functions` take the place of the source's pickled ones.

    A PettingZoo env comes within an `Agents`, and a vector env of `count` envs within a `Many`.
    """

    def __init__(
        self,
        source: Source,
        options: dict[str, Any],
        in_trainer: bool,
        functions: Sequence[Callable[..., object]],
    ) -> None:
        self._source = source
        self.options, self.max_episode_steps = options, source.max_episode_steps
        self._load = pickle.loads if in_trainer else script.load
        self._functions = functions
        self._first: dict[int, Env] = {}  # Until the pool takes it.
        weakref.finalize(self, _close_unused, self._first)

    def make_first(self) -> Env:
        """An env to read the spec from. It is untouched, so it is also the next call's result."""
        self._first[0] = self._make(0, 1)
        return self._first[0]

    def __call__(self, env_id: int, count: int) -> Env:
        first = self._first.pop(self._function_number(env_id), None)
        if first is not None and count > 1:
            first.close()
        return self._make(env_id, count) if first is None or count > 1 else first

    def _function_number(self, env_id: int) -> int:
        return env_id if len(self._functions or self._source.payload) > 1 else 0

    def _make(self, env_id: int, count: int) -> Env:
        try:
            env = self._factory(env_id)(**self.options)
        except (gymnasium.error.NameNotFound, gymnasium.error.NamespaceNotFound) as error:
            raise Fault(
                f"is not a registered Gymnasium env: {error} If a package registers it, import "
                "that first, or write gym:MODULE:ID, as in gym:minigrid:MiniGrid-Empty-5x5-v0. A "
                "shared server needs `envserver serve --env NAME=MODULE:FACTORY`."
            ) from None
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
            raise Fault(f"is not a registered Gymnasium env: {error}") from None
        if isinstance(env, Vectorized) or is_pettingzoo(env):
            if len(self._functions or self._source.payload) > 1:
                raise Fault("has several rows, so it takes one function and num_envs, not a list")
            return Many(env.function(count), count) if isinstance(env, Vectorized) else Agents(env)
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise Fault("is a vector env; open it as envserver.Vectorized(lambda count: ...)")
        if not isinstance(env, gymnasium.Env):
            raise Fault(
                f"must be a gymnasium.Env or a PettingZoo env, but its function gave {env!r:.80}"
            )
        if not _takes_a_seed(env.reset):
            raise Fault(f"has a reset() that takes no seed; {OLD_GYM}")
        if self._source.max_episode_steps is not None:
            _replace_time_limits(env, self._source.max_episode_steps)
        return env

    def _factory(self, env_id: int) -> Callable[..., object]:
        source = self._source
        factory: Callable[..., object]
        if source.kind == "gym":
            factory = functools.partial(make_registered, source.target)
        elif source.kind == "factory":
            factory = pkgutil.resolve_name(source.target)
        elif self._functions:
            factory = self._functions[self._function_number(env_id)]
        else:  # Unpickled anew, so that no two envs share what their function holds.
            factory = self._load(source.payload[self._function_number(env_id)])
        return factory


def _close_unused(envs: dict[int, Env]) -> None:
    """The pool was refused after its first env had been made."""
    for env in envs.values():
        env.close()


def _takes_a_seed(reset: Callable[..., object]) -> bool:
    if not inspect.ismethod(reset) or not inspect.isfunction(reset.__func__):
        return True  # A compiled one has no signature to read.
    parameters = inspect.signature(reset).parameters.values()
    return any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)


def make_registered(env_id: str, /, **options: Any) -> Env:
    """What `gym:ID` stands for."""
    _register_atari(env_id)
    return gymnasium.make(env_id, **{"disable_env_checker": True} | options)


def _register_atari(env_id: str) -> None:
    if ":" in env_id or env_id in gymnasium.registry:
        return
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    elif parse_env_id(env_id)[0] == "ALE":
        raise Fault("needs the package ale-py; install it where the server runs")


def _replace_time_limits(env: Env, steps: int) -> None:
    """In place, so that the wrappers around a limit still see the episodes that it ends."""
    layer: Any = env
    while isinstance(layer, gymnasium.Wrapper):
        layer._cached_spec = None
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            layer._max_episode_steps = steps or sys.maxsize
        layer = layer.env
