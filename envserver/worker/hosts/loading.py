"""A Source -> its Host. Only that host's modules are imported, so that a worker starts quickly."""

from collections.abc import Callable, Sequence

from envserver.protocol import values
from envserver.protocol.spec import VECTOR_OPTION, Source
from envserver.worker.host import Host


def load_host(
    source: Source, options: bytes, functions: Sequence[Callable[..., object]] | None = None
) -> Host:
    """Load an env's code into this process. Only a trainer gives `functions`, even if empty."""
    if source.kind != "c":
        from envserver.worker.hosts.python_host import PythonHost

        return PythonHost(source, options, functions)
    from envserver._native.library import is_pufferlib

    given = values.unpack(values.without(options, VECTOR_OPTION))
    if is_pufferlib(source.target):
        from envserver.worker.hosts.pufferlib.host import PufferHost

        return PufferHost(source.target, given)
    from envserver.worker.hosts.c.host import CHost

    return CHost(source, given)
