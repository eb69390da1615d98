"""A replay's file in the state directory. docs/replay.md has the format."""

import contextlib
import fcntl
import hashlib
import io
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import astuple, replace

from envserver._native.replay import Store
from envserver.protocol.errors import EnvServerError, InvalidRequest, ServerUnavailable
from envserver.protocol.replay_spec import Contents, check_schema
from envserver.replay.rows import RowLayout
from envserver.replay.service.tally import Tally

MAGIC = b"envserver replay\n"
VERSION = 1
SUFFIX = ".replay"

_PREFIX = struct.Struct(f"<{len(MAGIC)}sIQ")  # The magic, the version and the header's length.
_DIGEST_BYTES = 32
_BLOCK_BYTES = 1 << 20  # Writers wait while one block is copied out, and never for the disk.


class Header(msgspec.Struct, frozen=True):
    contents: Contents
    counts: Tally

    @property
    def serials(self) -> range:
        """Those of the file's records."""
        written = self.counts.written
        return range(max(0, written - self.contents.parameters.capacity), written)

    @property
    def record_bytes(self) -> int:
        return 8 + (RowLayout(self.contents.schema).row_bytes if self.contents.schema else 0)


def lock_directory(state_dir: Path) -> BinaryIO:
    """Keep other servers out of `state_dir` until the returned file is closed."""
    with contextlib.ExitStack() as stack:
        try:
            state_dir.mkdir(0o700, parents=True, exist_ok=True)
            (state_dir / "replays").mkdir(0o700, exist_ok=True)
            lock = stack.enter_context((state_dir / "replays" / ".lock").open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ServerUnavailable(
                f"another server is using the state directory {state_dir}; stop it, or choose "
                "another directory"
            ) from None
        except OSError as error:
            raise InvalidRequest(
                f"cannot use {state_dir} as the state directory: {error}; choose another"
            ) from None
        stack.pop_all()
    return lock


def running_mark(path: Path) -> Path:
    """It exists while ids may have been given out that the file does not know of."""
    return path.with_name(f".{path.name}.running")


def draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def save(path: Path, contents: Contents, store: Store | None) -> None:
    """Write a draft, and only once that is on the disk put it in the last file's place."""
    header = Header(contents, Tally(*store.counts()) if store else Tally())
    body = msgspec.msgpack.encode(header)
    head = _PREFIX.pack(MAGIC, VERSION, len(body)) + body
    try:
        with open(draft(path), "wb", opener=lambda name, mode: os.open(name, mode, 0o600)) as file:
            file.write(head + hashlib.sha256(head).digest())
            digest = hashlib.sha256()
            for serial, block in _blocks(header):
                assert store
                store.export(serial, block)
                digest.update(block)
                file.write(block)
            file.write(digest.digest())
            file.flush()
            os.fsync(file.fileno())
        draft(path).replace(path)
    finally:
        draft(path).unlink(missing_ok=True)
    sync_directory(path)


def sync_directory(path: Path) -> None:
    """Make the creation, renaming or removal of `path` outlast a power cut."""
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def read_header(path: Path) -> Header:
    """Raises an EnvServerError that says what is wrong with the file."""
    with _reading(path) as file:
        return _read_header(file)


def restore(path: Path, store: Store, renumber: bool) -> None:
    """Fill a store that is not ready, and make it ready only if the whole file is sound.

    To `renumber` is to move all ids past any that could have been given out since the save: they
    start from the clock's nanoseconds, which rows cannot outrun.
    """
    with _reading(path) as file:
        header = _read_header(file)
        counts = header.counts
        if renumber:
            counts = replace(counts, first_id=max(counts.first_id + counts.written, time.time_ns()))
        store.begin(astuple(counts))
        digest = hashlib.sha256()
        for serial, block in _blocks(header):
            file.readinto(block)
            digest.update(block)
            store.restore(serial, block)
        if file.read() != digest.digest():
            raise ValueError("its rows do not match their checksum")
    store.finish()


def _blocks(header: Header) -> Iterator[tuple[int, memoryview]]:
    """Each block's first serial number, and room for its records."""
    serials, size = header.serials, header.record_bytes
    rows = _BLOCK_BYTES // size + 1
    room = memoryview(bytearray(rows * size))
    for serial in serials[::rows]:
        yield serial, room[: (serials.stop - serial) * size]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        if not path.is_file():
            raise OSError("it is not a file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise EnvServerError(f"it cannot be read: {error}") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise EnvServerError(f"it is damaged: {error}") from None


def _read_header(file: BinaryIO) -> Header:
    size, prefix = os.fstat(file.fileno()).st_size, file.read(_PREFIX.size)
    if len(prefix) < _PREFIX.size or not prefix.startswith(MAGIC):
        raise ValueError("it does not begin as a saved replay does")
    _, version, length = _PREFIX.unpack(prefix)
    body = file.read(min(length, size))
    if file.read(_DIGEST_BYTES) != hashlib.sha256(prefix + body).digest():
        raise ValueError("its header is cut short, or does not match its checksum")
    if version != VERSION:
        raise EnvServerError(
            f"it has format {version} and this envserver reads {VERSION}; upgrade envserver"
        )
    header = msgspec.msgpack.decode(body, type=Header)
    if header.contents.schema:
        check_schema(header.contents.schema)
    expected = file.tell() + len(header.serials) * header.record_bytes + _DIGEST_BYTES
    if size != expected:
        raise ValueError(f"it has {size:,} bytes, and should have {expected:,}")
    return header
