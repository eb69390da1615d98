"""Hosts a shared library: an env written against envserver.h, or one of PufferLib's."""

import hashlib
import mmap
from typing import TYPE_CHECKING

from envserver._native.library import Library, is_pufferlib
from envserver._native.runner import Runner
from envserver.protocol import calls, messages, text, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.messages import Answer
from envserver.protocol.spec import Source
from envserver.shm.layout import Layout
from envserver.worker.hosts.c import probe
from envserver.worker.hosts.c.options import check_options
from envserver.worker.hosts.c.spec import read_spec

if TYPE_CHECKING:
    from envserver.worker.hosts.pufferlib.library import PufferLibrary


class CHost:
    """See Host."""

    def __init__(self, source: Source, options: bytes = values.pack({})) -> None:
        given = values.unpack(options)
        if not isinstance(given, dict):
            raise InvalidRequest("options must be a dict")
        self.env = _load(source, given)
        self.spec = self.env.spec

    def cost_ns(self) -> float:
        return probe.cost_ns(self)

    def driver(self, memory: mmap.mmap, layout: Layout, slot: int) -> object:
        return self.env.driver(layout)

    def carry_out(self, call: calls.Call, runner: Runner) -> Answer:
        match call:
            case calls.Log():
                return Answer(payloads=(values.pack(self.env.take_log()),))
            case calls.ReadTable(name):
                if name not in self.spec.tables:
                    raise text.unknown("table", name, self.spec.tables)
                assert isinstance(self.env, OwnLibrary)
                arrays = self.env.library.table(self.spec.tables.index(name))
                return Answer(payloads=(messages.encode(arrays),))
        raise InvalidRequest(f"{type(call).__name__} is not a call that {self.spec.name} takes")

    def take_exception(self) -> None:
        return None


class OwnLibrary:
    """An env that was written against envserver.h."""

    def __init__(self, source: Source, options: dict[str, object]) -> None:
        try:
            self.library = Library(source.target)
        except ValueError as error:
            raise InvalidRequest(f"the library is not a usable env: {error}") from None
        name, known = source.name or self.library.name, self.library.options()
        settable = [option for option in known if option["name"] not in source.fixed]
        unset = [option for option in source.defaults if options.get(option) is None]
        chosen = options | {option: source.defaults[option] for option in unset}
        # The fixed ones may be paths, which differ between machines; the id stands for them.
        digest = hashlib.sha256(messages.encode(check_options(settable, chosen))).hexdigest()
        try:
            declared = self.library.setup(check_options(known, chosen | source.fixed))
            self.spec = read_spec(name, declared, digest)
        except ValueError as error:
            raise InvalidRequest(f"{name or source.target}: {error}") from None
        self.log_names: list[str] = declared["log"]

    def driver(self, layout: Layout) -> object:
        return self.library.driver

    def take_log(self) -> dict[str, tuple[float, float]]:
        """Each field's sum and count since the last call."""
        return dict(zip(self.log_names, self.library.take_log(), strict=False))


def _load(source: Source, options: dict[str, object]) -> "OwnLibrary | PufferLibrary":
    if not is_pufferlib(source.target):
        return OwnLibrary(source, options)
    from envserver.worker.hosts.pufferlib.library import PufferLibrary

    return PufferLibrary(source.target, options)
