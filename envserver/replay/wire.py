"""Messages on the Unix stream between a client and a replay's process: a header and a payload.

The two ends take turns, so one read can fetch a short message whole, and never a part of the next.
"""

import socket
import struct
from collections.abc import Sequence

from envserver.protocol.replay_messages import MAX_PAYLOAD_BYTES

_LENGTHS = struct.Struct("=II")
_SHORT_BYTES = 1 << 16  # Up to here, a copy costs less than a system call.
ROOM_BYTES = 1 << 20  # A message up to this size goes without a wait, or a new buffer.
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


def receive(stream: socket.socket, room: memoryview | None = None) -> tuple[bytes, memoryview]:
    """Raises ConnectionError if the peer has gone, or breaks the rules.

    A payload that fits in `room` is left there, which spares it a copy.
    """
    first = room[: stream.recv_into(room)] if room else memoryview(stream.recv(_SHORT_BYTES))
    if len(first) < _LENGTHS.size:
        first = _complete(stream, first, _LENGTHS.size)
    header_bytes, size = _LENGTHS.unpack_from(first)
    start = _LENGTHS.size + header_bytes
    if max(header_bytes, size) > MAX_PAYLOAD_BYTES or len(first) > start + size:
        raise ConnectionError("the message is too long")
    header = bytes(_complete(stream, first[_LENGTHS.size : start], header_bytes))
    if room and start <= len(first) and start + size <= len(room):
        _fill(stream, room[len(first) : start + size])
        return header, room[start : start + size]
    return header, _complete(stream, first[start:], size)


def payload_bytes(frames: Sequence[bytes | bytearray | memoryview]) -> int:
    return sum([memoryview(frame).nbytes for frame in frames])


def _complete(stream: socket.socket, begun: memoryview, size: int) -> memoryview:
    if len(begun) == size:
        return memoryview(bytearray(begun))
    data = memoryview(bytearray(size))
    data[: len(begun)] = begun
    _fill(stream, data[len(begun) :])
    return data


def _fill(stream: socket.socket, left: memoryview) -> None:
    while left:
        if not (count := stream.recv_into(left)):
            raise ConnectionError("the peer has gone")
        left = left[count:]
