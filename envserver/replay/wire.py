"""Messages on the Unix stream between a client and a replay's process: a header and a payload.

The two ends take turns, so one read can fetch a short message whole, and never a part of the next.
They also share a room, in which the client leaves the payloads of its longer requests.
"""

import fcntl
import mmap
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Sequence

from envserver._native.replay import poll_briefly
from envserver.protocol.replay_messages import MAX_PAYLOAD_BYTES, PART_BYTES
from envserver.shm import segment

SMALL_BYTES = PART_BYTES  # Any stream may take this much memory for a reply at any time.

_ADD_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1033, 2, 4  # conda-forge's fcntl lacks these names.
_PREFIX = struct.Struct("=II?")  # The two lengths, and whether the payload is in the room.
_SHORT_BYTES = 1 << 16  # Up to here, a copy costs less than a system call.
_ROOM_BYTES = PART_BYTES + (1 << 20)  # Only the pages that are used take memory.
_MOST_PIECES = 512  # That one system call takes.
_POLL_NS = 150_000  # Waking a process can take longer than all of the work that it is asked for.

Allocate = Callable[[int], memoryview]


def allocate_freely(size: int) -> memoryview:
    return memoryview(bytearray(size))


class MemoryBusy(Exception):
    """Other samples hold all of a ReplyMemory, for now."""


class ReplyMemory:
    """For the samples that a replay's process, or a gateway, has yet to send.

    Those above SMALL_BYTES take `limit` bytes together, however many clients ask at once.
    """

    def __init__(self, wait_seconds: float, limit: int = MAX_PAYLOAD_BYTES) -> None:
        self._wait_seconds, self._free = wait_seconds, limit
        self._freed = threading.Condition()

    def take(self, size: int) -> memoryview:
        """It is given back once nothing refers to it. If a wait frees too little, MemoryBusy."""
        if size <= SMALL_BYTES:
            return allocate_freely(size)
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # It has no pages until it is written.
        except OSError:
            raise MemoryError from None
        with self._freed:
            if not self._freed.wait_for(lambda: self._free >= size, self._wait_seconds):
                raise MemoryBusy
            self._free -= size
        weakref.finalize(memory, self._give_back, size)
        return memoryview(memory)

    def _give_back(self, size: int) -> None:
        with self._freed:
            self._free += size
            self._freed.notify_all()


def offer_room(stream: socket.socket) -> memoryview:
    """The replay's process begins each stream so. Its size is sealed, so no read can fault."""
    with segment.create_sparse("replay", _ROOM_BYTES, "each client of a replay") as file:
        fcntl.fcntl(file, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)
        socket.send_fds(stream, [b"r"], [file.fileno()], socket.MSG_NOSIGNAL)
        return memoryview(mmap.mmap(file.fileno(), _ROOM_BYTES))


def accept_room(stream: socket.socket) -> memoryview:
    """Raises ConnectionError if the peer has gone."""
    for descriptor in socket.recv_fds(stream, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]:
        with open(descriptor, "rb"):
            return memoryview(mmap.mmap(descriptor, 0))
    raise ConnectionError("the peer has gone")


def send(
    stream: socket.socket,
    header: bytes,
    frames: Sequence[bytes | bytearray | memoryview],
    room: memoryview | None = None,
) -> None:
    """The frames arrive as one payload."""
    size = payload_bytes(frames)
    if room and _SHORT_BYTES // 4 < size <= len(room):
        stop = 0
        for frame in frames:
            if (piece := memoryview(frame)).nbytes:
                start, stop = stop, stop + piece.nbytes
                room[start:stop] = piece.cast("B")
        return stream.sendall(_PREFIX.pack(len(header), size, True) + header, socket.MSG_NOSIGNAL)
    pieces = [_PREFIX.pack(len(header), size, False) + header, *frames]
    if size <= _SHORT_BYTES:
        return stream.sendall(b"".join(pieces), socket.MSG_NOSIGNAL)
    sent = stream.sendmsg(pieces[:_MOST_PIECES], (), socket.MSG_NOSIGNAL)
    for piece in [memoryview(each) for each in pieces]:
        while sent < piece.nbytes:  # A timeout then limits each wait, and not the whole.
            sent += stream.send(piece.cast("B")[sent:], socket.MSG_NOSIGNAL)
        sent -= piece.nbytes


def receive(
    stream: socket.socket, room: memoryview | None = None, allocate: Allocate = allocate_freely
) -> tuple[bytes, memoryview]:
    """Raises ConnectionError if the peer has gone, or breaks the rules.

    A payload in the room is left there. The peer can change it at any time.
    """
    poll_briefly(stream.fileno(), _POLL_NS)
    first = memoryview(stream.recv(_SHORT_BYTES))
    if len(first) < _PREFIX.size:
        first = _complete(stream, first, _PREFIX.size)
    header_bytes, size, is_in_room = _PREFIX.unpack_from(first)
    start = _PREFIX.size + header_bytes
    if max(header_bytes, size) > MAX_PAYLOAD_BYTES or len(first) > start + size:
        raise ConnectionError("the message is too long")
    header = bytes(_complete(stream, first[_PREFIX.size : start], header_bytes))
    if not is_in_room:
        return header, _complete(stream, first[start:], size, allocate)
    if not room or size > len(room):
        raise ConnectionError("the payload does not fit the room")
    return header, room[:size]


def payload_bytes(frames: Sequence[bytes | bytearray | memoryview]) -> int:
    return sum([memoryview(frame).nbytes for frame in frames])


def _complete(
    stream: socket.socket, begun: memoryview, size: int, allocate: Allocate = allocate_freely
) -> memoryview:
    if len(begun) == size:
        return begun
    data = allocate(size)
    data[: len(begun)] = begun
    left = data[len(begun) :]
    while left:
        if not (count := stream.recv_into(left)):
            raise ConnectionError("the peer has gone")
        left = left[count:]
    return data
