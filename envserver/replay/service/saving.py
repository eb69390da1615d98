"""A store that is in use -> its file, writing only what the file lacks.

Rows are copied newest first, down to those that the file has. If writers overwrite the oldest
before their turn comes, as many of the rows that came since are saved instead, oldest first. Those
are kept from writers until they are copied, so a writer waits only if it is a whole ring ahead. A
file always holds one unbroken run of rows, with all of their frames.
"""

import contextlib
import fcntl
import mmap
import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from envserver._native.replay import STATE_BYTES, Outdated
from envserver.protocol.errors import EnvServerError
from envserver.protocol.replay_spec import Contents
from envserver.replay import directory, files
from envserver.replay.files import Extent, FrameBlock, Index, Root, RowBlock, Saved
from envserver.replay.layout import OpenStore
from envserver.replay.stats import ReplayStats
from envserver.shm.layout import round_up

_BLOCK_BYTES = 1 << 20  # The store is locked while one block of rows is copied, not written.
_KEEP_NS = 5 * 10**9  # Writers wait for no save that has made no progress for this long.
_SMALL_SHARE = 16  # A block under this share of a full one is written again with what follows it.
_NEWEST = 2**62
_NO_SAVE = Index(Extent(0, 0, 0), ReplayStats())


def save(path: Path, contents: Contents, store: OpenStore | None) -> None:
    """If it fails or is killed, the file holds the last save or this one."""
    stats = store.stats() if store else ReplayStats()
    stamped = replace(stats, saved_ns=max(time.time_ns(), stats.saved_ns + 1))
    last = _last_save(path, contents, stats)
    with path.open("r+b", buffering=0) if last else _draft(path) as file:
        extents = _Extents(file, last)
        try:
            description = extents.write(msgspec.msgpack.encode(contents), extents.last.contents)
            index = Index(description, stamped)
            index = _Rows(extents, store).save(index) if store else index
        except OSError:
            extents.give_back()
            raise
        extents.commit(index)
    if store:
        store.mark_saved(stamped.saved_ns)


def _last_save(path: Path, contents: Contents, stats: ReplayStats) -> Saved | None:
    """None unless the file is the very one that the store last wrote or was restored from.

    A link, or a file that is read-only, is someone's copy, and is replaced rather than changed.
    """
    with contextlib.suppress(EnvServerError), files.reading(path) as saved:
        status = path.lstat()
        is_linked = path.is_symlink() or status.st_nlink > 1
        is_writable = status.st_mode & stat.S_IWUSR and os.access(path, os.W_OK)
        is_same = (saved.contents.uid, saved.counts.saved_ns) == (contents.uid, stats.saved_ns)
        if is_same and stats.saved_ns and is_writable and not is_linked:
            return saved
    return None


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the old one's place once it is on the disk."""
    draft = directory.draft(path)
    try:
        with open(draft, "wb", 0, opener=lambda name, mode: os.open(name, mode, 0o600)) as file:
            _write_at(file, files.preamble(), 0)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    directory.sync_directory(path)


def _write_at(file: BinaryIO, data: bytes | memoryview, offset: int) -> None:
    left = memoryview(data)
    while left:
        left = left[os.pwrite(file.fileno(), left, offset + len(data) - len(left)) :]


class _Extents:
    """Writes into the space that the last save does not use."""

    def __init__(self, file: BinaryIO, saved: Saved | None) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._root = saved.root if saved else None
        self.last = saved.index if saved and saved.index else _NO_SAVE
        used = [self._root.extent, *self.last.extents()] if self._root else []
        self._free = _gaps(map(_pages, used), files.FIRST_EXTENT, _NEWEST)

    def write(self, data: bytes | memoryview, last: Extent | None = None) -> Extent:
        """If `last` holds the same bytes, it serves again."""
        checksum = files.checksum(data)
        if last and (last.size, last.checksum) == (len(data), checksum):
            return last
        _write_at(self._file, data, start := self._allocate(len(data)))
        return Extent(start, len(data), checksum)

    def write_pages(self, room: memoryview, size: int) -> Extent:
        """The start of memory that begins a page. It passes the page cache by, which takes most of
        a save's CPU time, unless the file system refuses that."""
        pages = room[: round_up(size, files.PAGE_BYTES)]
        flags = fcntl.fcntl(self._file, fcntl.F_GETFL)
        extent = Extent(self._allocate(size), size, files.checksum(room[:size]))
        try:
            fcntl.fcntl(self._file, fcntl.F_SETFL, flags | os.O_DIRECT)
            _write_at(self._file, pages, extent.offset)
        except OSError:
            fcntl.fcntl(self._file, fcntl.F_SETFL, flags)
            _write_at(self._file, pages, extent.offset)
        finally:
            fcntl.fcntl(self._file, fcntl.F_SETFL, flags)
        return extent

    def _allocate(self, size: int) -> int:
        size = round_up(size, files.PAGE_BYTES)
        place = next(i for i, (start, stop) in enumerate(self._free) if stop - start >= size)
        start, stop = self._free[place]
        self._free[place : place + 1] = [(start + size, stop)] * (start + size < stop)
        return start

    def give_back(self) -> None:
        """What a failed save added to the file, which may have filled the disk."""
        os.ftruncate(self._file.fileno(), self._size)

    def commit(self, index: Index) -> None:
        """The root that named the last save is written second, so one is always sound."""
        extent, descriptor = self.write(msgspec.msgpack.encode(index)), self._file.fileno()
        generation, current, _ = self._root or (0, 0, None)
        os.fdatasync(descriptor)
        for offset in sorted(files.ROOTS, key=lambda offset: offset == current):
            _write_at(self._file, Root(generation + 1, offset, extent).pack(), offset)
            os.fdatasync(descriptor)
        end = max(each.offset + each.size for each in (extent, *index.extents()))
        os.ftruncate(descriptor, end)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class _Rows:
    """Copies one save's rows and frames."""

    def __init__(self, extents: _Extents, store: OpenStore) -> None:
        self._extents = extents
        self._store = store
        layout = store.layout
        count = _BLOCK_BYTES // (layout.row_bytes + STATE_BYTES + layout.step_bytes // 4) + 1
        self._rows = memoryview(bytearray(count * layout.row_bytes))
        self._states = memoryview(bytearray(count * STATE_BYTES))
        room_bytes = round_up(_BLOCK_BYTES, files.PAGE_BYTES)
        self._room = memoryview(mmap.mmap(-1, room_bytes, mmap.MAP_PRIVATE))
        self._frames = list(extents.last.frames)
        self._missing = _gaps(((each.position, each.stop) for each in self._frames), 0, _NEWEST)
        self._floor = 0
        self._kept = 0  # Writers may not overwrite this row, or any later one.

    def save(self, index: Index) -> Index:
        try:
            self._keep(0)  # All, until it is known which is the newest.
            stats = replace(self._store.stats(), saved_ns=index.stats.saved_ns)
            self._keep(stats.written)
            wanted = stats.written - stats.oldest
            blocks = self._backwards(stats.written)
            start, floor = blocks[0].start if blocks else stats.written, self._floor
            blocks += self._forwards(stats.written, start, wanted)
        finally:
            self._store.keep(0, 0)
        if not blocks:
            return replace(index, stats=replace(stats, oldest=stats.written, size=0))
        stop, floor = blocks[-1].stop, max(floor, min(block.low for block in blocks))
        receipts = [
            (sender, token, max(0, stored - max(0, last - stop)), min(last, stop))
            for sender, token, stored, last in self._store.export_receipts()
        ]
        size = max(0, stop - start - (wanted - stats.size))
        return replace(
            index,
            stats=replace(stats, oldest=start, written=stop, size=size),
            rows=list(blocks),
            frames=self._merged(block for block in self._frames if block.stop > floor),
            floor=floor,
            receipts=receipts,
        )

    def _keep(self, serial: int) -> None:
        self._kept = serial
        self._store.keep(serial, _KEEP_NS)

    def _backwards(self, cursor: int) -> deque[RowBlock]:
        """From the row before `cursor` to the oldest that is still there when its turn comes."""
        saved = list(self._extents.last.rows)
        blocks: deque[RowBlock] = deque()
        is_small = saved and saved[-1].states.size * _SMALL_SHARE < len(self._states)
        if is_small and saved[-1].stop < cursor:
            saved.pop()
        while True:
            if saved and saved[-1].stop == cursor:
                block = self._refresh(saved.pop())
            else:
                block = self._copy(saved[-1].stop if saved else 0, cursor)
            if not block:
                return blocks
            blocks.appendleft(block)
            cursor = block.start
            self._keep(self._kept)

    def _forwards(self, cursor: int, start: int, wanted: int) -> Iterator[RowBlock]:
        """The rows from `cursor` on, which are kept, until there are `wanted` from `start` on.

        If memory for frames has run out, the store may hold fewer by now, and more than that might
        not fit when they are restored.
        """
        while True:
            now = self._store.stats()
            end = min(now.written, start + min(wanted, now.written - now.oldest))
            if cursor >= end:
                return
            block = self._copy(cursor, min(end, cursor + len(self._states) // STATE_BYTES))
            if not block or block.first != cursor:
                raise OSError(
                    f"the save stalled for over {_KEEP_NS / 1e9:g} s, and its rows were "
                    "overwritten meanwhile"
                )
            self._keep(cursor := block.stop)
            yield block

    def _refresh(self, block: RowBlock) -> RowBlock | None:
        """The file has its rows, whose priorities and links may have changed."""
        states = memoryview(bytearray(block.states.size))
        first, stop, _, _, floor = self._store.export_rows(0, block.stop, states, bytearray())
        if first == stop:
            return None
        self._floor = floor
        states = states[: (stop - first) * STATE_BYTES]
        return replace(block, states=self._extents.write(states, block.states))

    def _copy(self, first: int, stop: int) -> RowBlock | None:
        """The newest of these rows that are stored and fit a block. None if they are gone."""
        while True:  # If frames are overwritten meanwhile, so are the oldest of the rows.
            first, stop, low, high, floor = self._store.export_rows(
                first, stop, self._states, self._rows
            )
            if first == stop:
                return None
            if self._copy_frames(low, high):
                break
        self._floor = floor
        rows = self._extents.write(self._rows[: (stop - first) * self._store.layout.row_bytes])
        states = self._extents.write(self._states[: (stop - first) * STATE_BYTES])
        return RowBlock(first, stop, low, high, rows, states)

    def _copy_frames(self, low: int, high: int) -> bool:
        blocks = []
        try:
            for start, stop in self._missing:
                end = min(stop, high)
                for position in range(max(start, low), end, _BLOCK_BYTES):
                    blocks.append(self._write_frames(position, min(end, position + _BLOCK_BYTES)))
                    self._keep(self._kept)
        except Outdated:
            return False
        self._frames += blocks
        self._missing = [gap for span in self._missing for gap in _gaps([(low, high)], *span)]
        return True

    def _merged(self, blocks: Iterable[FrameBlock]) -> list[FrameBlock]:
        """A slow writer would otherwise add a page and an entry to the file with every save."""
        small = _BLOCK_BYTES // _SMALL_SHARE
        runs: list[list[FrameBlock]] = []
        for block in sorted(blocks, key=lambda block: block.position):
            follows = runs and runs[-1][-1].stop == block.position
            if follows and max(block.position - runs[-1][0].position, block.frames.size) < small:
                runs[-1].append(block)
            else:
                runs.append([block])
        for run in runs:
            if len(run) > 1:
                with contextlib.suppress(Outdated):
                    run[:] = [self._write_frames(run[0].position, run[-1].stop)]
        return [block for run in runs for block in run]

    def _write_frames(self, start: int, stop: int) -> FrameBlock:
        self._store.export_frames(start, self._room[: stop - start])
        return FrameBlock(start, self._extents.write_pages(self._room, stop - start))


def _pages(extent: Extent) -> tuple[int, int]:
    return extent.offset, round_up(extent.offset + extent.size, files.PAGE_BYTES)


def _gaps(spans: Iterable[tuple[int, int]], start: int, stop: int) -> list[tuple[int, int]]:
    """The parts from `start` to `stop` that no span covers, in order."""
    gaps = []
    for low, high in [*sorted(spans), (stop, stop)]:
        if start < min(low, stop):
            gaps.append((start, min(low, stop)))
        start = max(start, high)
    return gaps
