"""Whether a Python env has masks. A pool must know when it opens, before the env's first reset."""

import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium

from envserver.protocol.spec import MAX_MASK_SIZE, EnvSpec, Space
from envserver.worker.hosts.gymnasium.making import Env

KEY = "action_mask"


def can_be_masked(spec: EnvSpec) -> bool:
    return spec.action.kind in ("discrete", "multi_discrete") and spec.mask_size <= MAX_MASK_SIZE


def names_the_key(env: Env, observation: Space) -> bool:
    """Whether the code of the env or a wrapper spells out the key, other than for observations."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return not _has_key(observation) and is_spelt_in(layers)


def is_spelt_in(layers: Iterable[object]) -> bool:
    return any(map(_spells_key, _functions(layers)))


def _has_key(space: Space) -> bool:
    return KEY in space.names or any(map(_has_key, space.parts))


def _functions(layers: Iterable[object]) -> Iterator[types.FunctionType]:
    """The methods of each layer, and the global functions that they name."""
    for owner in {base for layer in layers for base in type(layer).__mro__}:
        for member in vars(owner).values():
            method: Any = member.fget if isinstance(member, property) else member
            if isinstance(method, types.FunctionType | staticmethod | classmethod):
                method = inspect.unwrap(method)  # type: ignore[arg-type]
            if isinstance(method, types.FunctionType):
                yield method
                named = map(method.__globals__.get, method.__code__.co_names)
                yield from (each for each in named if isinstance(each, types.FunctionType))


def _spells_key(function: types.FunctionType) -> bool:
    """As a string or a keyword in its code, or as a global constant that it names."""
    code = function.__code__
    pending: list[object] = [code, *map(function.__globals__.get, code.co_names)]
    while pending:
        part = pending.pop()
        if isinstance(part, types.CodeType):
            pending += part.co_consts
        elif type(part) is tuple:
            pending += part
        elif isinstance(part, str) and part == KEY:
            return True
    return False
