"""How a server's processes log: to standard error, through a thread, so that none ever waits."""

import contextlib
import logging
import os
import queue
import select
import threading

from envserver.server.settings import Settings

_BACKLOG_BYTES = 8 << 20
_FLUSH_SECONDS = 1.0


class _StandardError:
    """While nobody reads it, text is kept up to a limit. The rest is dropped and counted."""

    def __init__(self) -> None:
        self._backlog: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._unwritten = self._dropped = 0
        self.thread = threading.Thread(target=self._run, daemon=True)

    def write(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if self._unwritten + len(data) > _BACKLOG_BYTES:
                self._dropped += len(data)
                return
            if self._dropped:
                data = b"[%d bytes of this log were not read in time]\n" % self._dropped + data
            self._unwritten, self._dropped = self._unwritten + len(data), 0
            self._backlog.put(data)

    def drain(self) -> None:
        """Wait until all is written, for as long as the reader keeps reading."""
        with self._changed:
            while self._unwritten and self._changed.wait(_FLUSH_SECONDS):
                pass

    def _run(self) -> None:
        while True:
            data = self._backlog.get()
            with contextlib.suppress(OSError):  # The terminal has closed, or the disk is full.
                rest = memoryview(data)
                while rest:
                    select.select([], [2], [])  # Another process may have made it non-blocking.
                    rest = rest[os.write(2, rest) :]
            with self._changed:
                self._unwritten -= len(data)
                self._changed.notify_all()


standard_error = _StandardError()


def start(settings: Settings) -> None:
    """An embedded server shares its trainer's standard error, so it logs only errors."""
    standard_error.thread.start()
    logging.basicConfig(
        stream=standard_error,
        level=logging.ERROR if settings.embedded else settings.log_level.upper(),
        format="%(asctime)s %(name)s %(levelname)s %(message)s",
    )
    logging.getLogger("envserver.env").setLevel(logging.INFO)
    logging.getLogger("zmq").setLevel(logging.ERROR)
    logging.getLogger("asyncio").setLevel(logging.WARNING)
