"""What an export freezes: all that a module's forward() reads beside its state_dict()."""

import contextlib
import copy
import inspect
import numbers
import pickle
import random
import weakref
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from envserver.protocol.errors import InvalidRequest

_Path = tuple[str | tuple[Any], ...]  # From a module: attributes' names, and items' keys in tuples.
_Run = Callable[[torch.nn.Module], dict[str, torch.Tensor]]

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Constants:
    """Tries a copy of the module by `run`, and refuses one whose outputs would not repeat."""

    def __init__(self, module: torch.nn.Module, run: _Run) -> None:
        twin = copy.deepcopy(module).cpu().eval()
        reads = _Reads(twin, module)
        states, outputs = [_global_generators()], []
        for _ in range(2):
            outputs.append({name: each.clone() for name, each in run(twin).items()})
            states.append(_global_generators())
        paths = reads.unassigned()
        drew = states[0] != states[1] != states[2]
        if drew or any(isinstance(_at(twin, path), _GENERATORS) for path in paths):
            raise InvalidRequest(
                "the policy draws random numbers from NumPy or `random`, which an export freezes; "
                "return `logits`, or `mean` and `log_std`, and the workers will draw the actions"
            )
        for name, first in outputs[0].items():
            if not torch.allclose(first.double(), outputs[1][name].double(), 1e-4, 1e-5, True):
                raise InvalidRequest(
                    f"the policy gave another {name!r} for the same inputs, so it draws random "
                    "numbers or changes itself in eval mode; leave the drawing to the workers, "
                    "and keep a memory in `state`"
                )
        self._module = weakref.ref(module)
        ours, after = _values(module, paths), _values(twin, paths)
        # What forward() itself changes, to no effect on its outputs, is only a log.
        self._frozen = {
            path: value
            for path, value in ours.items()
            if value == after[path] and (value is not None or reads.held_none(path))
        }

    def require_unchanged(self) -> None:
        if not self._frozen or (module := self._module()) is None:
            return
        for path, value in _values(module, list(self._frozen)).items():
            if value != self._frozen[path]:
                name = "".join(f".{p}" if isinstance(p, str) else f"[{p[0]!r}]" for p in path)
                raise InvalidRequest(
                    f"the module's `{name[1:]}` has changed since from_torch() made a constant of "
                    "it, and is not in state_dict(); keep it in a tensor that is given to "
                    "register_buffer(), or export the module again"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        """A policy in another process has no module to watch."""
        return type(None), ()


class _Reads:
    """Notes each attribute that is read of a module's copy, and of the objects that it holds."""

    def __init__(self, twin: torch.nn.Module, module: torch.nn.Module) -> None:
        self._module = module
        self._seen: set[int] = set()
        self._owners: dict[_Path, tuple[Any, dict[str, Any]]] = {}  # With their attributes before.
        for name, each in list(twin.named_modules()):
            self._watch(each, tuple(name.split(".")) if name else ())

    def unassigned(self) -> list[_Path]:
        """Those that were read, and that still hold the objects which they did."""
        return [
            path
            for path, (owner, before) in list(self._owners.items())
            if vars(owner).get(path[-1]) is before.get(str(path[-1]))
        ]

    def held_none(self, path: _Path) -> bool:
        return self._owners[path][1].get(str(path[-1]), ...) is None

    def _watch(self, value: Any, path: _Path) -> None:
        if id(value) in self._seen or value is _at(self._module, path):  # Never the user's own.
            return
        self._seen.add(id(value))
        if (items := _items(value)) is not None:
            for key, item in items.items():
                self._watch(item, (*path, (key,)))
        elif hasattr(value, "__dict__") and not isinstance(value, (torch.Tensor, *_GENERATORS)):
            kind: Any = type(value)
            before = dict(vars(value))

            def read(owner: Any, name: str) -> Any:
                inner = (*path, name)
                if not (inner in self._owners or name in _BOOKKEEPING or name.startswith("__")):
                    self._owners[inner] = owner, before
                    self._watch(_at(owner, (name,)), inner)
                return kind.__getattribute__(owner, name)

            with contextlib.suppress(TypeError):  # A compiled class.
                watched = type(kind.__name__, (kind,), {"__getattribute__": read})
                object.__setattr__(value, "__class__", watched)


def _at(value: Any, path: _Path) -> Any:
    """None if there is no such thing. No property is computed."""
    for step in path:
        if not isinstance(step, str):
            value = (_items(value) or {}).get(step[0])
        elif (found := inspect.getattr_static(value, step, None)) is not None:
            value = found
        elif isinstance(value, torch.nn.Module):
            value = (value._parameters | value._buffers | value._modules).get(step)
        else:
            return None
    return value


def _items(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    return value if isinstance(value, Mapping) else None


def _values(module: torch.nn.Module, paths: list[_Path]) -> dict[_Path, object]:
    """Copies to compare. That of a weight, or of anything but plain data, is None."""
    weights = {id(each) for each in module.state_dict(keep_vars=True).values()}

    def plain(value: Any, within: tuple[int, ...] = ()) -> object:
        if id(value) in weights or id(value) in within:
            return None
        if isinstance(value, torch.Tensor):
            return value.detach().cpu().to_dense().to(torch.complex128).numpy().tobytes()
        if isinstance(value, np.ndarray):
            return value.tobytes()
        if isinstance(value, numbers.Number | np.generic | str):
            return repr(value)
        parts = {k: plain(v, (*within, id(value))) for k, v in (_items(value) or {}).items()}
        return {key: part for key, part in parts.items() if part is not None} or None

    return {path: plain(_at(module, path)) for path in paths}


def _global_generators() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))
