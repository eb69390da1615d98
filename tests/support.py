"""What many tests share: test envs, real servers, and ways to compare results."""

import contextlib
import hashlib
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
from gymnasium.vector.utils import batch_space

import envserver

FIXTURES = Path(__file__).parent / "fixtures"
FACTORIES = [f"tests.python_envs:{name}" for name in ("Parrot", "graphs", "paints", "flakies")]
FACTORIES.append("Flock=tests.multi_agent:Flock")
FINE, SEGFAULT, HANG, ERROR, SLOW, FINISH = range(6)  # The actions of fixtures/faulty.c.


def fixture_env(name):
    """The path of a C test env, which an embedded client opens."""
    return str(FIXTURES / f"{name}.c")


@dataclass
class Server:
    process: subprocess.Popen
    directory: Path

    @property
    def address(self):
        return f"ipc://{self.directory}/socket"

    def log(self):
        return (self.directory / "log").read_text()


@contextlib.contextmanager
def running_server(*flags, prefix=()):
    """`envserver serve` with a state directory of its own, and every fixtures/NAME.c as NAME."""
    with tempfile.TemporaryDirectory(prefix="es-") as name, Path(name, "log").open("w") as log:
        envs = [f"--env={path}" for path in sorted(FIXTURES.glob("*.c"))]
        envs += [f"--env={factory}" for factory in FACTORIES]
        command = [*prefix, sys.executable, "-m", "envserver", "serve", "--state-dir", name]
        server = Server(subprocess.Popen([*command, *envs, *flags], stderr=log), Path(name))
        try:
            eventually(
                lambda: "is serving" in server.log() or server.process.poll() is not None, 90
            )
            assert server.process.poll() is None, server.log()
            yield server
        finally:
            server.process.terminate()
            server.process.wait(30)
        assert "Traceback" not in server.log(), server.log()


def eventually(condition, seconds=20):
    """Poll until `condition()` is true, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def worker_pids(client, label):
    """Of the newest pool with that label."""
    pools = [pool for pool in client.status()["pools"] if pool["label"] == label]
    return [worker["pid"] for worker in pools[-1]["workers"]]


def plain(value):
    """A batch or an info as nested lists, with dtypes, so that == compares all of it."""
    if isinstance(value, msgspec.Struct):
        return plain(msgspec.structs.asdict(value))
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, tuple | list) or getattr(value, "dtype", None) == np.dtype(object):
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.tolist()
    return value


def trajectory(pool, steps, seed=0, start=None):
    """A digest of every field of every batch, under seeded random legal actions."""
    space = batch_space(pool.action_space, pool.num_envs)
    space.seed(seed)
    rng, digest = np.random.default_rng(seed), hashlib.sha256()
    batch = start or pool.reset(seed=seed)
    for _ in range(steps):
        if batch.mask is None:
            batch = pool.step(space.sample())
        else:
            batch = pool.step(np.argmax(batch.mask * rng.uniform(1, 2, batch.mask.shape), axis=1))
        _feed(digest, batch)
    return digest.hexdigest()


def _feed(digest, value):
    if isinstance(value, envserver.Batch | envserver.Ended):
        value = msgspec.structs.astuple(value)
    if isinstance(value, dict | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            _feed(digest, each)
    elif isinstance(value, np.ndarray):
        digest.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())


# For tests/contract.
needs_workers = pytest.mark.not_on("in_process", reason="it is about worker processes")
needs_one_server = pytest.mark.not_on(
    "sharded", reason="it is about one server's workers or replays"
)
needs_a_shared_server = pytest.mark.not_on("in_process", reason="it is about a shared server")
