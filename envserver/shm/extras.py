"""The column that carries a step's extras to the recorder.

It has the plan's `extras_bytes` for each env, since a pool opens before its extras are known. Rows
are packed at their real width, so only that much is touched, or sent to a remote server.
"""

import mmap

from envserver.shm.layout import Layout


def extras_rows(memory: mmap.mmap, layout: Layout, buffer: int, width: int) -> memoryview:
    start, rows = layout.columns["extras"].offset, layout.buffer_slices[buffer]
    return memoryview(memory)[start + rows.start * width : start + rows.stop * width]
