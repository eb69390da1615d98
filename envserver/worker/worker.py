"""Load the env -> attach to the segment -> follow the command ring until stopped -> close."""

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
from envserver.worker.hosts.c import probe
from envserver.worker.hosts.loading import load_host

_TICK_NS = 250_000_000
_HEARTBEAT_SECONDS = 1.0
_PROGRESS_SECONDS = 0.05
_FAILURE_BYTES = 30_000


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
            if executor := self._set_up():
                self._follow(executor)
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

    def _set_up(self) -> Executor | None:
        """Answer the coordinator until the envs may step. None if a signal to stop comes first."""
        poller = zmq.Poller()
        poller.register(self._dealer, zmq.POLLIN)
        poller.register(self._wakeups, zmq.POLLIN)
        while not self._stopping:
            if self._dealer not in dict(poller.poll()):
                os.read(self._wakeups, 4096)
                continue
            number, body = self._dealer.recv_multipart()
            request = m.decode_to_worker(body)
            try:
                reply = self._answer(request)
            except EnvServerError as error:
                reply = m.Failure.of(error)
            self._send(number, reply)
            awaits_replay = isinstance(request, m.Attach) and request.records
            if isinstance(reply, m.Done) and not awaits_replay:
                return self._executor
        return None

    def _answer(self, request: m.ToWorker) -> m.FromWorker:
        match request:
            case m.Load(source, options, measure):
                self._host = load_host(source, options)
                return m.Loaded(self._host.spec, probe.cost_ns(self._host) if measure else 0)
            case m.Attach(plan, slot, death, records):
                _, descriptors, _, _ = socket.recv_fds(self._lifeline, 1, 2)
                memory, mailbox = segment.adopt(descriptors[0]), Mailbox(descriptors[1], plan.slots)
                self._executor = Executor(self._host, memory, Layout(plan), slot, mailbox)
                self._executor.start(death)
                if self._executor.runner.has_close or records:
                    self._lifeline.send(processes.NEEDS_CLOSE)
            case m.ReadTables() if self._executor:
                return m.Answer(payloads=self._executor.tables())
            case m.Record(contents) if self._executor:
                _, descriptors, _, _ = socket.recv_fds(self._lifeline, 1, 1)
                self._executor.record_into(descriptors[0], contents)
                os.close(descriptors[0])
            case _:
                raise AssertionError(request)
        return m.Done()

    def _follow(self, executor: Executor) -> None:
        heartbeat_due = 0.0
        while not self._stopping:
            if time.monotonic() >= heartbeat_due:
                heartbeat_due = time.monotonic() + _HEARTBEAT_SECONDS
                if self._dealer.poll(0, zmq.POLLOUT):  # A stalled coordinator must not stall steps.
                    self._send(b"", m.Heartbeat(*executor.runner.counters, time.process_time()))
            executor.serve(_TICK_NS)

    def _send(self, number: bytes, message: m.FromWorker) -> None:
        self._dealer.send_multipart([number, m.encode(message)])
