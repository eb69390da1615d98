"""Starting envserver's own processes, and tying their lives to their parent's."""

import ctypes
import fcntl
import os
import signal
import socket
import subprocess
import sys

_PR_SET_PDEATHSIG = 1

STOP_SIGNAL = signal.SIGRTMIN + 7  # Stops a worker. An env's libraries may take SIGTERM over.

# What a worker sends on its lifeline. Any other packet is the text of its env's failure.
NEEDS_CLOSE = b"\1"  # Killing it would lose something.
CLOSING = b"\2"  # It has begun to close its envs, or has closed some more.
CLOSED = b"\3"


def python_command(module: str, *arguments: str) -> list[str]:
    """A fresh interpreter, in which no file of the working directory can shadow a module."""
    return [sys.executable, "-P", "-m", module, *arguments]


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def tie_group(pair: tuple[socket.socket, socket.socket], group: int) -> None:
    """Have the kernel kill a process group once either end of an idle socket pair closes.

    The group's leader holds one end and this process the other, so it works whichever dies first.
    """
    for end in pair:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def stop_signals() -> list[signal.Signals]:
    """SIGTERM, and SIGHUP unless `nohup` has it ignored."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM] if ignored else [signal.SIGTERM, signal.SIGHUP]


def reap(process: "subprocess.Popen[bytes]", seconds: float) -> None:
    """Wait for a child that has been told to stop, and kill it if it takes longer."""
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def describe_exit(code: int) -> str:
    """How a process ended, from its return code."""
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"
