"""What one trainer's envs print, send or allocate harms no other trainer."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import envserver
from envserver import OutOfCapacity, WorkerCrashed
from tests.server.envs import ROOT, Loud, served
from tests.support import eventually, running_server, worker_pids

MIB = 1 << 20


@pytest.fixture(scope="module")
def server():
    flags = *served("Loud", "Greedy"), "--memory=400M"
    with running_server(*flags, prefix=("env", "-C", ROOT)) as server:
        yield server


@pytest.fixture
def client(server):
    with envserver.connect(server.address) as client:
        yield client


def started(client, env, **settings):
    pool = client.open(env, 1, workers=1, **settings)
    pool.reset()
    return pool


def test_both_streams_reach_the_log_as_text_under_the_pools_name(server, client):
    pool = started(client, "Loud", label="hello")
    pool.step([Loud.HELLO])
    eventually(lambda: "from C" in server.log())
    said = [line.partition("'hello' (1 x 'Loud'): ")[2] for line in server.log().splitlines()]
    assert list(filter(None, said)) == ["out \\x1b[2J", "forged line", "err\\r", "from C \ufffd"]


def test_a_flood_is_bounded_and_silences_no_other_pool(server, client):
    flood, other = started(client, "Loud"), started(client, "Loud", label="other")
    for _ in range(3):
        flood.step([Loud.FLOOD])
    other.step([Loud.HELLO])
    flood.close()
    eventually(lambda: "printed too fast" in server.log())
    eventually(lambda: "'other' (1 x 'Loud'): forged line" in server.log())
    assert len(server.log()) < MIB


def test_a_log_that_nobody_reads_holds_up_neither_trainers_nor_the_stop(short_path):
    command = [sys.executable, "-m", "envserver", "serve", "--state-dir", short_path]
    with subprocess.Popen([*command, *served("Loud")], cwd=ROOT, stderr=subprocess.PIPE) as server:
        try:
            with envserver.connect(f"ipc://{short_path}/socket", timeout=60) as client:
                started(client, "Loud").step([Loud.FLOOD])
                assert started(client, "CartPole-v1").step([0]).reward.tolist() == [1]
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()


def test_an_undecodable_message_from_a_worker_ends_nothing(server, client):
    pool = started(client, "Loud")
    pool.step([Loud.GARBAGE])
    assert pool.get_attr("GARBAGE") == (Loud.GARBAGE,)
    assert client.status()["pools"]


def test_status_counts_what_workers_and_their_children_use_and_shared_pages_once(client):
    def used():
        status = client.status()
        [pool] = status["pools"]
        assert pool["memory_bytes"] == pool["shared_bytes"] + pool["workers"][0]["memory_bytes"]
        assert status["memory_used"] >= pool["memory_bytes"]
        return pool["memory_bytes"] / MIB

    pool = started(client, "Greedy", options={"mebibytes": 100})
    before = used()
    pool.step([1])
    assert before > 100 and used() == pytest.approx(before + 32, abs=4)
    pool.step([3])
    assert used() == pytest.approx(before + 64, abs=4)
    pool.step([2])
    eventually(lambda: used() > before + 112)
    assert used() == pytest.approx(before + 128, abs=16)


def test_admission_counts_it_and_a_leak_costs_only_the_pool_that_leaks(client):
    large = started(client, "Greedy", options={"mebibytes": 220})
    with pytest.raises(OutOfCapacity, match="--memory"):
        started(client, "Greedy", options={"mebibytes": 200})
    leaky = started(client, "Greedy")
    with pytest.raises(WorkerCrashed, match=r"ran out of memory.*--memory"):
        for _ in range(20):
            leaky.step([1])
    large.step([0])
    leaky.reset()
    assert client.status()["memory_used"] <= 400 * MIB


def test_the_kernel_would_pick_a_worker_first_and_the_error_says_why(short_path):
    """The kernel's count of its kills is stood in for, in a mount namespace."""

    def score(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    (vmstat := short_path / "vmstat").write_text("oom_kill 0\n")
    script = f'mount --bind {vmstat} /proc/vmstat && exec "$@"'
    prefix = "unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"
    if (trial := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"it needs a mount namespace, and here: {trial.stderr.strip()}")
    with running_server(prefix=prefix) as server, envserver.connect(server.address) as client:
        pool = started(client, "CartPole-v1", replay=client.create_replay("r", 10), label="big")
        others = server.process.pid, client.status()["replays"][0]["pid"]
        for count in (0, 1):
            [worker] = worker_pids(client, "big")
            assert score(worker) == 1000 > max(map(score, others))
            vmstat.write_text(f"oom_kill {count}\n")
            os.kill(worker, signal.SIGKILL)
            with pytest.raises(WorkerCrashed) as crash:
                pool.step([0])
            assert ("ran out of memory" in str(crash.value)) == bool(count)
            pool.reset()


def test_an_embedded_server_starts_as_many_workers_as_are_asked_for(embedded):
    count = max(16, psutil.cpu_count()) + 1
    with embedded.open("CartPole-v1", count, workers=count, label="many"):
        assert len(worker_pids(embedded, "many")) == count
