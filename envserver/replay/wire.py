"""Messages on the Unix stream between a client and a replay's process: a header and a payload.

The two ends take turns, so one read can fetch a short message whole, and never a part of the next.
"""

import socket
import struct
from collections.abc import Sequence

from envserver.protocol.replay_messages import MAX_PAYLOAD_BYTES

_LENGTHS = struct.Struct("=II")
_SHORT_BYTES = 1 << 16  # Up to here, a copy costs less than a system call.
_MOST_PIECES = 512  # That one system call takes.


def send(
    stream: socket.socket, header: bytes, frames: Sequence[bytes | bytearray | memoryview]
) -> None:
    """The frames arrive as one payload."""
    size = payload_bytes(frames)
    pieces = [_LENGTHS.pack(len(header), size) + header, *frames]
    if size <= _SHORT_BYTES:
        return stream.sendall(b"".join(pieces), socket.MSG_NOSIGNAL)
    sent = stream.sendmsg(pieces[:_MOST_PIECES], (), socket.MSG_NOSIGNAL)
    for piece in [memoryview(each) for each in pieces]:
        if sent < piece.nbytes:
            stream.sendall(piece.cast("B")[sent:], socket.MSG_NOSIGNAL)
        sent = max(0, sent - piece.nbytes)


def receive(stream: socket.socket) -> tuple[bytearray, bytearray]:
    """Raises ConnectionError if the peer has gone, or breaks the rules."""
    first = memoryview(stream.recv(_SHORT_BYTES))
    if len(first) < _LENGTHS.size:
        first = memoryview(_complete(stream, first, _LENGTHS.size))
    header_bytes, size = _LENGTHS.unpack_from(first)
    start = _LENGTHS.size + header_bytes
    if max(header_bytes, size) > MAX_PAYLOAD_BYTES or len(first) > start + size:
        raise ConnectionError("the message is too long")
    header = _complete(stream, first[_LENGTHS.size : start], header_bytes)
    return header, _complete(stream, first[start:], size)


def payload_bytes(frames: Sequence[bytes | bytearray | memoryview]) -> int:
    return sum([memoryview(frame).nbytes for frame in frames])


def _complete(stream: socket.socket, begun: memoryview, size: int) -> bytearray:
    if len(begun) == size:
        return bytearray(begun)
    data = bytearray(size)
    data[: len(begun)] = begun
    left = memoryview(data)[len(begun) :]
    while left:
        if not (count := stream.recv_into(left)):
            raise ConnectionError("the peer has gone")
        left = left[count:]
    return data
