"""Makes the functions and classes of the trainer's script usable in a worker and its children.

They arrive by value, but multiprocessing pickles them by name, as `__main__.NAME`. So they are put
in this process's `__main__`, and a child that is spawned loads the same pickles before its target.
That stands in for multiprocessing's own import of the script, which needs a `__main__` guard.
"""

import functools
import io
import pickle
import pkgutil
import sys
import types
from multiprocessing import reduction, spawn
from typing import Any

from envserver.protocol.pickles import Unpickler

_pickles: dict[bytes, None] = {}  # Those that held a part of the script, in order of arrival.
_names: set[str] = set()


def load(pickled: bytes) -> Any:
    """`pickle.loads`, which also gives the script's objects their names in `__main__`."""
    unpickler = Unpickler(io.BytesIO(pickled))
    value = unpickler.load()
    for each in unpickler.memo.copy().values():
        if name := _name_in_script(each):
            setattr(sys.modules["__main__"], name, each)
            _names.add(name)
            _pickles[pickled] = None
            _extend_multiprocessing()
    return value


def _name_in_script(value: object) -> str | None:
    if isinstance(value, types.FunctionType | type) and value.__module__ == "__main__":
        return value.__qualname__ if value.__qualname__.isidentifier() else None
    return None


@functools.cache
def _extend_multiprocessing() -> None:
    preparation = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: preparation(name) | {"envserver": _ChildSetup()}
    reduction.ForkingPickler.reducer_override = _reduce_by_name  # type: ignore[method-assign]


def _reduce_by_name(_: pickle.Pickler, value: object) -> Any:
    """Each env has its own copy of a function, and pickle would accept only the latest."""
    if (name := _name_in_script(value)) in _names:
        return pkgutil.resolve_name, (f"__main__:{name}",)
    return NotImplemented


class _ChildSetup:
    """Does its work as the child unpickles it, which is before the child has its sys.path."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _set_up_child, (sys.path, list(_pickles))


def _set_up_child(search_path: list[str], pickles: list[bytes]) -> None:
    sys.path[:] = search_path
    for pickled in pickles:
        load(pickled)
