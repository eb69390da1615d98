"""POSIX shared memory with no name, which vanishes with its last descriptor and mapping."""

import ctypes
import errno
import mmap
import os
import resource
import shutil
import tempfile
from typing import BinaryIO

from envserver.protocol import text
from envserver.protocol.errors import OutOfCapacity

DIRECTORY = "/dev/shm"
_MEMFD_FLAGS = 1 | 2  # MFD_CLOEXEC | MFD_ALLOW_SEALING


def create(size: int, purpose: str = "the pool") -> BinaryIO:
    """Reserve every page now, so that a full /dev/shm is an error here and never a SIGBUS."""
    file = tempfile.TemporaryFile(dir=DIRECTORY, prefix="envserver-", buffering=0)  # noqa: SIM115
    try:
        extend(file, size, purpose)
    except BaseException:
        file.close()
        raise
    return file


def create_sparse(name: str, size: int, purpose: str) -> BinaryIO:
    """A file in memory that can be sealed. It is outside /dev/shm, which is often small."""
    _require_file_size(size, purpose)
    libc = ctypes.CDLL(None, use_errno=True)  # conda-forge's Python lacks os.memfd_create.
    if (descriptor := libc.memfd_create(f"envserver-{name}".encode(), _MEMFD_FLAGS)) < 0:
        raise OutOfCapacity(f"cannot make shared memory: {os.strerror(ctypes.get_errno())}")
    file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
    file.truncate(size)
    return file


def largest_file() -> int:
    """Shared memory is a file to `ulimit -f`."""
    return resource.getrlimit(resource.RLIMIT_FSIZE)[0] % 2**63  # No limit is -1.


def _require_file_size(size: int, purpose: str) -> None:
    if size > (limit := largest_file()):
        raise OutOfCapacity(
            f"{purpose} needs {text.size(size)} of shared memory, and `ulimit -f` allows "
            f"{text.size(limit)}; ask for less, or raise that limit"
        )


def extend(file: BinaryIO, size: int, purpose: str) -> None:
    """Reserve pages up to `size`."""
    _require_file_size(size, purpose)
    free = shutil.disk_usage(DIRECTORY)
    refusal = OutOfCapacity(
        f"{purpose} needs {text.size(size)} of shared memory, and {DIRECTORY} has "
        f"{text.size(free.free)} free; ask for less, or enlarge it (in Docker: shm_size or "
        "--shm-size)"
    )
    # A tmpfs with no limit reports a total of 0.
    if free.total and size - os.fstat(file.fileno()).st_size > free.free:
        raise refusal
    try:
        os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise (refusal if error.errno in (errno.ENOSPC, errno.ENOMEM) else error) from None


def adopt(descriptor: int) -> mmap.mmap:
    """Map a segment, and close the descriptor that it came by."""
    try:
        return mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        os.close(descriptor)
