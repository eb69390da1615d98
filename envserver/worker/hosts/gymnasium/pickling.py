"""An env's whole state as a pickle, or a refusal where a pickle would not be its whole state."""

import functools
import io
import pickle
import types
from typing import Any

from gymnasium.utils import EzPickle

from envserver.protocol import pickles
from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.gymnasium.making import Env
from envserver.worker.hosts.gymnasium.masks import is_own


def dumps(env: Env, *beside: object) -> bytes:
    """A pickle of (env, *beside)."""
    attributes = vars(env.unwrapped)
    whole = dict(attributes)
    # Gymnasium's own envs keep pygame objects once they have drawn, and remake them when needed.
    if type(env.unwrapped).__module__.startswith("gymnasium.envs."):
        for name in [name for name, value in whole.items() if _is_drawing(value)]:
            del attributes[name]
            if name in type(env.unwrapped).__init__.__code__.co_names:  # It was None at first.
                attributes[name] = None
    try:
        _Pickler(out := io.BytesIO()).dump((env, *beside))
    except (TypeError, AttributeError, ValueError, pickle.PicklingError) as error:
        raise Fault(
            f"cannot be pickled ({error}); give it a __getstate__ and __setstate__"
        ) from None
    finally:
        attributes.update(whole)
    return out.getvalue()


def loads(entry: bytes) -> tuple[tuple[Any, ...], bool]:
    """What `dumps` was given, and whether the env that it replaces must be closed.

    A file or a child cannot be pickled, so an env that has one leaves it out by code of its own,
    and the copy opens another. Any other env shares all that it names, such as a directory or a
    server's session, with its copy, and closing it would take those away.
    """
    unpickler = pickles.Unpickler(io.BytesIO(entry))
    loaded = unpickler.load()
    package = type(loaded[0].unwrapped).__module__.partition(".")[0]
    kinds = set(map(type, unpickler.memo.copy().values()))
    return loaded, any(_pickles_itself(kind, package) for kind in kinds)


@functools.lru_cache(1024)
def _pickles_itself(kind: type, package: str) -> bool:
    """By code of the env's package or the user's. Other libraries' objects are taken for data."""
    hooks = (getattr(kind, name) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    return any(isinstance(hook, types.FunctionType) and is_own(hook, {package}) for hook in hooks)


def _is_drawing(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return type(first).__module__.startswith("pygame")


class _Pickler(pickles.Pickler):
    def reducer_override(self, value: object) -> Any:
        if type(value).__getstate__ is EzPickle.__getstate__:
            raise Fault(
                f"cannot be saved: a pickle of {type(value).__name__} holds its arguments and not "
                "its state; give it a __getstate__ and __setstate__ that do"
            )
        return super().reducer_override(value)
