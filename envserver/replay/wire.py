"""Messages on the Unix stream between a client and a replay's process: a header and a payload."""

import socket
import struct
from collections.abc import Sequence

from envserver.protocol.replay_messages import MAX_PAYLOAD_BYTES

_LENGTHS = struct.Struct("=II")
_JOINED_BYTES = 1 << 16  # Up to here, a copy costs less than a system call.


def send(
    stream: socket.socket, header: bytes, frames: Sequence[bytes | bytearray | memoryview]
) -> None:
    """The frames arrive as one payload."""
    size = payload_bytes(frames)
    pieces = [_LENGTHS.pack(len(header), size) + header, *frames]
    for piece in [b"".join(pieces)] if size <= _JOINED_BYTES else filter(len, pieces):
        stream.sendall(piece, socket.MSG_NOSIGNAL)


def receive(stream: socket.socket) -> tuple[bytearray, bytearray]:
    """Raises ConnectionError if the peer has gone, or is past the limits."""
    header_bytes, size = _LENGTHS.unpack(_read(stream, _LENGTHS.size))
    if max(header_bytes, size) > MAX_PAYLOAD_BYTES:
        raise ConnectionError("the message is too long")
    return _read(stream, header_bytes), _read(stream, size)


def payload_bytes(frames: Sequence[bytes | bytearray | memoryview]) -> int:
    return sum(memoryview(frame).nbytes for frame in frames)


def _read(stream: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    left = memoryview(data)
    while left:
        if not (count := stream.recv_into(left)):
            raise ConnectionError("the peer has gone")
        left = left[count:]
    return data
