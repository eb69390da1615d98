"""An address -> the backend that reaches it."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from envserver.pool.transport import Backend
from envserver.protocol.access import AccessKey, Endpoint
from envserver.protocol.errors import InvalidRequest
from envserver.transports.embedded import EmbeddedBackend
from envserver.transports.local import LocalBackend

if TYPE_CHECKING:
    from envserver.transports.sharded import Server

Address = str | Sequence[str] | None
Key = str | Sequence[str | None] | None

_PADDING = " \t\r\n\ufeff"  # What a file or a terminal adds.
_FORMS = "an address is ipc://PATH or tcp://HOST:PORT, or a list of them"


def reach(address: Address, key: Key, timeout: float, state_dir: Path | None) -> Backend:
    """An address that fails is an error, never a reason to start an embedded server."""
    if (address := or_default(address)) is None:
        return EmbeddedBackend(timeout, state_dir)
    if state_dir:
        raise InvalidRequest("state_dir is for an embedded server; a shared one has --state-dir")
    addresses = _read_addresses(address)
    keys = _read_keys(os.environ.get("ENVSERVER_KEY") if key is None else key, len(addresses))
    ways = [functools.partial(_reach, *way, timeout) for way in zip(addresses, keys, strict=True)]
    if len(ways) == 1:
        return ways[0]()
    from envserver.transports.sharded import ShardedBackend, side_by_side

    return ShardedBackend([each.result() for each in side_by_side(ways)])


def or_default(address: Address) -> Address:
    """None stands for an embedded server."""
    if address is None:
        return os.environ.get("ENVSERVER_ADDRESS", "").strip(_PADDING) or None
    return address


def _reach(address: str, key: str, timeout: float) -> "Server":
    if address.startswith("tcp://"):
        from envserver.transports.remote.backend import RemoteBackend  # It imports asyncio.

        return RemoteBackend(Endpoint.read(address), AccessKey.read(key) if key else None, timeout)
    backend = LocalBackend(str(Path(address[6:]).expanduser().absolute()), timeout, waits=True)
    backend.connect().close()
    return backend


def _read_addresses(given: object) -> list[str]:
    """In one string, a comma counts only where another address follows: a path may hold one."""
    addresses = re.split(r",\s*(?=\w+://)", given) if isinstance(given, str) else given
    if not isinstance(addresses, Sequence) or not addresses:
        raise InvalidRequest(f"{_FORMS}, not {given!r:.200}")
    for address in addresses:
        if not isinstance(address, str) or not re.match(r"(ipc|tcp)://.", address.strip(_PADDING)):
            raise InvalidRequest(f"{_FORMS}, not {address!r:.200}{_suggestion(str(address))}")
    return [address.strip(_PADDING) for address in addresses]


def _suggestion(address: str) -> str:
    if re.fullmatch(r"[\w.-]{1,200}:\d{1,5}", address):
        return f"; try 'tcp://{address}'"
    return f"; try {'ipc://' + address!r:.200}" if address.startswith(("/", "~/", "./")) else ""


def _read_keys(given: object, count: int) -> list[str]:
    """One for each address; empty where there is none."""
    keys = given.split(",") if isinstance(given, str) else [None] if given is None else given
    if not isinstance(keys, Sequence) or not all(isinstance(key, str | None) for key in keys):
        raise InvalidRequest("key must be a string, or a list with one for each address")
    if len(keys) != count and (len(keys) != 1 or isinstance(given, list | tuple)):
        raise InvalidRequest(
            f"there are {len(keys)} keys for {count} addresses; give one string for all, or a key "
            "for each"
        )
    return [(key or "").strip(_PADDING + "'\"") for key in keys] * (count // len(keys))
