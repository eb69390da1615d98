"""Hosts a shared library that was written against envserver.h."""

import hashlib
import mmap

from envserver._native.library import Library
from envserver._native.runner import Runner
from envserver.protocol import calls, messages
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Source
from envserver.shm.layout import Layout
from envserver.worker.host import Host
from envserver.worker.hosts.c.options import check_options
from envserver.worker.hosts.c.spec import read_spec


class CHost(Host):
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

    def driver(self, memory: mmap.mmap, layout: Layout) -> object:
        return self.library.driver

    def carry_out(self, call: calls.Call, runner: Runner) -> messages.Answer:
        if isinstance(call, calls.ReadTable) and call.name in self.spec.tables:
            arrays = self.library.table(self.spec.tables.index(call.name))
            return messages.Answer(payloads=(messages.encode(arrays),))
        return super().carry_out(call, runner)

    def take_log(self) -> dict[str, tuple[float, float]]:
        return dict(zip(self.log_names, self.library.take_log(), strict=False))
