"""What the worker's loop needs from an env, whatever language that is in."""

import mmap
from typing import Protocol

from envserver._native.runner import Runner
from envserver.protocol import values
from envserver.protocol.messages import Answer, Order
from envserver.protocol.spec import VECTOR_OPTION, EnvSpec, Source
from envserver.shm.layout import Layout


class Host(Protocol):
    """A loaded env. Methods raise InvalidRequest or EnvFailed for the trainer to see."""

    spec: EnvSpec

    def cost_ns(self) -> float:
        """About how long one env's step takes."""

    def driver(self, memory: mmap.mmap, layout: Layout, slot: int) -> object:
        """A capsule that holds an es_driver for this slot's envs."""

    def carry_out(self, order: Order, runner: Runner) -> Answer:
        """Any order that the runner cannot answer alone."""


def load_host(source: Source, options: bytes) -> Host:
    """Load an env's code into this process."""
    if source.kind != "c":
        from envserver.worker.hosts.gymnasium.host import PythonHost

        return PythonHost(source, options)

    from envserver.worker.hosts.c.host import CHost

    return CHost(source, values.without(options, VECTOR_OPTION))
