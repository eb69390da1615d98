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

from msgspec import DecodeError, Meta, Struct, structs
from msgspec.msgpack import decode
from xxhash import xxh3_64_intdigest

from envserver._native.replay import STATE_BYTES
from envserver.protocol.errors import EnvServerError
from envserver.protocol.replay_spec import Contents, check_schema
from envserver.protocol.spec import Natural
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

_Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Extent(Struct, frozen=True, array_like=True):
    offset: Natural
    size: Natural
    checksum: int


class RowBlock(Struct, frozen=True, array_like=True):
    """Consecutive rows. Only the last of them count, as many as have a state."""

    first: Natural
    stop: Natural
    low: Natural  # The part of the frame log that they use.
    high: Natural
    rows: Extent
    states: Extent

    @property
    def start(self) -> int:
        return self.stop - self.states.size // STATE_BYTES


class FrameBlock(Struct, frozen=True, array_like=True):
    position: Natural
    frames: Extent

    @property
    def stop(self) -> int:
        return self.position + self.frames.size


class Index(Struct, frozen=True):
    contents: Extent
    stats: ReplayStats
    rows: list[RowBlock] = []  # Oldest first, with no gaps.
    frames: list[FrameBlock] = []
    floor: Natural = 0  # No row that counts uses a frame below this position.
    receipts: list[tuple[_Integer, _Integer, Natural, Natural]] = []

    def extents(self) -> Iterator[Extent]:
        yield self.contents
        yield from (extent for block in self.rows for extent in (block.rows, block.states))
        yield from (block.frames for block in self.frames)


class Root(NamedTuple):
    generation: int
    offset: int  # One of ROOTS.
    extent: Extent

    def pack(self) -> bytes:
        data = _ROOT.pack(self.generation, *structs.astuple(self.extent))
        return data + checksum(data).to_bytes(8, "little")


class Header(Struct, frozen=True):
    """Version 1's. Its records come next."""

    contents: Contents
    counts: ReplayStats


class Saved:
    """What an open file of any version says of itself. Version 1 has no root and no index."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.root: Root | None = None
        self.index: Index | None = None
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(MAGIC):
            raise ValueError("it does not begin as a saved replay does")
        _, version, length = _PREFIX.unpack(prefix)
        body = file.read(min(length, self.size))
        if file.read(SHA_BYTES) != hashlib.sha256(prefix + body).digest():
            raise ValueError("its header is cut short, or does not match its checksum")
        if version == 1:
            header = decode(body, type=Header)
            self.contents, self.counts = header.contents, header.counts
        elif version == VERSION:
            self.root = _newest_root(file)
            self.index = decode(self.read(self.root.extent, "index"), type=Index)
            self.contents = decode(self.read(self.index.contents, "description"), type=Contents)
            self.counts = self.index.stats
        else:
            raise EnvServerError(
                f"it has format {version} and this envserver reads up to {VERSION}; upgrade "
                "envserver"
            )
        if self.contents.schema:
            check_schema(self.contents.schema)

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def read(self, extent: Extent, what: str) -> memoryview:
        if self.size < (end := extent.offset + extent.size):
            raise ValueError(f"it has {self.size:,} bytes, and should have at least {end:,}")
        data = os.pread(self.file.fileno(), extent.size, extent.offset)
        if checksum(data) != extent.checksum:
            raise ValueError(f"the checksum of its {what} is wrong")
        return memoryview(data)


def preamble() -> bytes:
    """Version 1's, with an empty header, so that every release can read the version."""
    prefix = _PREFIX.pack(MAGIC, VERSION, 0)
    return prefix + hashlib.sha256(prefix).digest()


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Saved]:
    """Raises an EnvServerError that says what is wrong with the file."""
    try:
        if not path.is_file():
            raise OSError("it is not a file")
        with path.open("rb") as file:
            yield Saved(file)
    except OSError as error:
        raise EnvServerError(f"it cannot be read: {error}") from None
    except (ValueError, DecodeError, RecursionError) as error:
        raise EnvServerError(f"it is damaged: {error}") from None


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
