"""ZeroMQ calls that several processes share.

`send` and `receive` move messages of several frames at a third of the cost of pyzmq's own.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import zmq

Socket: TypeAlias = "zmq.Socket[bytes]"

DONTWAIT = int(zmq.DONTWAIT)  # Arithmetic on the enum costs more than the send.
_MORE = DONTWAIT | int(zmq.SNDMORE)
_COPY_BYTES = 1 << 19  # Lending a frame wakes a thread of pyzmq's: copying this much is cheaper.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_send, _get = zmq.backend.Socket.send, zmq.backend.Socket.get


def send(socket: Socket, frames: Sequence[Any]) -> None:
    """Never waits. Each frame is flat bytes, and a long one must not change afterwards."""
    last = len(frames) - 1
    for place, frame in enumerate(frames):
        _send(socket, frame, DONTWAIT if place == last else _MORE, len(frame) < _COPY_BYTES)


def receive(socket: Socket, flags: int = 0) -> list[Any]:
    """A zmq.Frame for each. Raises zmq.Again if no message comes within the socket's timeout."""
    frames = [frame := socket.recv(flags, copy=False)]
    while frame.more:
        frames.append(frame := socket.recv(copy=False))
    return frames


def is_readable(socket: Socket) -> bool:
    """Cheaper than a `receive` that raises."""
    return bool(_get(socket, _EVENTS) & _POLLIN)  # type: ignore[operator]


def join(dealer: Socket, token: bytes, path: str) -> None:
    """Connect to the coordinator at `path`, under the token that its lifeline gave."""
    dealer.set(zmq.ROUTING_ID, token)
    dealer.set(zmq.LINGER, 0)
    dealer.connect(f"ipc://{path}")
