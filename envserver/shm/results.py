"""Buffers' results in a segment -> a frame for each -> one slot's rows of another segment.

native/binding/results.cpp does the work, and says what is in a frame.
"""

import functools
import mmap
from typing import Any

import lz4.block

from envserver._native.results import Packer, Unpacker
from envserver.shm.layout import Layout

_compress = functools.partial(lz4.block.compress, store_size=False)


def frame_bytes(layout: Layout, envs: int, ended: int) -> int:
    """The size of a frame for so many envs and ended episodes: all of their rows, but no infos."""
    per_env, per_ending = (
        sum(column.row_bytes for column in layout.of_role(role)) for role in ("result", "final")
    )
    return envs * per_env + ended * per_ending


def packer(memory: mmap.mmap, layout: Layout, network: bool) -> Packer:
    """If the frames cross a `network`, each is made short, and relies on the one before it."""
    return Packer(memory, layout, _compress if network else None)


def unpacker(memory: mmap.mmap, layout: Layout, slot: int, theirs: Layout) -> Unpacker:
    """For the frames that were packed from a segment of `their` layout."""
    their_rows = [rows.start for rows in theirs.buffer_slices]
    return Unpacker(memory, layout, slot, their_rows, _decompress)


def _decompress(frame: Any, size: int) -> bytes:
    try:
        return lz4.block.decompress(frame, size)  # type: ignore[no-any-return]
    except lz4.block.LZ4BlockError as error:
        raise ValueError(error) from None
