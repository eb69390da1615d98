"""What the worker's loop needs from an env, whatever language that is in."""

import mmap
from collections.abc import Callable, Sequence
from typing import Protocol

from envserver._native.runner import Runner
from envserver.protocol import values
from envserver.protocol.calls import Call
from envserver.protocol.messages import Answer
from envserver.protocol.spec import VECTOR_OPTION, EnvSpec, Source
from envserver.shm.layout import Layout


class Host(Protocol):
    """A loaded env. Methods raise InvalidRequest or EnvFailed for the trainer to see."""

    spec: EnvSpec

    def cost_ns(self) -> float:
        """About how long one env's step takes."""

    def driver(self, memory: mmap.mmap, layout: Layout, slot: int) -> object:
        """A capsule that holds an es_driver for this slot's envs."""

    def carry_out(self, call: Call, runner: Runner) -> Answer:
        """Any call that the runner cannot answer alone."""

    def take_exception(self) -> BaseException | None:
        """What env code raised, if that is why the runner last failed."""


def load_host(
    source: Source, options: bytes, functions: Sequence[Callable[..., object]] | None = None
) -> Host:
    """Load an env's code into this process. Only a trainer gives `functions`, even if empty."""
    if source.kind != "c":
        from envserver.worker.hosts.python_host import PythonHost

        return PythonHost(source, options, functions is not None, functions or ())

    from envserver.worker.hosts.c.host import CHost

    return CHost(source, values.without(options, VECTOR_OPTION))
