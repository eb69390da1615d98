"""Load the env -> attach to the segment -> follow the command ring until stopped -> close."""

import contextlib
import os
import signal
import socket
import threading
import time

import zmq

from envserver._native.runner import EnvFailed, Runner
from envserver.protocol import frames, processes
from envserver.protocol import messages as m
from envserver.protocol.errors import EnvServerError
from envserver.shm import segment
from envserver.shm.layout import Layout
from envserver.shm.mailbox import Mailbox
from envserver.worker.executor import Executor
from envserver.worker.host import Host, load_host

_TICK_NS = 250_000_000
_HEARTBEAT_SECONDS = 1.0
_PROGRESS_SECONDS = 0.05
_FAILURE_BYTES = 30_000


class _Stopped(BaseException):
    """A signal to stop came while this worker awaited a message."""


class Worker:
    """One thread does everything, so env code never runs beside itself."""

    def __init__(self, lifeline: socket.socket) -> None:
        processes.die_with_parent()
        hello = m.decode_hello(lifeline.recv(4096))
        self._stopping = os.getppid() != hello.pid
        for number in (processes.STOP_SIGNAL, *processes.stop_signals()):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        self._wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._lifeline = lifeline
        self._executor: Executor | None = None
        self._dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        frames.join(self._dealer, hello.token, hello.socket)

    def run(self) -> int:
        """Returns the exit status."""
        self._send(b"", m.Ready())
        try:
            with contextlib.suppress(_Stopped):
                host = self._load()
                self._follow(executor := self._attach(host))
                executor.stop_recording()
        except EnvFailed as error:
            self._lifeline.send(str(error).encode(errors="replace")[-_FAILURE_BYTES:])
            return 1
        finally:
            if self._executor:
                self._close_envs(self._executor.runner)
        return 0

    def _close_envs(self, runner: Runner) -> None:
        """Each env may take step_timeout, so a thread tells the coordinator as they finish."""
        done = threading.Event()

        def report_progress() -> None:
            reported = 0
            while not done.wait(_PROGRESS_SECONDS):
                if (closed := runner.closed_envs) > reported:
                    reported = closed
                    self._lifeline.send(processes.CLOSING)

        self._lifeline.send(processes.CLOSING)
        reporter = threading.Thread(target=report_progress, daemon=True)
        reporter.start()
        runner.close()
        done.set()
        reporter.join()
        self._lifeline.send(processes.CLOSED)

    def _load(self) -> Host:
        while True:
            number, request = self._receive()
            assert isinstance(request, m.Load)
            try:
                host = load_host(request.source, request.options)
                self._send(number, m.Loaded(host.spec, host.cost_ns() if request.measure else 0))
                return host
            except EnvServerError as error:
                self._send(number, m.Failure.of(error))

    def _attach(self, host: Host) -> Executor:
        while True:
            number, request = self._receive()
            assert isinstance(request, m.Attach)
            _, descriptors, _, _ = socket.recv_fds(self._lifeline, 1, 2)
            memory, mailbox = (
                segment.adopt(descriptors[0]),
                Mailbox(descriptors[1], request.plan.slots),
            )
            try:
                layout = Layout(request.plan)
                self._executor = executor = Executor(host, memory, layout, request.slot, mailbox)
                executor.start(request.death)
            except EnvServerError as error:
                self._send(number, m.Failure.of(error))
            else:
                if executor.runner.has_close or request.records:
                    self._lifeline.send(processes.NEEDS_CLOSE)
                self._send(number, m.Done())
                if request.records:
                    self._await_replay(executor)
                return executor

    def _await_replay(self, executor: Executor) -> None:
        number, request = self._receive()
        if isinstance(request, m.ReadTables):
            self._send(number, m.Answer(payloads=executor.tables()))
            number, request = self._receive()
        assert isinstance(request, m.Record)
        _, descriptors, _, _ = socket.recv_fds(self._lifeline, 1, 1)
        executor.record_into(descriptors[0], request.contents)
        os.close(descriptors[0])
        self._send(number, m.Done())

    def _follow(self, executor: Executor) -> None:
        heartbeat_due = 0.0
        while not self._stopping:
            if time.monotonic() >= heartbeat_due:
                heartbeat_due = time.monotonic() + _HEARTBEAT_SECONDS
                self._beat(executor.runner)
            executor.serve(_TICK_NS)

    def _beat(self, runner: Runner) -> None:
        if self._dealer.poll(0, zmq.POLLOUT):  # A stalled coordinator must not stall the steps.
            self._send(b"", m.Heartbeat(*runner.counters, time.process_time()))

    def _send(self, number: bytes, message: m.FromWorker) -> None:
        self._dealer.send_multipart([number, m.encode(message)])

    def _receive(self) -> tuple[bytes, m.ToWorker]:
        poller = zmq.Poller()
        poller.register(self._dealer, zmq.POLLIN)
        poller.register(self._wakeups, zmq.POLLIN)
        while not self._stopping:
            if self._dealer in dict(poller.poll()):
                number, body = self._dealer.recv_multipart()
                return number, m.decode_to_worker(body)
            os.read(self._wakeups, 4096)
        raise _Stopped
