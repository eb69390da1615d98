"""One worker process, or a replay's, as the coordinator sees it."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from envserver.protocol import messages as m
from envserver.protocol import processes, text, wire
from envserver.protocol.errors import EnvServerError, InvalidRequest, StepTimeout, WorkerCrashed
from envserver.server import descendants, memory
from envserver.server.monitoring.output import OutputReader, PoolLog
from envserver.server.router import Router

_GRACE_SECONDS = 1.0  # To stop, for a worker that has nothing to close.
_EXIT_SECONDS = 3.0  # For exit handlers, once the envs have closed.
_STALE_SECONDS = 3.0

# A library's thread pool in every worker would fight the other workers for the cores.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_UNBUFFERED = {"PYTHONUNBUFFERED": "1"}  # It covers C's stdout too.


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
    """`death` resolves, with the cause, once it serves no more; `exit` once the process is gone.

    The two differ when an env fails, since the worker then still closes its envs. Each env has
    `close_timeout` seconds for that. With a `log`, both of the worker's streams go there.
    """

    def __init__(
        self,
        router: Router,
        module: str = "envserver.worker",
        log: PoolLog | None = None,
        close_timeout: float = _GRACE_SECONDS,
    ) -> None:
        self.vitals = Vitals()
        self.memory_bytes = 0  # As last measured.
        self.killed = False
        self.close_error: EnvServerError | None = None  # Why its envs did not all close.
        self.ticks: Callable[[], int] = lambda: 0  # It changes while it waits for a replay's save.
        self._router = router
        self._close_timeout = close_timeout
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._ready: asyncio.Future[m.FromWorker] = self._loop.create_future()
        self._awaited = {b"": self._ready}  # Replies, by number. Ready comes with none.
        self._stage = b""  # Its latest report: NEEDS_CLOSE, CLOSING or CLOSED.
        self._deadline: asyncio.TimerHandle | None = None
        self._kill_reason = ""
        self.death: asyncio.Future[str] = self._loop.create_future()
        self.exit: asyncio.Future[None] = self._loop.create_future()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._lifeline, lifeline = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            ours.enter_context(self._lifeline)
            theirs.enter_context(lifeline)
            tie = socket.socketpair()
            ours.enter_context(tie[0])
            theirs.enter_context(tie[1])
            self._token = ours.enter_context(router.greet(self._lifeline, self._hear))
            self._lifeline.setblocking(False)  # A suspended process must not stall the server.
            ours.enter_context(descendants.watcher)
            self._process = subprocess.Popen(
                processes.python_command(module, str(lifeline.fileno())),
                pass_fds=[lifeline.fileno(), tie[1].fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if log else None,
                stderr=subprocess.STDOUT if log else subprocess.PIPE,
                env=_ONE_THREAD | os.environ | (_UNBUFFERED if log else {}),
                process_group=0,
            )
            processes.tie_group(tie, self.pid)
            descendants.mark(self.pid)
            self._cleanup = ours.pop_all()
        pipe = self._process.stdout or self._process.stderr
        assert pipe
        self._output = OutputReader(pipe, log)
        self._loop.add_reader(self._lifeline, self._read_reports)
        threading.Thread(target=self._await_exit, daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return not self.death.done()

    async def ask(self, message: m.ToWorker, descriptors: Sequence[int] = ()) -> m.FromWorker:
        """The worker's reply. Raises WorkerCrashed if it dies first."""
        await self._unless_it_dies(self._ready)
        number = b"%d" % next(self._numbers)
        self._awaited[number] = reply = self._loop.create_future()
        if self.alive:
            self.tell(message, descriptors, number)
        return await self._unless_it_dies(reply)

    def tell(self, message: m.ToWorker, descriptors: Sequence[int], number: bytes = b"") -> None:
        """Send without awaiting a reply. The worker must have answered before."""
        if descriptors:
            with contextlib.suppress(ConnectionError):  # Its death is about to be noticed.
                socket.send_fds(self._lifeline, [b"s"], descriptors)
        self._router.send(self._token, number, message)

    def kill(self, reason: str = "") -> None:
        """`reason` is for the error that its trainer will see."""
        if not self.exit.done() and not self.killed:
            self.killed, self._kill_reason = True, reason
            os.kill(self.pid, signal.SIGKILL)

    async def stop(self) -> None:
        """Let it finish its step and close its envs. Returns once the process is gone."""
        if not self.exit.done():
            self._read_reports()
            if not self._deadline:
                os.kill(self.pid, processes.STOP_SIGNAL)
                self._set_deadline()
            await asyncio.wait([self.exit])

    async def _unless_it_dies(self, reply: asyncio.Future[m.FromWorker]) -> m.FromWorker:
        either: list[asyncio.Future[Any]] = [reply, self.death]
        await asyncio.wait(either, return_when="FIRST_COMPLETED")
        if not reply.done():
            raise WorkerCrashed(self.death.result())
        return reply.result()

    def _hear(self, number: bytes, body: bytes) -> None:
        message: m.FromWorker
        try:
            message = m.decode_from_worker(body)
        except wire.MALFORMED as error:
            message = m.Failure.of(
                InvalidRequest(f"the env's worker gave an answer that cannot be read: {error}")
            )
        if isinstance(message, m.Heartbeat):
            self.vitals.hear(message)
        elif number in self._awaited:
            self._awaited.pop(number).set_result(message)

    def _read_reports(self) -> None:
        while True:
            try:
                report = self._lifeline.recv(1 << 16)
            except BlockingIOError:
                return
            except ConnectionResetError:  # It ended with packets unread. Its own still follow.
                continue
            if not report:
                self._loop.remove_reader(self._lifeline)
                return
            if report in (processes.NEEDS_CLOSE, processes.CLOSING, processes.CLOSED):
                self._stage = report
                if self._deadline or report != processes.NEEDS_CLOSE:
                    self._set_deadline()
            else:
                failure = report.decode(errors="replace")
                self._announce_death(f"stopped, as its env failed: {failure}")

    def _set_deadline(self) -> None:
        limits = {b"": _GRACE_SECONDS, processes.CLOSED: _EXIT_SECONDS}
        if self._deadline:
            self._deadline.cancel()
        seconds = limits.get(self._stage, self._close_timeout)
        self._deadline = self._loop.call_later(seconds, self._on_deadline, self.ticks())

    def _on_deadline(self, ticks: int) -> None:
        if self.ticks() != ticks:
            return self._set_deadline()
        if self._stage in (processes.NEEDS_CLOSE, processes.CLOSING) and not self.killed:
            late = "close()" if self._stage == processes.CLOSING else "last step"
            self.close_error = StepTimeout(
                f"an env's {late} did not return within step_timeout={self._close_timeout:g} s, "
                f"so its worker (pid {self.pid}) was killed"
            )
        self.kill()

    def _await_exit(self) -> None:
        # It is not reaped yet, so that no other process takes its pid while we may signal it.
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        try:
            descendants.kill(self.pid)
        finally:
            self._loop.call_soon_threadsafe(self._on_exit)

    def _on_exit(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)  # Whatever the env started.
        self._output.close()
        self._read_reports()
        self._loop.remove_reader(self._lifeline)
        if self._deadline:
            self._deadline.cancel()
        cause = self._describe_exit(self._process.wait())
        self._cleanup.close()
        if self._stage == processes.CLOSING and not self.close_error:
            self.close_error = WorkerCrashed(
                f"while closing its envs, a worker (pid {self.pid}) {cause}"
            )
        self._announce_death(cause)
        self.exit.set_result(None)

    def _describe_exit(self, code: int) -> str:
        cause, reason = processes.describe_exit(code), self._kill_reason
        if code == -signal.SIGKILL and not self.killed and memory.oom_kills.any_recent():
            reason = "the machine or container ran out of memory"
        if reason:
            cause += f", because {reason}"
        if output := self._output.tail.decode(errors="replace").rstrip():
            cause += f". Its last output:\n{output}"
        return text.plain(cause, keep="\n\t")

    def _announce_death(self, cause: str) -> None:
        if self.alive:
            self.death.set_result(text.plain(f"(pid {self.pid}) {cause}".rstrip(), keep="\n\t"))
