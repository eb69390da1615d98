"""envserver as a contender: a server of the benchmark's own, its pools, and trainer processes."""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import envserver
from benchmarks.child import Child, running_child
from benchmarks.harness import Measure
from benchmarks.trainer import random_loop
from envserver.server import keys


@dataclass(frozen=True)
class Server:
    """A running `envserver serve`, and a client connected to it."""

    address: str
    pid: int
    client: envserver.Client

    def processes(self) -> list[psutil.Process]:
        """The coordinator and all that it has started."""
        coordinator = psutil.Process(self.pid)
        return [coordinator, *coordinator.children(recursive=True)]

    @contextlib.contextmanager
    def pool(self, env: str, num_envs: int, **settings: Any) -> Iterator[Measure]:
        """A pool under `open`'s defaults but for `settings`, double-buffered by this process."""
        with contextlib.closing(self.client.open(env, num_envs=num_envs, **settings)) as pool:
            yield random_loop(pool).rate


@contextlib.contextmanager
def running_server(*flags: str) -> Iterator[Server]:
    """Start a server on a private socket, with the cores that this process may use."""
    with tempfile.TemporaryDirectory(prefix="envserver-") as directory:
        socket = Path(directory, "socket")
        command = [sys.executable, "-m", "envserver", "serve", "--socket", str(socket), *flags]
        log = Path(directory, "log")
        with (
            log.open("w") as stderr,
            subprocess.Popen([*command, "--state-dir", directory], stderr=stderr) as process,
        ):
            try:
                while not socket.exists() and process.poll() is None:
                    time.sleep(0.02)
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                with envserver.connect(f"ipc://{socket}") as client:
                    yield Server(f"ipc://{socket}", process.pid, client)
            finally:
                process.terminate()


@contextlib.contextmanager
def remote_client(encrypted: bool, link=contextlib.nullcontext) -> Iterator[envserver.Client]:
    """A client of a server of the benchmark's own, over TCP. `link` may stand in between."""
    with (
        remote_server(encrypted) as (direct, key),
        link(direct) as address,
        envserver.connect(address, key) as client,
    ):
        yield client


@contextlib.contextmanager
def remote_server(encrypted: bool) -> Iterator[tuple[str, str]]:
    """Its address and key."""
    with tempfile.TemporaryDirectory(prefix="envserver-") as directory:
        command = [sys.executable, "-m", "envserver", "serve", "--state-dir", directory]
        command += ["--listen", "tcp://127.0.0.1:0", *["--plaintext"] * (not encrypted)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr
                line = next(line for line in process.stderr if "is serving" in line)
                key = keys.load(Path(directory)).access_key.reveal() if encrypted else ""
                yield re.findall(r"tcp://[^;]+", line)[0], key
            finally:
                process.terminate()


@contextlib.contextmanager
def confined_to(cores: int) -> Iterator[None]:
    """Keep this thread, and the processes that it starts meanwhile, on the first `cores` cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def doublings(limit: int) -> list[int]:
    """1, 2, 4, ... and `limit` itself."""
    return sorted({min(2**power, limit) for power in range(limit.bit_length() + 1)})


class Trainers:
    """Trainer processes that step at the same time, each on a pool of its own."""

    def __init__(self, children: list[Child]) -> None:
        self._children = children
        self._slowest_shares: list[float] = []

    def first(self, count: int) -> "Trainers":
        """Some of these trainers; the others idle while those are measured."""
        return Trainers(self._children[:count])

    def rate(self, seconds: float) -> float:
        """Their total steps per second, from one start until the last has stopped."""
        start = time.monotonic()
        for child in self._children:
            child.ask(deadline=start + seconds)
        steps = [child.answer() for child in self._children]
        elapsed = time.monotonic() - start
        self._slowest_shares.append(min(steps) / sum(steps))
        return sum(steps) / elapsed

    def slowest_share(self) -> float:
        """The slowest trainer's part of the total: the median over the runs so far."""
        return statistics.median(self._slowest_shares)


@contextlib.contextmanager
def running_trainers(server: Server, count: int, env: str, num_envs: int) -> Iterator[Trainers]:
    """Start `count` trainers, and wait until each has its pool."""
    with contextlib.ExitStack() as stack:
        arguments = (server.address, env, str(num_envs))
        children = [
            stack.enter_context(running_child("benchmarks.trainer", *arguments))
            for _ in range(count)
        ]
        Trainers(children).rate(0)
        yield Trainers(children)
