"""Whoever dies, nothing hangs and nothing is left behind."""

import gc
import json
import os
import signal
import stat
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import envserver
from envserver import InvalidRequest, OutOfCapacity, ServerUnavailable, WorkerCrashed
from envserver.toolchain.compiler import cached_library
from tests.support import (
    FINE,
    FIXTURES,
    HANG,
    SEGFAULT,
    eventually,
    is_gone,
    running_server,
    worker_pids,
)


@pytest.fixture(scope="module")
def server():
    with running_server("--memory=200M") as server:
        yield server


@pytest.fixture
def client(server):
    with envserver.connect(server.address) as client:
        yield client
    eventually(lambda: not psutil.Process(server.process.pid).children())


@contextmanager
def trainer(directory, script, *arguments):
    """A script with no __main__ guard. It runs until it prints a line."""
    path = directory / "train.py"
    path.write_text("import os, sys, envserver\n" + textwrap.dedent(script))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", path, *arguments], **pipes) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def command(*arguments):
    line = [sys.executable, "-m", "envserver", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=60)


def test_a_killed_trainer_is_freed_though_its_fork_lives_and_its_env_hangs(client, tmp_path):
    script = f"""
        pool = envserver.connect(sys.argv[1]).open("faulty", 2, workers=2, label="doomed")
        pool.reset()
        pool.send(0, [{HANG}])
        if not os.fork():
            try:
                pool.send(1, [0])
            except envserver.CallOrderError as error:
                print(error)
        input()
    """
    with trainer(tmp_path, script, client.address) as (process, line):
        assert "belongs to the parent process" in line
        pids = worker_pids(client, "doomed")
        process.kill()
        eventually(lambda: all(map(is_gone, pids)) and not client.status()["pools"], 2)
        assert client.status()["memory_used"] == 0
        process.stdin.write("\n")


def test_a_paused_trainer_keeps_its_pool_and_its_wait_does_not_time_out(client, tmp_path):
    script = """
        pool = envserver.connect(sys.argv[1]).open("faulty", 1, step_timeout=2.5)
        pool.reset()
        pool.send(0, [4])
        print("stepping")
        print(pool.recv().obs[0, 0], pool.step([0]).obs[0, 0])
    """
    with trainer(tmp_path, script, client.address) as (process, _):
        process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        process.send_signal(signal.SIGCONT)
        assert process.stdout.readline() == "1 2\n"


def test_a_fork_that_exits_leaves_the_pool_and_the_embedded_server_alone(tmp_path):
    script = """
        envs = envserver.make_vec("CartPole-v1", 2)
        envs.reset()
        if not (child := os.fork()):
            envs.close()
            sys.exit()
        os.waitpid(child, 0)
        print(envs.step([0, 0])[1], envs.pool.log())
    """
    with trainer(tmp_path, script) as (process, line):
        assert (line, process.wait(30)) == ("[1. 1.] {}", 0)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_an_embedded_server_ends_with_its_trainer(tmp_path, ending):
    script = """
        client = envserver.connect()
        pool = client.open("CartPole-v1", 4, workers=2)
        print(client.address)
        input()
    """
    with trainer(tmp_path, script) as (process, address):
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        assert len(family) == 4  # The coordinator, its watcher and the workers.
        process.kill() if ending == "kill" else process.communicate("\n")
        eventually(lambda: all(map(is_gone, family)))
        assert not Path(address.removeprefix("ipc://")).parent.exists()


def test_a_dropped_pool_is_freed(client):
    pool = client.open("countdown", 2, label="dropped")
    pids = worker_pids(client, "dropped")
    obs = pool.reset().obs
    del pool
    gc.collect()
    eventually(lambda: all(map(is_gone, pids)))
    assert obs.tolist() == [[0, 0, 0], [1, 0, 0]]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_dead_server_is_an_error_and_takes_its_workers_along(how):
    with running_server() as server, envserver.connect(server.address, timeout=1) as client:
        pool = client.open("faulty", 2, workers=2, label="orphans")
        pids = worker_pids(client, "orphans")
        pool.reset()
        pool.send(0, [HANG])
        server.process.send_signal(how)
        for call in (pool.recv, pool.reset, pool.log, lambda: pool.step([FINE] * 2)):
            with pytest.raises(ServerUnavailable, match="has stopped"):
                call()
        eventually(lambda: all(map(is_gone, pids)))
        assert server.process.wait(10) == (0 if how == signal.SIGTERM else -how)
        with pytest.raises(ServerUnavailable, match="no server is running"):
            client.open("countdown", 1)
        with running_server("--socket", str(server.directory / "socket")):
            assert client.open("countdown", 1).reset().obs.tolist() == [[0, 0, 0]]


def test_steps_go_on_while_the_coordinator_is_suspended(server):
    with envserver.connect(server.address, timeout=1) as client:
        pool = client.open("countdown", 1)
        server.process.send_signal(signal.SIGSTOP)
        try:
            pool.reset()
            assert pool.step([1]).reward.tolist() == [11]
            with pytest.raises(ServerUnavailable, match="did not answer within 1 s"):
                client.status()
        finally:
            server.process.send_signal(signal.SIGCONT)


def test_the_socket_is_private_and_a_second_server_is_refused(server, client):
    for name in ("socket", "socket.life"):
        assert stat.S_IMODE((server.directory / name).stat().st_mode) & 0o077 == 0
    second = command("serve", "--state-dir", server.directory)
    assert second.returncode == 1 and "another server is running" in second.stderr
    assert client.open("countdown", 1).reset().obs.tolist() == [[0, 0, 0]]


def test_a_file_in_the_sockets_place_is_kept(short_path):
    (short_path / "notes").write_text("mine")
    result = command("serve", "--state-dir", short_path, "--socket", short_path / "notes")
    assert result.returncode == 1 and "is not a socket" in result.stderr
    assert (short_path / "notes").read_text() == "mine"


def test_an_address_that_fails_is_never_replaced_by_an_embedded_server(monkeypatch, short_path):
    monkeypatch.setenv("ENVSERVER_ADDRESS", f"ipc://{short_path}/nothing")
    with pytest.raises(ServerUnavailable, match=r"no server is running at .*nothing"):
        envserver.connect(timeout=0.1)
    with pytest.raises(InvalidRequest, match="ipc://PATH"):
        envserver.connect(f"{short_path}/nothing")


def test_the_memory_budget_is_refused_whole_and_freed_on_close(client):
    with client.open("CartPole-v1", 800_000, workers=1):
        used = client.status()["memory_used"]
        with pytest.raises(OutOfCapacity, match="--memory"):
            client.open("CartPole-v1", 800_000, workers=1)
        assert client.status()["memory_used"] == used
    assert client.open("CartPole-v1", 800_000, workers=1).num_envs == 800_000


def test_a_pool_too_big_for_dev_shm_is_refused():
    shm = os.statvfs("/dev/shm")
    envs = shm.f_blocks * shm.f_frsize // (84 * 84) + 1
    flags = "--memory=1000T", f"--max-envs-per-pool={envs}"
    with running_server(*flags) as server, envserver.connect(server.address) as client:
        with pytest.raises(OutOfCapacity, match=r"/dev/shm has .* free.*shm_size"):
            client.open("Catch-v0", envs)
        assert client.status()["memory_used"] == 0


def test_status_reports_real_workers_and_shows_labels_as_text(client):
    pool = client.open("countdown", 5, workers=2, label="[red]a\x1b[2J\nb")
    pool.reset()
    episodes = sum(len(pool.step([0] * 5).ended.rows) for _ in range(10))
    eventually(lambda: client.status()["pools"][0]["steps"] == 50)
    (shown,) = json.loads(command("status", "--address", client.address, "--json").stdout)["pools"]
    assert (shown["env"], shown["num_envs"], shown["episodes"]) == ("countdown", 5, episodes)
    assert [worker["envs"] for worker in shown["workers"]] == ["0-1, 3", "2, 4"]
    assert all("envserver.worker" in psutil.Process(w["pid"]).cmdline() for w in shown["workers"])
    table = command("status", "--address", client.address).stdout
    assert "[red]a\\x1b" in table and "\x1b" not in table
    assert "countdown" in command("envs", "--address", client.address).stdout


def test_the_coordinator_maps_no_pool_and_c_workers_load_no_numpy(server, client):
    with client.open("CartPole-v1", 64, label="lean"):
        coordinator, worker = (
            Path(f"/proc/{pid}/maps").read_text()
            for pid in (server.process.pid, worker_pids(client, "lean")[0])
        )
    assert "/dev/shm" in worker and "CartPole-v1.so" in worker and "numpy" not in worker
    assert "/dev/shm" not in coordinator and "CartPole-v1.so" not in coordinator


def test_a_library_rebuilt_under_a_pool_is_never_mixed_with_the_old_one(embedded, tmp_path):
    library = tmp_path / "env.so"
    library.write_bytes(cached_library(FIXTURES / "faulty.c").read_bytes())
    with embedded.open(library, 2, workers=2) as pool:
        pool.reset()
        (tmp_path / "new.so").write_bytes(library.read_bytes() + b"another build")
        (tmp_path / "new.so").replace(library)
        with pytest.raises(WorkerCrashed):
            pool.step([SEGFAULT, FINE])
        with pytest.raises(InvalidRequest, match="after its file changes you must open a new pool"):
            pool.reset()


def test_pools_work_under_a_limit_on_the_size_of_files():
    with (
        running_server(prefix=["prlimit", f"--fsize={1 << 22}"]) as server,
        envserver.connect(server.address) as client,
        client.open("CartPole-v1", 30_000, workers=2) as pool,
    ):
        pool.reset()
        assert pool.get("state", [0]).shape == (1, 4)
        with pytest.raises(envserver.OutOfCapacity, match="ulimit -f"):
            pool.get("state")
        with pytest.raises(envserver.OutOfCapacity, match="ulimit -f"):
            client.open("Catch-v0", 4096, workers=1)
