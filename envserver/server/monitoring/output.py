"""What a worker prints -> the server's log."""

import asyncio
import codecs
import logging
import os
import time
from typing import IO

from envserver.protocol import text
from envserver.server.monitoring import logs

_log = logging.getLogger("envserver.env")

_BURST_BYTES = 256 << 10
_BYTES_PER_SECOND = 8 << 10
_LINE_OVERHEAD = 50  # The time and the level.
_LONGEST_LINE = 4000
_TAIL_BYTES = 4000


class PoolLog:
    """One pool's share of a shared server's log. Each line is escaped, and names the pool."""

    def __init__(self, name: str) -> None:
        self._name = text.plain(name)
        self._allowance = float(_BURST_BYTES)
        self._refilled_at = time.monotonic()
        self._dropped = 0

    def write(self, output: str) -> None:
        """Whole lines. Those that come faster than the pool may log are dropped and counted."""
        before, self._refilled_at = self._refilled_at, time.monotonic()
        earned = (self._refilled_at - before) * _BYTES_PER_SECOND
        self._allowance = min(self._allowance + earned, _BURST_BYTES)
        if self._dropped and self._allowance >= _BYTES_PER_SECOND:
            self.flush()
        while output and not self._dropped and self._allowance > 0:
            line = output[:_LONGEST_LINE].partition("\n")[0]
            output = output[len(line) :].removeprefix("\n")
            shown = text.plain(line, keep="\t")
            self._allowance -= len(shown) + len(self._name) + _LINE_OVERHEAD
            _log.info("%s: %s", self._name, shown)
        self._dropped += len(output)

    def flush(self) -> None:
        """Say how much was dropped."""
        if self._dropped:
            _log.warning(
                "%s printed too fast; %d characters are left out", self._name, self._dropped
            )
            self._dropped = 0


class OutputReader:
    """Keeps a worker's pipe empty. With no `log`, the text goes to standard error as it comes."""

    def __init__(self, pipe: IO[bytes], log: PoolLog | None) -> None:
        self.tail = b""
        self._pipe, self._log = pipe, log
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._unfinished = ""
        self._loop = asyncio.get_running_loop()
        os.set_blocking(pipe.fileno(), False)
        self._loop.add_reader(pipe, self._read)

    def close(self) -> None:
        """Pass on what is left."""
        self._read()
        self._loop.remove_reader(self._pipe)
        self._pipe.close()
        if self._log:
            self._log.write(self._unfinished)
            self._log.flush()

    def _read(self) -> None:
        try:
            chunk = os.read(self._pipe.fileno(), 1 << 16)
        except BlockingIOError:
            return
        if not chunk:
            self._loop.remove_reader(self._pipe)
            return
        self.tail = (self.tail + chunk)[-_TAIL_BYTES:]
        output = self._unfinished + self._decode(chunk)
        if not self._log:
            logs.standard_error.write(text.plain(output, keep="\n\t"))
            return
        end = output.rfind("\n") + 1
        if len(output) - end >= _LONGEST_LINE:
            end = len(output)
        self._log.write(output[:end])
        self._unfinished = output[end:]
