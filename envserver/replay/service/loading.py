"""A file of either version -> a store that is not yet ready."""

import hashlib
import itertools
import time
from pathlib import Path

from msgspec.structs import astuple, replace

from envserver._native.replay import STATE_BYTES
from envserver.protocol.errors import OutOfCapacity
from envserver.replay import files
from envserver.replay.layout import OpenStore

_BLOCK_BYTES = 1 << 20


def restore(path: Path, store: OpenStore, renumber: bool) -> None:
    """Fill the store, and make it ready only if the whole file is sound.

    To `renumber` is to move all ids past any that could have been given out since the save: they
    start from the clock's nanoseconds, which rows cannot outrun.
    """
    try:
        with files.reading(path) as saved:
            if renumber:
                first_id = max(saved.counts.first_id + saved.counts.written, time.time_ns())
                saved.counts = replace(saved.counts, first_id=first_id)
            if saved.index:
                _restore_blocks(saved, saved.index, store)
            else:
                _migrate_records(saved, store)
    except MemoryError:
        raise OutOfCapacity(
            "its observations need more memory than is free; raise `envserver serve --memory`, or "
            "enlarge /dev/shm"
        ) from None
    store.finish()


def _restore_blocks(saved: files.Saved, index: files.Index, store: OpenStore) -> None:
    stats, row_bytes = saved.counts, store.layout.row_bytes
    store.begin(astuple(stats), index.receipts)
    store.restore_log(index.floor, max((block.stop for block in index.frames), default=index.floor))
    for frames in index.frames:
        start = max(frames.position, index.floor)
        store.restore_frames(start, saved.read(frames.frames, "frames")[start - frames.position :])
    starts = [*(block.start for block in index.rows), stats.written]
    if starts != [stats.oldest, *(block.stop for block in index.rows)]:
        raise ValueError("some of its rows are missing")
    for block in index.rows:
        rows = saved.read(block.rows, "rows")
        if len(rows) != (block.stop - block.first) * row_bytes or block.start < block.first:
            raise ValueError("its rows are not those that it describes")
        states = saved.read(block.states, "priorities")
        store.restore_rows(block.start, states, rows[(block.start - block.first) * row_bytes :])


def _migrate_records(saved: files.Saved, store: OpenStore) -> None:
    """Version 1: each record is a float64 priority and then a row, as add() would be given it."""
    file, stats, layout = saved.file, saved.counts, store.layout
    size, oldest = 8 + layout.added_bytes, max(0, stats.written - layout.capacity)
    expected = file.tell() + (stats.written - oldest) * size + files.SHA_BYTES
    if saved.size != expected:
        raise ValueError(f"it has {saved.size:,} bytes, and should have {expected:,}")
    store.begin(astuple(replace(stats, oldest=oldest, written=oldest, size=0)), [])
    *starts, _ = itertools.accumulate((column.bytes for column in layout.columns), initial=8)
    digest, most = hashlib.sha256(), _BLOCK_BYTES // size + 1
    for first in range(oldest, stats.written, most):
        count = min(most, stats.written - first)
        records = memoryview(file.read(count * size))
        digest.update(records)
        store.add(count, layout.columns, [records[start:] for start in starts], size, b"", 0, 0)
        if store.stats().evicted:
            raise MemoryError
        states = bytearray(count * STATE_BYTES)  # No row has a link.
        for byte in range(8):
            states[byte : 8 * count : 8] = records[byte::size].tobytes()
        store.restore_rows(first, states, b"")
    if file.read() != digest.digest():
        raise ValueError("its rows do not match their checksum")
