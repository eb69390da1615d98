"""Whether a Python env has masks. A pool must know when it opens, before the env's first reset.

A reset of our own could reach an outside simulator, so the env's code is read instead.
"""

import inspect
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from envserver.protocol.spec import MAX_MASK_SIZE, EnvSpec, Space
from envserver.worker.hosts.gymnasium.making import Env, wrappers
from envserver.worker.hosts.gymnasium.spaces import ends

KEY = "action_mask"

_FRAMEWORKS = {"builtins", "envserver", "gymnasium", "pettingzoo", *sys.stdlib_module_names}


def can_be_masked(spec: EnvSpec) -> bool:
    return spec.action.kind in ("discrete", "multi_discrete") and spec.mask_size <= MAX_MASK_SIZE


def names_the_key(env: Env, observation: Space) -> bool:
    """Whether the code of the env or a wrapper spells out the key, other than for observations."""
    layers = [env, *(wrapper.env for wrapper in wrappers(env))]
    return not any(KEY in path for path, _ in ends(observation)) and is_spelt_in(layers)


def is_spelt_in(layers: Sequence[object]) -> bool:
    """In their methods, or in any of their own code that those methods or attributes lead to."""
    classes = {base for layer in layers for base in type(layer).__mro__}
    packages = {each.__module__.partition(".")[0] for each in classes} - _FRAMEWORKS
    pending = [method for each in classes for method in _methods(each)]
    named = [part for method in pending for part in _mentioned(method)]
    pending += [part for part in named if isinstance(part, types.FunctionType)]  # Anyone's.
    held = [value for layer in layers for value in getattr(layer, "__dict__", {}).values()]
    seen: set[types.FunctionType] = set()
    while True:
        pending += [each for part in held for each in _code_of(part) if is_own(each, packages)]
        pending = [each for each in pending if each not in seen]
        if not pending:
            return False
        seen.update(pending)
        held = [part for function in set(pending) for part in _mentioned(function)]
        if any(isinstance(part, str) and part == KEY for part in held):
            return True


def is_own(function: types.FunctionType, packages: set[str]) -> bool:
    """Whether it is of the env's package or of the user's files, and not some library's."""
    package = str(function.__module__).partition(".")[0]
    is_installed = re.search("/(site|dist)-packages/", function.__code__.co_filename)
    return package in packages or not (is_installed or package in _FRAMEWORKS)


def _methods(owner: type) -> Iterator[types.FunctionType]:
    for member in vars(owner).values():
        method: Any = member.fget if isinstance(member, property) else member
        if isinstance(method, types.FunctionType | staticmethod | classmethod):
            method = inspect.unwrap(method)  # type: ignore[arg-type]
        if isinstance(method, types.FunctionType):
            yield method


def _code_of(part: object) -> list[types.FunctionType]:
    """A function, or the methods of a class or of an object."""
    if isinstance(part, types.FunctionType):
        return [part]
    kind = part if isinstance(part, type) else type(part)
    bases = (base for base in kind.__mro__ if base.__module__ not in _FRAMEWORKS)
    return [method for base in bases for method in _methods(base)]


def _mentioned(function: types.FunctionType) -> Iterator[object]:
    """Its constants and keywords, the globals that it names, and what it names in modules."""
    pending: list[object] = [function.__code__]
    while pending:
        part = pending.pop()
        if isinstance(part, types.CodeType):
            named = [function.__globals__.get(name) for name in part.co_names]
            modules = [each for each in named if isinstance(each, types.ModuleType)]
            named += [vars(module).get(name) for module in modules for name in part.co_names]
            pending += [*part.co_consts, *named]
        elif type(part) is tuple:
            pending += part
        elif part is not None:
            yield part
