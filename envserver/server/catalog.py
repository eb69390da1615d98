"""The envs that a server offers by name."""

import re
from collections.abc import Iterable
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from envserver.envs import registry
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.messages import Open
from envserver.protocol.spec import ENV_FILES, Source
from envserver.toolchain import compiler

_NAMED = re.compile(r"([\w.-]+)=(.+)", re.DOTALL)
_FACTORY = re.compile(r"[\w.]+:[\w.]+")
_REGISTERED = re.compile(r"(gym|envpool):((?:[\w-]+/)?[\w.-]+)")
_ONLY_EMBEDDED = (
    "a shared server runs only the envs in its catalog, never a path, module or function that a "
    "client names; add it with `envserver serve --env`, or connect with no address"
)


class Catalog:
    """The built-in envs, `gym:ID`, `envpool:ID`, and those that the operator added."""

    def __init__(self, added: Iterable[str], embedded: bool) -> None:
        self._embedded = embedded
        self._sources: dict[str, Source] = {}
        for entry in added:
            name, source = _read_entry(entry)
            if name in self.names:
                raise InvalidRequest(f"--env: two envs are named {name!r}; use NAME={entry}")
            self._sources[name] = source

    @property
    def names(self) -> tuple[str, ...]:
        return (*registry.names(), *self._sources)

    def find(self, request: Open) -> Source:
        """The code behind a request."""
        return replace(
            self._look_up(request),
            trusted=self._embedded,
            max_episode_steps=request.max_episode_steps,
            masks=request.masks,
        )

    def _look_up(self, request: Open) -> Source:
        if request.source and self._embedded:
            return request.source
        if request.env in self._sources:
            return self._sources[request.env]
        if builtin := registry.find(request.env, request.options):
            return builtin
        if found := _REGISTERED.fullmatch(request.env):
            return Source("gym" if found[1] == "gym" else "envpool", found[2])
        if request.source or request.env.endswith(ENV_FILES) or ":" in request.env:
            raise InvalidRequest(f"cannot open {request.env!r:.200}: {_ONLY_EMBEDDED}")
        raise text.unknown("env", request.env, self.names, "For a Gymnasium env, write gym:ID.")


def _read_entry(entry: str) -> tuple[str, Source]:
    named = _NAMED.fullmatch(entry)
    name, target = named.groups() if named else ("", entry)
    if target.endswith(ENV_FILES):
        path = Path(target).expanduser().absolute()
        if not path.is_file():
            raise InvalidRequest(f"--env: there is no file {str(path)!r}")
        library = compiler.library_at(path)
        return name or compiler.default_name(path), Source("c", str(library))
    if not _FACTORY.fullmatch(target):
        raise InvalidRequest(f"--env {entry!r}: give [NAME=]FILE.c, FILE.so or MODULE:FACTORY")
    package = re.split("[.:]", target)[0]  # Finding anything within it would run its code.
    if not package or not (PathFinder.find_spec(package, [str(Path.cwd())]) or find_spec(package)):
        raise InvalidRequest(
            f"--env {entry!r}: no module named {package!r} is installed, or in {str(Path.cwd())!r}"
        )
    source = Source("factory", target, search_path=(str(Path.cwd()),))
    return name or target.split(":")[1], source
