"""A checked request -> its transport, perhaps a device's stager, and the Pool on them."""

from typing import Any

import gymnasium
from msgspec.structs import replace

from envserver.client.sources import Factory
from envserver.envs import registry
from envserver.pool import arguments
from envserver.pool.pool import Pool
from envserver.pool.recording import Extras
from envserver.pool.transport import Backend, Transport
from envserver.protocol import messages as m
from envserver.protocol.errors import InvalidRequest
from envserver.transports.local import LocalBackend, LocalTransport


def open_pool(
    backend: Backend,
    request: m.Open,
    functions: list[Factory] | None,
    copy: bool,
    device: Any,
    staging: str | None,
    extras: Extras | None,
) -> Pool:
    """`device` is a name, or a torch.device. It is checked before anything is leased.

    With `functions`, which may be empty, the envs run in this process.
    """
    if staging is not None:
        arguments.choice("staging", staging, ("copier", "trainer"))
    cuda = stager = None
    if device is not None and str(device) != "cpu":
        from envserver.gpu.cuda import Device

        cuda = Device(str(device))
    transport = (
        _lease(backend, request) if functions is None else _in_process(backend, request, functions)
    )
    try:
        if cuda:
            from envserver.gpu.stager import Stager

            parts = transport.layout, transport.memory, transport.queue
            stager = Stager(
                cuda, *parts, copy, _for_copier(transport, staging), request.step_timeout
            )
        return Pool(
            transport, backend, copy=copy, trusted=backend.embedded, stager=stager, extras=extras
        )
    except BaseException:
        transport.close()
        raise


def _lease(backend: Backend, request: m.Open) -> Transport:
    """A coordinator imports no Gymnasium, so only this process can tell one of its ids."""
    try:
        return backend.open(request)
    except InvalidRequest as error:
        if f"unknown env {request.env!r}" in str(error) and request.env in gymnasium.registry:
            raise registry.unknown(request.env, ()) from None
        raise


def _in_process(backend: Backend, request: m.Open, functions: list[Factory]) -> Transport:
    from envserver.transports.connection import Connection
    from envserver.transports.in_process import InProcessTransport

    if not (isinstance(backend, LocalBackend) and backend.embedded):
        raise InvalidRequest(
            "workers=0 runs the envs in this process, so it takes no shared server; connect with "
            "no address"
        )
    source = request.source or registry.require(request.env, request.options)
    source = replace(
        source, trusted=True, max_episode_steps=request.max_episode_steps, masks=request.masks
    )
    connection = Connection(backend.path, backend.timeout) if request.replay else None
    return InProcessTransport(request, source, functions, connection)


def _for_copier(transport: Transport, staging: str | None) -> int | None:
    """The segment's descriptor, if a copier is to stage it."""
    if isinstance(transport, LocalTransport):
        return None if staging == "trainer" else transport.descriptor
    if staging == "copier":
        raise InvalidRequest(
            'staging="copier" needs a pool in shared memory, from one server on this machine; '
            "leave staging out"
        )
    return None
