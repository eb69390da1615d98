"""A process that holds the sessions of a stopped trainer, whose pid is its argument.

Each line of standard input is `[token, [address, key, grace]]`, or `[token, null]` to forget one.
It connects under the session's token, and says nothing. When the trainer runs again, it takes its
session back as after any cut.
"""

import contextlib
import json
import os
import select
import sys
import time
from pathlib import Path
from typing import Any

_LOOK_SECONDS = 0.2
_SHARE_OF_GRACE = 0.25  # A shorter stop costs the trainer nothing.


def _is_stopped(pid: int) -> bool:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")


def _connect(token: str, address: str, key: str | None) -> Any:
    # Most trainers are never stopped, and their process is smaller without ZeroMQ.
    from envserver.protocol.access import AccessKey, Endpoint
    from envserver.transports.remote.reconnecting import ReconnectingSocket

    return ReconnectingSocket(
        Endpoint.read(address), AccessKey.read(key) if key else None, token.encode()
    )


def keep_alive(trainer: int) -> None:
    sessions: dict[str, Any] = {}
    held: dict[str, Any] = {}
    unread, ran_at = b"", time.monotonic()
    while os.getppid() == trainer:
        if select.select([0], [], [], _LOOK_SECONDS)[0]:
            if not (chunk := os.read(0, 1 << 16)):
                return
            *lines, unread = (unread + chunk).split(b"\n")
            sessions.update(map(json.loads, lines))
            sessions = {token: way for token, way in sessions.items() if way}
        if not _is_stopped(trainer):
            ran_at = time.monotonic()
            while held:
                held.popitem()[1].close()
        for token, (address, key, grace) in sessions.items():
            if token not in held and time.monotonic() - ran_at > grace * _SHARE_OF_GRACE:
                held[token] = _connect(token, address, key)


if __name__ == "__main__":
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The trainer has just ended.
        keep_alive(int(sys.argv[1]))
    os._exit(0)
