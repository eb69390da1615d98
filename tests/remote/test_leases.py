"""Who keeps a pool, who loses it, and what each is told."""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import envserver
from envserver import ServerUnavailable
from tests.remote_support import RawClient, labels, listening_server
from tests.support import FINE, HANG, SLOW, eventually, is_gone, worker_pids

GRACE = 2


@pytest.fixture(scope="module")
def server():
    with listening_server(f"--grace={GRACE}") as server:
        yield server


@pytest.fixture
def local(server):
    with envserver.connect(server.address) as local:
        yield local


def started(client, label=None):
    pool = client.open("faulty", 1, label=label)
    pool.reset()
    return pool


def segments_of(pid):
    return [m for m in psutil.Process(pid).memory_maps() if m.path.startswith("/dev/shm")]


def test_a_trainer_that_thinks_with_the_gil_held_keeps_its_pool(server):
    with envserver.connect(**server.where) as client:
        pool = started(client)
        pool.send(0, [FINE])
        ctypes.PyDLL(None).sleep(2 * GRACE)
        assert (pool.recv().obs[0, 0], pool.step([FINE]).obs[0, 0]) == (1, 2)


def test_a_cut_while_it_thinks_heals_unasked_and_lasting_silence_ends_the_lease(
    server, relay, local
):
    with envserver.connect(relay.address, server.key) as client:
        pool = started(client, "quiet")
        relay.cut()
        time.sleep(1.5 * GRACE)
        assert pool.step([FINE]).obs[0, 0] == 1
        relay.silent, start = True, time.monotonic()
        with pytest.raises(ServerUnavailable, match=f"has been silent for {GRACE} s"):
            pool.step([FINE])
        eventually(lambda: "quiet" not in labels(local))
        assert time.monotonic() - start >= GRACE
        relay.silent = False
        relay.cut()
        with pytest.raises(ServerUnavailable, match=r"out of reach for 2 s \(--grace\)"):
            pool.reset()
        assert started(client).step([FINE]).obs[0, 0] == 1


@pytest.mark.parametrize("ending", ["killed", "exits"])
def test_a_trainer_that_ends_without_closing_is_freed(server, local, ending):
    script = f"""if True:
        import os, sys, envserver
        pool = envserver.connect().open("faulty", 1, label="{ending}")
        pool.reset()
        if not os.fork():
            sys.exit()
        os.wait()
        pool.step([{FINE}])
        pool.send(0, [{HANG}])
        print(flush=True)
        sys.stdin.read()
    """
    variables = {"ENVSERVER_ADDRESS": server.tcp, "ENVSERVER_KEY": server.key}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | variables}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as trainer:
        assert trainer.stdout.readline()
        [worker], expired = worker_pids(local, ending), server.log().count("did not come back")
        start = time.monotonic()
        trainer.kill() if ending == "killed" else trainer.stdin.close()
    eventually(lambda: is_gone(worker) and ending not in labels(local))
    assert server.log().count("did not come back") == expired + (ending == "killed")
    assert ending == "exits" or time.monotonic() - start >= GRACE


@pytest.mark.parametrize("ending", ["continued", "killed"])
def test_a_stopped_trainer_keeps_its_pool_and_its_replay_while_it_lives(server, local, ending):
    script = f"""if True:
        import signal, os, envserver, psutil
        with envserver.connect() as client:
            replay = client.create_replay("{ending}", 10)
            pool = client.open("faulty", 1, label="{ending}")
            pool.reset()
            pool.send(0, [{SLOW}])  # Its reply comes during the stop.
            os.killpg(0, signal.SIGSTOP)
            print(pool.recv().obs[0, 0], pool.step([{FINE}]).obs[0, 0], len(replay))
        print(psutil.Process().children())
    """
    variables = {"ENVSERVER_ADDRESS": server.tcp, "ENVSERVER_KEY": server.key}
    pipes = {"stdout": subprocess.PIPE, "env": os.environ | variables, "process_group": 0}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as trainer:
        try:
            os.waitpid(trainer.pid, os.WUNTRACED)
            [keepalive] = psutil.Process(trainer.pid).children()
            assert server.key not in " ".join(keepalive.cmdline())
            eventually(lambda: len(keepalive.net_connections()) == 2)
            if ending == "continued":
                time.sleep(1.5 * GRACE)
                trainer.send_signal(signal.SIGCONT)
                assert trainer.communicate()[0] == b"1 2 0\n[]\n"
        finally:
            trainer.kill()
    eventually(lambda: is_gone(keepalive.pid) and ending not in labels(local))


def test_dropped_and_closed_pools_leave_nothing_in_the_gateway_or_the_trainer(server, client):
    def held():
        return [(each.num_fds(), each.num_threads()) for each in processes]

    processes = psutil.Process(server.gateway_pid), psutil.Process()
    started(client).close()
    gc.collect()
    before = held()
    for _ in range(3):
        started(client).close()
        started(client)
        client.status()
    gc.collect()
    eventually(lambda: not client.status()["pools"])
    eventually(lambda: all(map(lambda now, then: now <= then, held(), before)))
    assert not segments_of(server.gateway_pid)


@pytest.mark.parametrize(
    ("kind", "frames", "fields"),
    [
        ("Step", [bytes(999)], {"buffers": [0]}),
        ("Reset", [b"\7", bytes(8)], {}),
        ("Step", [bytes(8)] * 99, {"buffers": [0]}),
        ("Open", [], {"env": "faulty", "num_envs": 1}),
        ("Unheard", [], {}),
    ],
)
def test_the_gateway_unmaps_a_closed_pool_that_had_a_request_refused(server, kind, frames, fields):
    """An exception that is kept makes a cycle, which only the garbage collector would free."""
    with RawClient(server) as client:
        client.start("faulty", 1)
        assert client.ask(kind, *frames, **fields)[0]["type"] == "Failure"
        assert segments_of(server.gateway_pid)
        assert client.manage("Bye")["type"] == "Done"
    eventually(lambda: not segments_of(server.gateway_pid), 5)


def test_a_killed_gateway_is_replaced_and_spares_local_trainers(server, client, local):
    near, far, idle, old = (
        started(local),
        started(client, "far"),
        started(client),
        server.gateway_pid,
    )
    threading.Timer(0.1, os.kill, (old, signal.SIGKILL)).start()
    for call in (lambda: far.step([HANG]), far.reset, lambda: idle.step([FINE])):
        with pytest.raises(ServerUnavailable, match=server.tcp):
            call()
    assert near.step([FINE]).obs[0, 0] == started(client).step([FINE]).obs[0, 0] == 1
    assert server.gateway_pid != old and "the gateway was killed by SIGKILL" in server.log()
    eventually(lambda: "far" not in labels(local))


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL", "all at once", "another key"])
def test_a_server_that_ends_is_a_prompt_error_though_the_grace_is_long(how):
    with listening_server() as server, envserver.connect(**server.where, timeout=3) as client:
        pool, gateway = started(client), server.gateway_pid
        if how.startswith("SIG"):
            server.process.send_signal(signal.Signals[how])
        else:
            server.process.send_signal(signal.SIGSTOP)
            os.kill(gateway, signal.SIGKILL)
            server.process.kill()
        assert server.process.wait() == (0 if how == "SIGTERM" else -signal.SIGKILL)
        eventually(lambda: is_gone(gateway))
        with (
            listening_server(listen=server.tcp)
            if how == "another key"
            else contextlib.nullcontext()
        ):
            start = time.monotonic()
            story = "another key" if how == "another key" else "has stopped"
            with pytest.raises(ServerUnavailable, match=f"{server.tcp}.* {story}"):
                pool.step([FINE])
            assert time.monotonic() - start < 10


def test_clients_and_replay_handles_outlast_a_restart(short_path):
    flags = ["--state-dir", short_path, "--socket", short_path / "socket", "--plaintext"]
    with contextlib.ExitStack() as stack:
        with listening_server(*flags) as first:
            ways = first.tcp, f"ipc://{short_path}/socket"
            clients = [stack.enter_context(envserver.connect(way, timeout=60)) for way in ways]
            replay = clients[0].create_replay("kept", 10)
            replay.add([1.0], 0, 0.5, [2.0], 0.9)
        threads = stack.enter_context(ThreadPoolExecutor())
        opening = [threads.submit(started, client) for client in clients]
        with listening_server(*flags, listen=ways[0]):
            assert [each.result().step([FINE]).obs[0, 0] for each in opening] == [1, 1]
            assert len(replay) == 1
            stack.close()
