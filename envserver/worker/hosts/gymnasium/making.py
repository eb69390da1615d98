"""A Source -> Gymnasium envs."""

import functools
import importlib
import importlib.util
import inspect
import pkgutil
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import parse_env_id

from envserver.envs.vectorized import Vectorized
from envserver.protocol import pickles, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import VECTOR_OPTION, Source
from envserver.worker.hosts.gymnasium import script
from envserver.worker.hosts.gymnasium.faults import OLD_GYM, Fault
from envserver.worker.hosts.pettingzoo.agents import Agents, is_pettingzoo
from envserver.worker.hosts.vector.many import Many

Env = gymnasium.Env[Any, Any]


class Maker:
    """All that the trainer said of its env. Call it with an env's id to make one.

    A PettingZoo env comes within an `Agents`, and a vector env of `count` envs within a `Many`.
    """

    def __init__(
        self, source: Source, packed: bytes, functions: Sequence[Callable[..., object]] | None
    ) -> None:
        """See PythonHost for `functions`."""
        options = values.unpack(packed)
        if not isinstance(options, dict) or not all(isinstance(name, str) for name in options):
            raise InvalidRequest(
                "options are the env's keyword arguments, so their keys are strings"
            )
        vector = options.pop(VECTOR_OPTION, None)
        settings = vector if isinstance(vector, dict) else {}  # An adapter's.
        if settings.get("render_mode") is not None:
            options["render_mode"] = settings["render_mode"]
        self.source, self.options, self.in_trainer = source, options, functions is not None
        self.adapter, self.spaces_differ = settings.get("adapter"), settings.get("spaces_differ")
        self._functions = functions
        self._one_for_each = len(functions or source.payload) > 1
        self._first: dict[int, Env] = {}  # Until the pool takes it, unless the pool is refused.
        weakref.finalize(self, close_envs, self._first, [0])

    def make_first(self) -> Env:
        """An env to read the spec from. It is untouched, so it is also the next call's result."""
        self._first[0] = self._make(0, 1)
        return self._first[0]

    def __call__(self, env_id: int, count: int) -> Env:
        first = self._first.pop(env_id if self._one_for_each else 0, None)
        if first is not None and count > 1:
            first.close()
        return self._make(env_id, count) if first is None or count > 1 else first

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
            if self._one_for_each:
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
        if self.source.max_episode_steps is not None:
            _replace_time_limits(env, self.source.max_episode_steps)
        return env

    def _factory(self, env_id: int) -> Any:
        source, number = self.source, env_id if self._one_for_each else 0
        if source.kind == "gym":
            return functools.partial(make_registered, source.target)
        if source.kind == "factory":
            return pkgutil.resolve_name(source.target)
        if self._functions:
            return self._functions[number]
        # Unpickled anew, so that no two envs share what their function holds.
        return (pickles.loads if self.in_trainer else script.load)(source.payload[number])


def close_envs(envs: dict[int, Env], env_ids: Iterable[int]) -> None:
    """Close and remove those that it has. One env's error stops no other."""
    for env_id in [each for each in env_ids if each in envs]:  # At exit, two finalizers call it.
        try:
            envs.pop(env_id).close()
        except (Exception, SystemExit):
            traceback.print_exc()


def wrappers(env: Env) -> Iterator[gymnasium.Wrapper[Any, Any, Any, Any]]:
    """The outermost first."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _takes_a_seed(reset: Callable[..., object]) -> bool:
    if not inspect.ismethod(reset) or not inspect.isfunction(reset.__func__):
        return True  # A compiled one has no signature to read.
    parameters = inspect.signature(reset).parameters.values()
    return any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)


def make_registered(env_id: str, /, **options: Any) -> Env:
    """What `gym:ID` stands for."""
    if ":" not in env_id and env_id not in gymnasium.registry:
        if importlib.util.find_spec("ale_py"):
            importlib.import_module("ale_py")  # It registers the Atari games.
        elif parse_env_id(env_id)[0] == "ALE":
            raise Fault("needs the package ale-py; install it where the server runs")
    return gymnasium.make(env_id, **{"disable_env_checker": True} | options)


def _replace_time_limits(env: Env, steps: int) -> None:
    """In place, so that the wrappers around a limit still see the episodes that it ends."""
    for wrapper in wrappers(env):
        wrapper._cached_spec = None
        if isinstance(wrapper, gymnasium.wrappers.TimeLimit):
            wrapper._max_episode_steps = steps or sys.maxsize
