"""Hosts a shared library that was written against envserver.h."""

import hashlib
import mmap

from envserver._native.library import Library
from envserver._native.runner import Runner
from envserver.protocol import messages, text, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.messages import Answer, Order
from envserver.shm.layout import Layout
from envserver.worker.c_options import check_options
from envserver.worker.c_spec import read_spec


class CHost:
    """See Host."""

    def __init__(self, path: str, options: bytes = values.pack({})) -> None:
        try:
            self.library = Library(path)
        except ValueError as error:
            raise InvalidRequest(f"{path} is not a usable env: {error}") from None
        checked = check_options(self.library.options(), values.unpack(options))
        digest = hashlib.sha256(messages.encode(checked)).hexdigest()
        try:
            declared = self.library.setup(checked)
            self.spec = read_spec(self.library.name, declared, digest)
        except ValueError as error:
            raise InvalidRequest(f"{self.library.name or path}: {error}") from None
        self._log_names: list[str] = declared["log"]

    def cost_ns(self) -> float:
        from envserver.worker.probe import cost_ns

        return cost_ns(self)

    def driver(self, memory: mmap.mmap, layout: Layout, slot: int) -> object:
        return self.library.driver

    def carry_out(self, order: Order, runner: Runner) -> Answer:
        if order.verb == "log":
            sums = dict(zip(self._log_names, self.library.take_log(), strict=False))
            return Answer(payloads=(values.pack(sums),))
        if order.verb != "table":
            raise InvalidRequest(f"{order.verb!r} is for Python envs; use get and put on a C env")
        if order.name not in self.spec.tables:
            raise text.unknown("table", order.name, self.spec.tables)
        arrays = self.library.table(self.spec.tables.index(order.name))
        return Answer(payloads=(messages.encode(arrays),))
