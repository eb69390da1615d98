"""A Source -> Gymnasium envs."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import pickle
import pkgutil
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import parse_env_id

from envserver.protocol.spec import Source
from envserver.worker.hosts.gymnasium.faults import OLD_GYM, Fault

Env = gymnasium.Env[Any, Any]


class Maker:
    """Call it with an env's id."""

    def __init__(self, source: Source, options: dict[str, Any]) -> None:
        self._source = source
        self._options = options
        sys.path[:] = dict.fromkeys([*source.search_path, *sys.path])
        # The trainer's registrations are made again as their packages are imported.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        for pickled in source.registry:
            with contextlib.suppress(Exception):  # It need not be this pool's env.
                spec = pickle.loads(pickled)
                gymnasium.registry[spec.id] = spec

    def __call__(self, env_id: int) -> Env:
        try:
            env = self._factory(env_id)(**self._options)
        except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
            raise Fault(f"is not a registered Gymnasium env: {error}") from None
        if not isinstance(env, gymnasium.Env):
            raise Fault(f"must be a gymnasium.Env, but its function returned {env!r:.80}")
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
        else:  # Unpickled anew, so that no two envs share what their function holds.
            factory = pickle.loads(source.payload[env_id if len(source.payload) > 1 else 0])
        return factory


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
