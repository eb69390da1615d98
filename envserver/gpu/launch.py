"""The trainer's hold on its copier process."""

import contextlib
import os
import subprocess
import weakref
from multiprocessing.connection import Connection, Pipe

import msgspec

from envserver.gpu.copier import READY, Setup
from envserver.gpu.slabs import Slabs
from envserver.protocol.errors import EnvServerError, OutOfCapacity, WorkerCrashed
from envserver.protocol.messages import Failure
from envserver.protocol.processes import describe_exit, python_command, reap
from envserver.protocol.spec import Plan

_START_SECONDS = 120.0
_STOP_SECONDS = 5.0
_WITHOUT = 'staging="trainer" needs no second process on the GPU, and no CUDA IPC'


class Copier:
    """It is staging the pool's buffers once this is made."""

    def __init__(self, plan: Plan, descriptor: int, slabs: Slabs) -> None:
        self._device = slabs.device.name
        setup = Setup(plan, self._device, slabs.export(), os.getpid())
        self._lifeline, theirs = Pipe()
        with theirs:
            descriptors = (theirs.fileno(), descriptor)
            self._process = subprocess.Popen(
                python_command("envserver.gpu.copier", *map(str, descriptors)),
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # Ctrl-C is for the trainer alone.
            )
        self.pid = self._process.pid
        self._finalizer = weakref.finalize(self, _stop, self._process, self._lifeline, slabs)
        try:
            self._greet(setup)
        except BaseException:
            self.kill()
            raise

    def __str__(self) -> str:
        return f"the copier for {self._device}"

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def describe_death(self) -> str:
        """Why it is not alive."""
        with contextlib.suppress(EOFError, OSError):
            if self._lifeline.poll():
                return f"stopped: {_failure(self._lifeline.recv_bytes()).message}"
        return describe_exit(self._process.wait())

    def kill(self) -> None:
        self._process.kill()
        self.close()

    def close(self) -> None:
        self._finalizer()

    def disown(self) -> None:
        """In a forked child."""
        if self._finalizer.detach():
            self._lifeline.close()
            self._process.returncode = 0  # It is not this process's child to wait for.

    def _greet(self, setup: Setup) -> None:
        try:
            self._lifeline.send_bytes(msgspec.msgpack.encode(setup))
            if not self._lifeline.poll(_START_SECONDS):
                raise WorkerCrashed(f"the copier did not start in {_START_SECONDS:g} s; {_WITHOUT}")
            reply = self._lifeline.recv_bytes()
        except (EOFError, ConnectionError):
            ending = describe_exit(self._process.wait())
            raise WorkerCrashed(f"the copier {ending} as it started; {_WITHOUT}") from None
        if reply != READY:
            cause = _failure(reply).error()
            kind = OutOfCapacity if isinstance(cause, OutOfCapacity) else EnvServerError
            raise kind(f"the copier could not start: {cause}. {_WITHOUT}")


def _failure(reply: bytes) -> Failure:
    return msgspec.msgpack.decode(reply, type=Failure)


def _stop(process: subprocess.Popen[bytes], lifeline: Connection, _slabs: Slabs) -> None:
    """Holds the slabs, since CUDA forbids freeing memory that another process has mapped."""
    lifeline.close()
    reap(process, _STOP_SECONDS)
