"""Pickles that pass between a trainer and its own workers, with `__main__`'s code inside."""

import functools
import io
import marshal
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeGuard

import cloudpickle

# For each class that has travelled by value, whether it set out from this process.
_is_own: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For the same Python on the other side. Code keeps its file's name, for tracebacks."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if _is_class_by_value(value, reduced):
            _is_own.setdefault(value, True)
        return reduced


class Unpickler(pickle.Unpickler):
    """A class that comes back is left as it is.

    cloudpickle would replace its methods with copies, which no longer see the script's globals.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        fills_class = module.startswith("cloudpickle.") and name == "_class_setstate"
        return functools.partial(_fill_unless_own, found) if fills_class else found


class _CopyPickler(Pickler):
    """This process has the classes, so their members are left out."""

    def reducer_override(self, value: object) -> Any:
        reduced = super().reducer_override(value)
        return reduced[:2] if _is_class_by_value(value, reduced) else reduced


def dumps(value: object) -> bytes:
    Pickler(out := io.BytesIO()).dump(value)
    return out.getvalue()


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()


def copy(value: object) -> Any:
    """A deep copy of anything that came as a pickle. `deepcopy` refuses some, such as dict keys."""
    _CopyPickler(out := io.BytesIO()).dump(value)
    return pickle.loads(out.getvalue())


def _is_class_by_value(value: object, reduced: Any) -> TypeGuard[type]:
    """Its first two items find the class or make an empty one, and its sixth sets the members."""
    return isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6


def _fill_unless_own(fill: Callable[[type, object], object], kind: type, members: object) -> None:
    if not _is_own.setdefault(kind, False):
        fill(kind, members)
