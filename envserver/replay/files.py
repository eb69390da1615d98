"""A replay's file: a preamble, two roots, and extents. See docs/reference/file-formats.md.

A root names the index, and the index names every other extent. A save writes only to space that the
index does not name, and takes effect when a root names the new index.
"""

import contextlib
import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from envserver._native.replay import STATE_BYTES
from envserver.protocol.errors import EnvServerError
from envserver.protocol.replay_spec import Contents, check_schema
from envserver.replay.stats import ReplayStats

MAGIC = b"envserver replay\n"
VERSION = 2
PAGE_BYTES = 4096  # Each root and extent starts a page, so a torn write harms no other.
ROOTS = (PAGE_BYTES, 2 * PAGE_BYTES)
FIRST_EXTENT = 3 * PAGE_BYTES
SHA_BYTES = 32

checksum = xxh3_64_intdigest

_PREFIX = struct.Struct(f"<{len(MAGIC)}sIQ")  # The magic, the version and the header's length.
_ROOT = struct.Struct("<4Q")  # The generation, and the index's extent. A checksum follows.

_Natural = Annotated[int, Meta(ge=0, le=2**62)]
_Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Extent(Struct, frozen=True, array_like=True):
    offset: _Natural
    size: _Natural
    checksum: int


class RowBlock(Struct, frozen=True, array_like=True):
    """Consecutive rows. Only the last of them count, as many as have a state."""

    first: _Natural
    stop: _Natural
    low: _Natural  # The part of the frame log that they use.
    high: _Natural
    rows: Extent
    states: Extent

    @property
    def start(self) -> int:
        return self.stop - self.states.size // STATE_BYTES


class FrameBlock(Struct, frozen=True, array_like=True):
    position: _Natural
    frames: Extent

    @property
    def stop(self) -> int:
        return self.position + self.frames.size


class Index(Struct, frozen=True):
    contents: Extent
    stats: ReplayStats
    rows: list[RowBlock] = []  # Oldest first, with no gaps.
    frames: list[FrameBlock] = []
    floor: _Natural = 0  # No row that counts uses a frame below this position.
    receipts: list[tuple[_Integer, _Integer, _Natural, _Natural]] = []

    def extents(self) -> Iterator[Extent]:
        yield self.contents
        yield from (extent for block in self.rows for extent in (block.rows, block.states))
        yield from (block.frames for block in self.frames)


class Root(NamedTuple):
    generation: int
    offset: int  # One of ROOTS.
    extent: Extent

    def pack(self) -> bytes:
        data = _ROOT.pack(self.generation, *msgspec.structs.astuple(self.extent))
        return data + checksum(data).to_bytes(8, "little")


class Header(Struct, frozen=True):
    """What a file of any version says of itself. Version 1 stores just this."""

    contents: Contents
    counts: ReplayStats


class Saved(NamedTuple):
    header: Header
    root: Root | None = None  # Version 1 has no root and no index; its records come next.
    file_index: Index | None = None


def preamble() -> bytes:
    """Version 1's, with an empty header, so that every release can read the version."""
    prefix = _PREFIX.pack(MAGIC, VERSION, 0)
    return prefix + hashlib.sha256(prefix).digest()


def read_header(path: Path) -> Header:
    """Raises an EnvServerError that says what is wrong with the file."""
    with reading(path) as file:
        return read_saved(file).header


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        if not path.is_file():
            raise OSError("it is not a file")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise EnvServerError(f"it cannot be read: {error}") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise EnvServerError(f"it is damaged: {error}") from None


def read_saved(file: BinaryIO) -> Saved:
    size, prefix = os.fstat(file.fileno()).st_size, file.read(_PREFIX.size)
    if len(prefix) < _PREFIX.size or not prefix.startswith(MAGIC):
        raise ValueError("it does not begin as a saved replay does")
    _, version, length = _PREFIX.unpack(prefix)
    body = file.read(min(length, size))
    if file.read(SHA_BYTES) != hashlib.sha256(prefix + body).digest():
        raise ValueError("its header is cut short, or does not match its checksum")
    if version == 1:
        saved = Saved(msgspec.msgpack.decode(body, type=Header))
    elif version == VERSION:
        root = _newest_root(file)
        index = msgspec.msgpack.decode(read_extent(file, root.extent, "index"), type=Index)
        contents = read_extent(file, index.contents, "description")
        header = Header(msgspec.msgpack.decode(contents, type=Contents), index.stats)
        saved = Saved(header, root, index)
    else:
        raise EnvServerError(
            f"it has format {version} and this envserver reads up to {VERSION}; upgrade envserver"
        )
    if saved.header.contents.schema:
        check_schema(saved.header.contents.schema)
    return saved


def read_extent(file: BinaryIO, extent: Extent, what: str) -> bytes:
    size, end = os.fstat(file.fileno()).st_size, extent.offset + extent.size
    if size < end:
        raise ValueError(f"it has {size:,} bytes, and should have at least {end:,}")
    data = os.pread(file.fileno(), extent.size, extent.offset)
    if checksum(data) != extent.checksum:
        raise ValueError(f"the checksum of its {what} is wrong")
    return data


def _newest_root(file: BinaryIO) -> Root:
    """Both are the same, unless a save was cut short while it wrote them."""
    sound = []
    for offset in ROOTS:
        data = os.pread(file.fileno(), _ROOT.size + 8, offset)
        generation, *extent = _ROOT.unpack_from(data.ljust(_ROOT.size))
        if (root := Root(generation, offset, Extent(*extent))).pack() == data:
            sound.append(root)
    if not sound:
        raise ValueError("neither of its roots matches its checksum")
    return max(sound, key=lambda root: root.generation)
