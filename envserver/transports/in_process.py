"""workers=0: the worker's own executor, run by the trainer's thread as it sends each command."""

import bdb
import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from envserver._native.queue import CommandQueue
from envserver._native.runner import EnvFailed
from envserver.pool.forks import disown_on_fork
from envserver.pool.transport import Done, Finish, Rows, Which
from envserver.protocol import calls, planning, text
from envserver.protocol import messages as m
from envserver.protocol.errors import CallOrderError, OutOfCapacity, WorkerCrashed
from envserver.protocol.spec import Source
from envserver.replay.schemas import pool_origin, pool_schema
from envserver.shm import mailbox
from envserver.shm.layout import Layout
from envserver.transports.caller import Caller
from envserver.transports.connection import Connection
from envserver.worker.executor import Executor
from envserver.worker.host import Host
from envserver.worker.hosts.loading import load_host


class _Busy:
    """Held while env code runs, so that nothing frees the envs under it.

    Another thread's `close` waits. One from a signal handler takes effect on leaving.
    """

    def __init__(self, owned: contextlib.ExitStack) -> None:
        self._owned, self._lock = owned, threading.RLock()
        self._running = self._closed = False

    def __enter__(self) -> None:
        self._lock.acquire()
        self._running = True
        if self._closed:
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        self._running = False
        self._lock.release()
        if self._closed:
            self.close()
            raise CallOrderError("the pool is closed")

    def close(self) -> None:
        self._closed = True
        with self._lock:
            if not self._running:
                self._owned.close()


class InProcessTransport:
    """See Transport. `connection` leads to the server that has the pool's replay, if it has one."""

    name = "in_process"
    direct = False

    def __init__(
        self,
        request: m.Open,
        source: Source,
        functions: Sequence[Callable[..., object]],
        connection: Connection | None,
    ) -> None:
        self.closed = False
        self._envs = contextlib.ExitStack()  # Those of the current executor.
        self._owned = contextlib.ExitStack()
        if connection:
            self._owned.callback(connection.close, m.Close())
        self._owned.callback(self._envs.close)
        self._busy = _Busy(self._owned)
        self._finalizer = weakref.finalize(self, self._busy.close)
        disown_on_fork(self)
        try:
            self._replay = None
            self._host = load_host(source, request.options, functions)
            self._reload = partial(
                load_host, replace(source, spec=self._host.spec), request.options, functions
            )
            self.layout = Layout(planning.make_plan(request, self._host.spec, 1))
            _require_memory(self.layout)
            self.memory = mmap.mmap(-1, self.layout.size, mmap.MAP_PRIVATE)
            self.queue = CommandQueue(self.memory, self.layout)
            with mailbox.create(1) as file:
                self._mailbox = mailbox.Mailbox(os.dup(file.fileno()), 1)
            self._caller = Caller(self.layout, self.queue, self._mailbox)
            self._executor: Executor | None = self._start()
            if connection and request.replay:
                origin = pool_origin(self.layout, self._executor.tables())
                feed = m.Feed(request.replay, pool_schema(self.layout), origin)
                contents = m.expect(connection.ask(feed, request.step_timeout), m.Feeding).contents
                self._replay = connection.descriptors(1)[0], contents
                self._executor.record_into(*self._replay)
        except BaseException:
            self.close()
            raise

    def flush(self, together: bool = True) -> None:
        try:
            with self._busy:
                executor = self._executor or self._replace()
                while executor.serve(0) and not self.closed:
                    pass
        except EnvFailed as error:
            self._executor = None
            self.queue.abandon()
            cause = self._host.take_exception()
            if cause and (isinstance(cause, bdb.BdbQuit) or not isinstance(cause, Exception)):
                raise cause from None  # Ctrl-C or the debugger's quit, in the middle of a step.
            raise WorkerCrashed(
                f"{self.layout.plan.env} failed: {error}\nCall reset() to start the pool again."
            ) from cause

    def wait(self, done: Done, which: Which) -> Any:
        while not (result := done(0)):
            self.flush()
        return result

    def start_call(self, call: calls.Call, rows: Rows | None, shape: tuple[int, int]) -> Finish:
        if size := call.memory_bytes(self.layout.plan):
            _require_memory(self.layout, size)
        return self._caller.start(call, rows, shape, self.flush)

    def drop_rollout(self, number: int) -> None:
        self._mailbox.drop_rollout(number)

    def revive(self) -> None:
        with self._busy:
            self._replace()

    def _replace(self) -> Executor:
        """As a new worker would, it makes the envs anew."""
        self._executor = None
        self._caller.catch_up()
        self._envs.close()
        self._host = self._reload()
        executor = self._start()
        if self._replay:
            executor.record_into(*self._replay)
        self._executor = executor
        return executor

    def close(self) -> None:
        self.closed = True
        self._finalizer()

    def disown(self) -> None:
        self._finalizer.detach()

    def _start(self) -> Executor:
        executor = Executor(self._host, self.memory, self.layout, 0, self._mailbox)
        self._envs.callback(_close_envs, executor, self._host)
        self._envs.callback(executor.stop_recording)
        executor.start()
        return executor


def _close_envs(executor: Executor, host: Host) -> None:
    executor.runner.close()
    if isinstance(interruption := host.take_exception(), KeyboardInterrupt):
        raise interruption


def _require_memory(layout: Layout, for_calls: int = 0) -> None:
    size = for_calls + layout.size + layout.num_envs * layout.plan.spec.state_bytes
    if size > (total := os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE):
        raise OutOfCapacity(
            f"the pool needs {text.size(size)}, and this machine has {text.size(total)}; ask "
            f"for fewer {'steps' if for_calls else 'envs'}"
        )
