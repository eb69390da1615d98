"""Load the env -> attach to the segment -> follow the command ring until SIGTERM."""

import os
import secrets
import signal
import socket
import time

import zmq

from envserver._native.runner import EnvFailed, Runner
from envserver.protocol import frames
from envserver.protocol import messages as m
from envserver.protocol.errors import EnvServerError, InvalidRequest
from envserver.protocol.processes import die_with_parent
from envserver.shm import segment
from envserver.shm.layout import Layout
from envserver.worker.host import Host, load_host
from envserver.worker.orders import carry_out
from envserver.worker.recording import Recording

_TICK_NS = 250_000_000
_HEARTBEAT_SECONDS = 1.0
_LAST_WORDS_BYTES = 30_000


class _Stopped(BaseException):
    """SIGTERM came while this worker awaited a message."""


class Worker:
    """One thread does everything, so env code never runs beside itself."""

    def __init__(self, lifeline: socket.socket) -> None:
        die_with_parent()
        hello = m.decode_hello(lifeline.recv(4096))
        self._stopping = os.getppid() != hello.pid
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_stopping", True))
        self._wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._lifeline = lifeline
        self._recording: Recording | None = None
        self._dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        frames.join(self._dealer, hello.token, hello.socket)

    def run(self) -> int:
        """Returns the exit status."""
        self._send(b"", m.Ready())
        try:
            host = self._load()
            runner, last_order = self._attach(host)
        except _Stopped:
            return 0
        try:
            self._follow(host, runner, last_order)
        except EnvFailed as error:
            self._lifeline.send(str(error).encode(errors="replace")[-_LAST_WORDS_BYTES:])
            return 1
        except _Stopped:
            pass
        self._record(False)
        runner.close()
        return 0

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

    def _attach(self, host: Host) -> tuple[Runner, int]:
        while True:
            number, request = self._receive()
            assert isinstance(request, m.Attach)
            _, descriptors, _, _ = socket.recv_fds(self._lifeline, 1, 1)
            memory, layout = segment.adopt(descriptors[0]), Layout(request.plan)
            try:
                driver = host.driver(memory, layout, request.slot)
                runner = Runner(memory, layout, request.slot, driver, secrets.randbits(64))
                if not request.resume:
                    runner.initialise()
                    runner.skip_queued()
            except (EnvFailed, EnvServerError) as error:
                refusal = InvalidRequest(f"{request.plan.env} could not be set up: {error}")
                self._send(number, m.Failure.of(refusal))
            else:
                self._send(number, m.Done())
                if request.records:
                    self._await_replay(host, runner, layout, request.slot)
                return runner, request.last_order

    def _await_replay(self, host: Host, runner: Runner, layout: Layout, slot: int) -> None:
        number, request = self._receive()
        if isinstance(request, m.ReadTables):
            answers = (host.carry_out(m.Order("table", name), runner) for name in host.spec.tables)
            self._send(number, m.Answer(payloads=tuple(each.payloads[0] for each in answers)))
            number, request = self._receive()
        assert isinstance(request, m.Record)
        _, descriptors, _, _ = socket.recv_fds(self._lifeline, 1, 1)
        memory = segment.adopt(descriptors[0])
        self._recording = Recording(runner, layout, slot, memory, request.contents)
        self._record(request.on)
        self._send(number, m.Done())

    def _record(self, on: bool) -> None:
        if self._recording:
            self._recording.switch(on)

    def _follow(self, host: Host, runner: Runner, last_order: int) -> None:
        heartbeat_due = 0.0
        while not self._stopping:
            if time.monotonic() >= heartbeat_due:
                heartbeat_due = time.monotonic() + _HEARTBEAT_SECONDS
                self._beat(runner)
            if order := runner.serve(_TICK_NS):
                if order > last_order:
                    self._work(order, host, runner)
                runner.complete()

    def _work(self, order: int, host: Host, runner: Runner) -> None:
        while True:
            number, work = self._receive()
            assert isinstance(work, m.Work)
            if work.number == order:
                break
            self._send(number, m.Answer())  # The trainer was interrupted before it rang for this.
        if work.order.verb == "record":
            self._record(work.order.name == "on")
            return self._send(number, m.Answer())
        try:
            self._send(number, carry_out(work.order, host, runner))
        except EnvServerError as error:
            self._send(number, m.Failure.of(error))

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
