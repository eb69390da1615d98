"""A segment's columns as NumPy arrays."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envserver.shm.layout import Layout


def column_arrays(memory: mmap.mmap, layout: Layout) -> dict[str, NDArray[Any]]:
    """Writable views, which keep the memory mapped."""
    raw = np.frombuffer(memory, np.uint8)
    return {
        name: np.ndarray((layout.num_envs, *column.shape), column.dtype, raw, column.offset)
        for name, column in layout.columns.items()
    }
