"""Memory for the samples that a replay's process, or a gateway, has yet to send."""

import mmap
import threading
import weakref

from envserver.protocol import replay_messages as r

SMALL_BYTES = r.PART_BYTES  # Any stream may take this much at any time.


class ReplyMemory:
    """Larger samples take `limit` bytes together, however many clients ask at once."""

    def __init__(self, wait_seconds: float, limit: int = r.MAX_PAYLOAD_BYTES) -> None:
        self._wait_seconds, self._free = wait_seconds, limit
        self._freed = threading.Condition()

    def take(self, size: int) -> memoryview | None:
        """It is given back once nothing refers to it. None if the wait does not free enough."""
        if size <= SMALL_BYTES:
            return memoryview(bytearray(size))
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # It has no pages until it is written.
        except OSError:
            raise MemoryError from None
        with self._freed:
            if not self._freed.wait_for(lambda: self._free >= size, self._wait_seconds):
                return None
            self._free -= size
        weakref.finalize(memory, self._give_back, size)
        return memoryview(memory)

    def _give_back(self, size: int) -> None:
        with self._freed:
            self._free += size
            self._freed.notify_all()
