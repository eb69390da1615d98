"""One worker process, or a replay's, as the coordinator sees it."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from envserver.protocol import messages as m
from envserver.protocol import text
from envserver.protocol.errors import WorkerCrashed
from envserver.protocol.processes import describe_exit, python_command
from envserver.server.router import Router

_GRACE_SECONDS = 1.0
_TAIL_BYTES = 4000
_STALE_SECONDS = 3.0

# A library's thread pool in every worker would fight the other workers for the cores.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Vitals:
    """Totals and rates, from a worker's heartbeats."""

    def __init__(self) -> None:
        self.totals = m.Heartbeat(0, 0, 0.0, 0.0)
        self.recent_episodes, self.recent_returns = 0, 0.0
        self._rates = (0.0, 0.0)
        self._heard_at = 0.0

    def hear(self, beat: m.Heartbeat) -> None:
        before, elapsed = self.totals, time.monotonic() - self._heard_at
        if self._heard_at:
            seconds = max(elapsed, 0.5)  # Beats that queued up arrive together.
            steps, cpu = beat.steps - before.steps, beat.cpu_seconds - before.cpu_seconds
            self._rates = (steps / seconds, cpu / seconds)
        if beat.episodes > before.episodes:
            self.recent_episodes = beat.episodes - before.episodes
            self.recent_returns = beat.returns - before.returns
        self.totals, self._heard_at = beat, self._heard_at + elapsed

    def rates(self) -> tuple[float, float]:
        """Steps per second, and cores in use."""
        return self._rates if time.monotonic() - self._heard_at < _STALE_SECONDS else (0.0, 0.0)


class Worker:
    """`death` resolves, with how it ended, once the process is gone for whatever reason."""

    def __init__(self, router: Router, module: str = "envserver.worker") -> None:
        self.vitals = Vitals()
        self.last_order = 0
        self._router = router
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._numbers = itertools.count()
        self._awaited: dict[bytes, asyncio.Future[m.FromWorker]] = {}
        self._tail = b""
        self.death: asyncio.Future[str] = self._loop.create_future()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._lifeline, lifeline = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            ours.enter_context(self._lifeline)
            theirs.enter_context(lifeline)
            self._token = router.greet(self._lifeline, self._hear)
            ours.callback(router.forget, self._token)
            self._lifeline.setblocking(False)  # A suspended process must not stall the server.
            self._process = subprocess.Popen(
                python_command(module, str(lifeline.fileno())),
                pass_fds=[lifeline.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=_ONE_THREAD | os.environ,
                process_group=0,
            )
            self._cleanup = ours.pop_all()
        assert self._process.stderr
        self._stderr = self._cleanup.enter_context(self._process.stderr).fileno()
        os.set_blocking(self._stderr, False)
        self._loop.add_reader(self._stderr, self._relay_stderr)
        threading.Thread(target=self._await_exit, daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self.death.done()

    async def ask(self, message: m.ToWorker, descriptors: Sequence[int] = ()) -> m.FromWorker:
        """The worker's reply. Raises WorkerCrashed if it dies first."""
        await self._ready.wait()
        if not self.alive:
            raise WorkerCrashed(self.death.result())
        number = b"%d" % next(self._numbers)
        self.tell(message, descriptors, number)
        self._awaited[number] = self._loop.create_future()
        try:
            return await self._awaited[number]
        finally:
            del self._awaited[number]

    def tell(self, message: m.ToWorker, descriptors: Sequence[int], number: bytes = b"") -> None:
        """Send to one that has answered before, and await nothing."""
        if descriptors:
            with contextlib.suppress(ConnectionError):  # Its death is about to be noticed.
                socket.send_fds(self._lifeline, [b"s"], descriptors)
        self._router.send(self._token, number, message)

    def kill(self) -> None:
        if self.alive:
            os.kill(self.pid, signal.SIGKILL)

    async def stop(self) -> None:
        """Give the envs a moment to close, then kill."""
        if self.alive:
            os.kill(self.pid, signal.SIGTERM)
            await asyncio.wait([self.death], timeout=_GRACE_SECONDS)
            self.kill()
            await asyncio.wait([self.death])

    def _hear(self, number: bytes, body: bytes) -> None:
        message = m.decode_from_worker(body)
        if isinstance(message, m.Heartbeat):
            self.vitals.hear(message)
        elif isinstance(message, m.Ready):
            self._ready.set()
        elif number in self._awaited and not self._awaited[number].done():
            self._awaited[number].set_result(message)

    def _relay_stderr(self) -> None:
        with contextlib.suppress(OSError):  # Nothing to read, or nowhere to write.
            chunk = os.read(self._stderr, 1 << 16)
            if not chunk:
                self._loop.remove_reader(self._stderr)
            self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
            sys.stderr.write(text.plain(chunk.decode(errors="replace"), keep="\n\t"))

    def _await_exit(self) -> None:
        # Left unreaped, its pid cannot pass to another process while signals may still be sent.
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self._loop.call_soon_threadsafe(self._bury)

    def _bury(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)  # Whatever the env started.
        self._relay_stderr()
        self._loop.remove_reader(self._stderr)
        self.death.set_result(self._describe_death(self._process.wait()))
        self._cleanup.close()
        self._ready.set()
        for reply in self._awaited.values():
            if not reply.done():
                reply.set_exception(WorkerCrashed(self.death.result()))

    def _describe_death(self, code: int) -> str:
        last_words = b""
        with contextlib.suppress(OSError):
            last_words = self._lifeline.recv(1 << 16, socket.MSG_DONTWAIT)
        story = f"(pid {self.pid}) {'stopped' if last_words else describe_exit(code)}"
        if last_words:
            story += f", as its env failed: {last_words.decode(errors='replace')}"
        elif self._tail.strip():
            story += f". Its last output:\n{self._tail.decode(errors='replace')}"
        return text.plain(story.rstrip(), keep="\n\t")
