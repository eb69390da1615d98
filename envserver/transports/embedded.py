"""A private server that runs as this process's child."""

import subprocess
import tempfile
import weakref
from pathlib import Path

from envserver.pool.forks import disown_on_fork
from envserver.protocol.errors import EnvServerError, ServerUnavailable
from envserver.protocol.processes import describe_exit, python_command
from envserver.replay.directory import lock_directory
from envserver.transports.local import LocalBackend

_LONGEST_TEMP_PATH = 70  # A socket's whole path has 107 bytes.
_LEAST_TIMEOUT_SECONDS = 60.0  # It is certainly coming, however busy the machine.


class EmbeddedBackend(LocalBackend):
    """The server stops when its standard input closes, so it cannot outlive this process."""

    def __init__(self, timeout: float, state_dir: Path | None) -> None:
        if state_dir:
            # The server would refuse a directory that is in use too, but only in its log.
            lock_directory(state_dir).close()
        self._state_dir = state_dir
        short = len(tempfile.gettempdirb()) <= _LONGEST_TEMP_PATH
        directory = tempfile.mkdtemp(prefix="envserver-", dir=None if short else "/tmp")
        timeout = max(timeout, _LEAST_TIMEOUT_SECONDS)
        super().__init__(f"{directory}/socket", timeout, waits=True, embedded=True)
        self._process = subprocess.Popen(
            python_command("envserver.server", directory, *([str(state_dir)] if state_dir else [])),
            stdin=subprocess.PIPE,
            process_group=0,  # Ctrl-C is for the trainer alone.
        )
        self._finalizer = weakref.finalize(self, _stop, self._process)
        disown_on_fork(self)
        try:
            self.connect(self._check_alive).close()
        except BaseException:
            self._finalizer()
            raise
        self._waits = False  # Unlike a shared server, it never comes back.

    def close(self) -> None:
        """Returns once the envs have closed and the replays are saved."""
        if (code := self._finalizer()) and self._state_dir:
            raise EnvServerError(
                f"the embedded server {describe_exit(code)}, and a replay in {self._state_dir} "
                "may not have been saved; the cause is on standard error"
            )

    def disown(self) -> None:
        if self._finalizer.detach() and self._process.stdin:
            self._process.stdin.close()
            self._process.returncode = 0  # It is not this process's child to wait for.

    def _check_alive(self) -> None:
        if (code := self._process.poll()) is not None:
            raise ServerUnavailable(
                f"the embedded server {describe_exit(code)} as it started; the cause is on "
                "standard error"
            )


def _stop(process: subprocess.Popen[bytes]) -> int:
    """The server sets its own time limits for closing envs and saving replays."""
    assert process.stdin
    process.stdin.close()
    return process.wait()
