import mmap
from collections.abc import Callable, Sequence
from typing import Any

from envserver.protocol.wire import Contents
from envserver.shm.layout import Layout

class Packer:
    def __init__(
        self, memory: mmap.mmap, layout: Layout, compress: Callable[[bytes], bytes] | None, /
    ) -> None: ...
    def pack(self, buffers: Sequence[int], /) -> tuple[list[Contents], list[bytes]]: ...
    def spills(self, buffers: Sequence[int], /) -> list[int]: ...
    def kept_bytes(self) -> int: ...
    def start_over(self) -> None: ...

class Unpacker:
    def __init__(
        self,
        memory: mmap.mmap,
        layout: Layout,
        slot: int,
        their_rows: Sequence[int],
        decompress: Callable[[Any, int], bytes],
        /,
    ) -> None: ...
    def unpack(
        self, buffers: Sequence[int], contents: Sequence[Contents], frames: Sequence[Any], /
    ) -> list[int]: ...
