"""Runs env code in a fork, which may crash or hang while this process carries on."""

import ctypes
import faulthandler
import os
import select
import signal
import tempfile
import traceback
from collections.abc import Callable

from msgspec import Struct

from envserver.protocol.processes import describe_exit, die_with_parent

_OUTPUT_BYTES = 20_000
_RETURNED = 86  # Not 0, which an env's own call of exit() is likely to give.


class Outcome(Struct):
    written: bytes
    output: str  # The end of its stdout and stderr.
    death: str  # Such as "was killed by SIGSEGV"; empty if the work returned.

    def describe_death(self) -> str:
        return self.death + (f". Its last output:\n{self.output}" if self.output else "")


def run_forked(work: Callable[[int], object], seconds: float | None = None) -> Outcome:
    """`work` gets a descriptor to write its results to."""
    with tempfile.TemporaryFile() as results, tempfile.TemporaryFile() as output:
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            _work(work, results.fileno(), output.fileno())
        os.close(writer)
        finished = False
        try:
            finished = bool(select.select([reader], [], [], seconds)[0])
        finally:
            os.close(reader)
            if not finished:
                os.kill(child, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        printed = output.read().decode(errors="replace").strip()
        results.seek(0)
        if not finished:
            return Outcome(results.read(), printed, f"did not finish within {seconds:g} s")
        return Outcome(results.read(), printed, "" if code == _RETURNED else describe_exit(code))


def _work(work: Callable[[int], object], results: int, output: int) -> None:
    code = 1
    try:
        die_with_parent()
        signal.set_wakeup_fd(-1)
        faulthandler.disable()  # It would report the crash as the parent's own.
        for stream in (1, 2):
            os.dup2(output, stream)
        libc = ctypes.CDLL(None)
        libc.setbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None)  # A crash must not lose it.
        work(results)
        code = _RETURNED
    except BaseException:
        os.write(output, traceback.format_exc().encode())
    finally:
        os._exit(code)
