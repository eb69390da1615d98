"""What a user gave as `env` -> a name, and for an embedded server the code behind it."""

import contextlib
import copy
import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium
from msgspec.structs import replace

from envserver.envs.vectorized import Vectorized
from envserver.protocol import pickles
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import ENV_FILES, Source

Factory = Callable[..., Any]
Env = str | os.PathLike[str] | Factory | Sequence[Factory]


def resolve(env: Env, embedded: bool, in_process: bool) -> tuple[str, Source | None]:
    """A shared server gets the name alone, and refuses it unless it is in the catalog."""
    if isinstance(env, str | os.PathLike):
        name = os.fspath(env)
        if not name.isprintable() or len(name) > 4096:
            raise InvalidRequest(f"{name!r:.80} is neither an env's name nor a usable path")
        return name, _named_source(name, in_process) if embedded else None
    factories = functions(env)
    if not factories or not all(map(callable, factories)):
        raise InvalidRequest(
            "env must be a name, a path, or a function that makes one, such as `lambda: "
            f"gym.make(...)`, or a list of such functions; not {type(env).__name__}"
        )
    if not embedded:
        raise InvalidRequest(
            "a shared server runs no function that a client sends; add it with `envserver serve "
            "--env NAME=module:factory`, or connect with no address"
        )
    name = getattr(factories[0], "__name__", "function")
    return name, Source("pickled", name) if in_process else _pickled_source(name, factories)


def functions(env: Env) -> list[Factory]:
    """Empty for an env that has a name."""
    if isinstance(env, str | os.PathLike):
        return []
    return [env] if callable(env) or not isinstance(env, Sequence) else list(env)  # type: ignore[arg-type]


def _named_source(name: str, in_process: bool) -> Source | None:
    if name.endswith(ENV_FILES):
        path = Path(name).expanduser().absolute()
        if not path.is_file():
            raise InvalidRequest(f"there is no file {str(path)!r}")
        from envserver.toolchain.compiler import library_at

        return Source("c", str(library_at(path)))
    if name.startswith("gym:"):
        source = Source("gym", name.removeprefix("gym:"))
        return source if in_process else _with_surroundings(source)
    if name.startswith("envpool:"):
        return Source("envpool", name.removeprefix("envpool:"), (), _search_path())
    return None


def _pickled_source(name: str, factories: list[Factory]) -> Source:
    try:
        payload = tuple(pickles.dumps(factory) for factory in factories)
    except Exception as error:
        raise InvalidRequest(
            f"the env function cannot be sent to a worker ({error}); have it make what it needs, "
            "rather than hold it"
        ) from None
    source = Source("pickled", name, payload)
    return _with_surroundings(source, for_vectors=isinstance(factories[0], Vectorized))


def _with_surroundings(source: Source, for_vectors: bool = False) -> Source:
    """What an env would find in the trainer's own process."""
    return replace(
        source,
        search_path=_search_path(),
        registry=_registry(for_vectors),
        start_method=multiprocessing.get_start_method(allow_none=True),
    )


def _registry(for_vectors: bool) -> tuple[bytes, ...]:
    """Whatever `gymnasium.make` finds here, a worker must find too."""
    pickled = []
    for spec in map(copy.copy, gymnasium.registry.values()):
        with contextlib.suppress(Exception):  # The worker then says that it knows no such env.
            spec.entry_point = _by_value(spec.entry_point)
            if for_vectors:
                spec.vector_entry_point = _by_value(spec.vector_entry_point)
            elif not isinstance(spec.vector_entry_point, str):  # It might not pickle.
                spec.vector_entry_point = None
            pickled.append(pickles.dumps(spec))
    return tuple(pickled)


def _by_value(entry_point: Any) -> Any:
    in_script = isinstance(entry_point, str) and entry_point.startswith("__main__:")
    return pkgutil.resolve_name(entry_point) if in_script else entry_point


def _search_path() -> tuple[str, ...]:
    return tuple(str(Path(entry).absolute()) for entry in sys.path)
