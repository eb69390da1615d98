"""However a pool or a server ends, every env closes and every replay is saved."""

import contextlib
import functools
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import psutil
import pytest

import envserver
from envserver import EnvServerError, ServerUnavailable, StepTimeout, WorkerCrashed
from tests.remote_support import listening_server
from tests.server.envs import ROOT, SlowToClose, served
from tests.support import eventually, is_gone, running_server, worker_pids

FLAGS = *served("SlowToClose", "Parent"), f"--env={Path(__file__).with_name('slow_to_close.c')}"
IN_ROOT = "env", "-C", ROOT


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLOSED", str(directory := tmp_path_factory.mktemp("closed")))
        yield directory


@pytest.fixture
def closed(directory):
    """A function that gives the seeds of the envs whose close has run to its end."""
    for path in directory.iterdir():
        path.unlink()
    return lambda: sorted(int(path.name) for path in directory.iterdir())


@pytest.fixture(scope="module")
def server(directory):
    with listening_server(*FLAGS, "--grace=2", prefix=IN_ROOT) as server:
        yield server


def connect(server, way="shm"):
    addresses = {"shm": server.address, "tcp": server.tcp, "both": [server.address, server.tcp]}
    return envserver.connect(addresses[way], server.key, timeout=2)


def started(client, num_envs=2, seconds=0.7, crash=False, **settings):
    options = {"seconds": seconds, "crash": crash}
    pool = client.open("SlowToClose", num_envs, workers=1, options=options, **settings)
    pool.reset(seed=1)
    return pool


@pytest.mark.parametrize("way", ["shm", "tcp", "both"])
def test_close_returns_after_every_env_has_closed_and_each_has_step_timeout(server, closed, way):
    with connect(server, way) as client:
        started(client, 4, step_timeout=2).close()
        assert closed() == [1, 2, 3, 4]


@pytest.mark.native
def test_a_c_env_closes_to_its_end_too(server, closed):
    with connect(server) as client:
        pool = client.open("slow_to_close", 4, workers=1, buffers=1, step_timeout=2)
        pool.reset()
    assert closed() == [1, 2, 3, 4]


@pytest.mark.parametrize("action", [SlowToClose.SLOW, SlowToClose.TAKE_SIGTERM])
def test_neither_a_step_in_flight_nor_the_envs_own_signals_prevent_it(server, closed, action):
    with connect(server) as client:
        pool = started(client, 1, 0)
        pool.send(0, [action])
        time.sleep(0.2)
    assert closed() == [1]


def test_close_waits_though_another_thread_is_talking_to_the_server(server, closed):
    def talk():
        with contextlib.suppress(EnvServerError):
            pool.call("act", SlowToClose.SLOW)

    with connect(server) as client:
        pool = started(client, 1, 0)
        (thread := threading.Thread(target=talk)).start()
        time.sleep(0.2)
        pool.close()
        assert closed() == [1]
        thread.join()


def test_a_failed_env_is_reported_at_once_and_closes_before_its_successor(server, closed):
    with connect(server) as client:
        pool = started(client, 2, 1)
        with pytest.raises(WorkerCrashed, match="NaN"):
            pool.step([SlowToClose.FAIL, SlowToClose.FINE])
        assert closed() != [1, 2]
        pool.reset()
        assert closed() == [1, 2]


def test_a_worker_that_dies_while_a_reset_awaits_a_close_is_reported(server, closed):
    settings = {"workers": 2, "options": {"seconds": 0.7}, "step_timeout": 10, "label": "second"}
    with connect(server) as client, client.open("SlowToClose", 2, **settings) as pool:
        pool.reset(seed=1)
        _, second = worker_pids(client, "second")
        with pytest.raises(WorkerCrashed, match="NaN"):
            pool.step([SlowToClose.FAIL, SlowToClose.FINE])
        threading.Timer(0.2, os.kill, (second, signal.SIGKILL)).start()
        with pytest.raises(WorkerCrashed, match=rf"pid {second}\) was killed"):
            pool.reset()


@pytest.mark.parametrize("way", ["shm", "tcp"])
def test_a_close_that_hangs_or_crashes_is_reported_and_spares_other_pools(server, closed, way):
    with (
        pytest.raises(StepTimeout, match=r"close\(\) did not return within step_timeout=1 s"),
        connect(server, way) as client,
    ):
        with pytest.raises(WorkerCrashed, match=r"while closing its envs.*SIGSEGV"):
            started(client, 1, crash=True).close()
        pools = started(client, 1, 60, step_timeout=1, label="stuck"), started(client, 2, 0)
        [pid] = worker_pids(client, "stuck")
    assert is_gone(pid) and closed() == [1, 2] and all(pool.closed for pool in pools)
    eventually(lambda: f"(pid {pid}) was killed" in server.log())


def test_envs_that_were_made_close_when_a_later_one_cannot_be_made(embedded, tmp_path):
    def make(number):
        env = gymnasium.make("CartPole-v1" if number < 2 else "Missing-v0")
        env.close = (tmp_path / str(number)).touch
        return env

    with pytest.raises(envserver.InvalidRequest, match="Missing"):
        embedded.open([functools.partial(make, each) for each in range(3)], workers=1, buffers=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def test_a_collected_pool_closes_its_envs(server, closed):
    with connect(server) as client:
        started(client)
        gc.collect()
        eventually(lambda: closed() == [1, 2])


def test_a_trainer_that_never_closes_exits_after_its_envs_have(closed):
    script = """if True:
        import envserver
        from tests.server.envs import SlowToClose
        envs = envserver.make_vec(lambda: SlowToClose(0.7), 2, workers=1)
        envs.reset(seed=1)
    """
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    assert closed() == [1, 2]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_all_of_a_servers_processes_loses_nothing(closed, short_path, how):
    flags = *FLAGS, "--state-dir", short_path, "--socket", short_path / "socket"
    prefix = "env", "--default-signal=HUP", "-C", ROOT
    with (
        running_server(*flags, prefix=prefix) as server,
        envserver.connect(f"ipc://{short_path}/socket") as client,
    ):
        pool = started(client, replay=client.create_replay("kept", 10, n_step=3))
        pool.step([0, 0])
        coordinator = psutil.Process(server.process.pid)
        for process in (coordinator, *coordinator.children()):
            process.send_signal(how)
        assert server.process.wait(30) == 0
    assert closed() == [1, 2]
    with envserver.connect(state_dir=short_path) as client:
        assert len(client.replay("kept")) == 2


def test_under_nohup_a_hang_up_is_ignored():
    with running_server(prefix=("env", "--ignore-signal=HUP")) as server:
        server.process.send_signal(signal.SIGHUP)
        with envserver.connect(server.address) as client:
            assert client.open("countdown", 1).reset().obs.tolist() == [[0, 0, 0]]


@pytest.mark.slow
def test_at_a_stop_a_hung_close_delays_neither_trainers_nor_replays(closed):
    with (
        running_server(*FLAGS, prefix=IN_ROOT) as server,
        envserver.connect(server.address, timeout=1) as client,
    ):
        client.create_replay("kept", 10).add([1.0], 0, 0.5, [2.0], 0.9)
        pool = started(client, 1, 600, step_timeout=None, label="stuck")
        [pid] = worker_pids(client, "stuck")
        server.process.terminate()
        with pytest.raises(ServerUnavailable, match="has stopped"):
            while True:
                pool.step([0])
        eventually(lambda: "replay 'kept' saved" in server.log())
        os.kill(pid, signal.SIGKILL)


def test_a_second_signal_kills_hung_envs_and_still_saves_replays(closed):
    with (
        running_server(*FLAGS, prefix=IN_ROOT) as server,
        envserver.connect(server.address) as client,
    ):
        client.create_replay("kept", 10).add([1.0], 0, 0.5, [2.0], 0.9)
        _pool = started(client, 1, 600, step_timeout=None, label="stuck")
        [pid] = worker_pids(client, "stuck")
        server.process.terminate()
        server.process.send_signal(signal.SIGINT)  # So soon after, it is the same request.
        time.sleep(1.2)
        assert not is_gone(pid)
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert is_gone(pid) and "replay 'kept' saved" in server.log()
        assert "told twice to stop" in server.log()


def patched(source):
    """A prefix for `python -m envserver ...`, which runs `source` in that process first."""
    rest = "import sys; del sys.argv[1:4]; import envserver.__main__"
    return *IN_ROOT, sys.executable, "-c", f"{source}\n{rest}"


BUGS = """
import asyncio
from envserver.server.coordinator import MemoryMonitor, Router, ServedPool

closing = asyncio.Event()

async def fail_as_envs_close(self):
    await closing.wait()
    raise ZeroDivisionError

async def close(self, close=ServedPool.close):
    closing.set()
    return await close(self)

async def fail_at_first(self, route=Router.route, calls=[]):
    calls.append(self)
    await route(self) if len(calls) > 1 else 1 / 0

MemoryMonitor.run, ServedPool.close, Router.route = fail_as_envs_close, close, fail_at_first
"""


def test_bugs_in_the_servers_tasks_keep_no_env_from_closing_and_no_replay_from_being_saved(closed):
    with (
        running_server(*FLAGS, prefix=patched(BUGS)) as server,
        envserver.connect(server.address) as client,
    ):
        client.create_replay("kept", 10).add([1.0], 0, 0.5, [2.0], 0.9)
        _pool = started(client, 1, 0.3)
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert len(closed()) == 1 and "replay 'kept' saved" in server.log()
        assert "in fail_at_first" in server.log() and "in fail_as_envs_close" in server.log()
        (server.directory / "log").write_text("")  # Its tracebacks are expected.


@pytest.mark.parametrize("program", ["false", "/no/such/python"])
def test_a_gateway_that_cannot_start_leaves_no_mark_of_a_crash(short_path, program):
    with envserver.connect(state_dir=short_path) as client:
        client.create_replay("kept", 10).add([1.0], 0, 0.5, [2.0], 0.9)
        client.create_replay("empty", 10)
    before = sorted((short_path / "replays").iterdir())
    source = "from envserver.server.gateway import supervisor\n"
    source += f"supervisor.python_command = lambda *_: [{program!r}]"
    command = *patched(source), sys.executable, "-m", "envserver", "serve"
    flags = f"--state-dir={short_path}", "--listen=tcp://127.0.0.1:0"
    ended = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=50)
    assert ended.returncode == 1 and "error: the gateway could not start" in ended.stderr
    assert sorted((short_path / "replays").iterdir()) == before


def test_an_embedded_close_raises_if_a_replay_was_not_saved(tmp_path):
    client = envserver.connect(state_dir=tmp_path)
    client.create_replay("lost", 10).add([1.0], 0, 0.5, [2.0], 0.9)
    shutil.rmtree(tmp_path / "replays")
    (tmp_path / "replays").touch()
    with pytest.raises(EnvServerError, match="may not have been saved"):
        client.close()
    client.close()


@pytest.mark.parametrize("victims", ["server", "server and worker"])
def test_an_envs_children_end_with_a_killed_server(victims):
    with (
        running_server(*FLAGS, prefix=IN_ROOT) as server,
        envserver.connect(server.address) as client,
    ):
        pool = client.open("Parent", 1, label="parent")
        pool.reset()
        pool.step([0])
        [worker], [children] = worker_pids(client, "parent"), pool.get_attr("pids")
        if victims == "server and worker":
            server.process.send_signal(signal.SIGSTOP)
            os.kill(worker, signal.SIGKILL)
        server.process.kill()
        eventually(lambda: all(map(is_gone, [worker, *children])))


@pytest.mark.parametrize("ending", ["close", "crash"])
def test_an_envs_children_end_with_their_own_worker_alone(server, ending):
    with connect(server) as client:
        pools = [client.open("Parent", 1, label=label) for label in ("ends", "stays")]
        for pool in pools:
            pool.call("act", 0)
        [ended], [spared] = (pool.get_attr("pids") for pool in pools)
        assert not any(map(is_gone, ended))
        if ending == "close":
            pools[0].close()
        else:
            os.kill(*worker_pids(client, "ends"), signal.SIGKILL)
        eventually(lambda: all(map(is_gone, ended)))
        assert not any(map(is_gone, spared))
