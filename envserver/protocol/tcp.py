"""The kernel's view of a TCP connection that ZeroMQ owns.

ZeroMQ counts only a whole frame as a sign of life, so it would cut a slow link in the middle of a
long one. Both ends count bytes instead.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

_INFO = struct.Struct("=52xI72xQ")  # Linux's tcp_info: tcpi_last_data_recv, tcpi_bytes_received.


@contextlib.contextmanager
def borrow(descriptor: int) -> Iterator[socket.socket]:
    """A copy of it. If ZeroMQ has closed it, this or the socket's use raises OSError."""
    copy = os.dup(descriptor)
    try:
        connection = socket.socket(
            socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, copy
        )
    except OSError:
        os.close(copy)
        raise
    with connection:
        yield connection


def silent_seconds(connection: socket.socket) -> float:
    """Since the latest byte arrived."""
    return _read_info(connection)[0] / 1000


def bytes_received(connection: socket.socket) -> int:
    return _read_info(connection)[1]


def _read_info(connection: socket.socket) -> tuple[int, ...]:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size)
    return _INFO.unpack(info.ljust(_INFO.size, b"\0"))
