"""An address -> the backend that reaches it."""

import os
from collections.abc import Sequence
from pathlib import Path

from envserver.client.embedded import EmbeddedBackend
from envserver.client.link import Backend
from envserver.client.local import LocalBackend
from envserver.protocol.errors import InvalidRequest

Address = str | Sequence[str] | None
Key = str | Sequence[str | None] | None


def reach(address: Address, key: Key, timeout: float, state_dir: Path | None) -> Backend:
    """An address that fails is an error, never a reason to start an embedded server."""
    if address is None:
        address = os.environ.get("ENVSERVER_ADDRESS", "").strip() or None
    if address is None:
        return EmbeddedBackend(timeout, state_dir)
    if state_dir:
        raise InvalidRequest("state_dir is for an embedded server; a shared one has --state-dir")
    if isinstance(address, str) and address.startswith("ipc://") and address != "ipc://":
        backend = LocalBackend(str(Path(address[6:]).expanduser().absolute()), timeout)
        backend.await_server()
        return backend
    raise InvalidRequest(f"an address is ipc://PATH or tcp://HOST:PORT, not {address!r:.200}")
