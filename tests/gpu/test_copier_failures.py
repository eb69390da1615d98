"""Whatever is missing, full, dead or stuck is named promptly, and nothing is left behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from envserver import (
    CallOrderError,
    EnvServerError,
    InvalidRequest,
    OutOfCapacity,
    StepTimeout,
    WorkerCrashed,
)
from tests.support import FINE, HANG, SEGFAULT, SLOW, eventually, fixture_env, is_gone

FAULTY = fixture_env("faulty")


def steps_taken(batch):
    return batch.obs.get()[:, 0].tolist()


def open_faulty(client, rig, **settings):
    pool = client.open(FAULTY, 4, **{"workers": 2, "buffers": 1, "device": rig.device} | settings)
    pool.reset(seed=0)
    return pool


def assert_refused(client, error, message, **settings):
    with pytest.raises(error, match=message):
        client.open("CartPole-v1", 4, label="refused", **settings)
    assert "refused" not in [pool["label"] for pool in client.status()["pools"]]


def test_without_cupy_the_extra_is_named(embedded, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_refused(embedded, InvalidRequest, r"envserver\[cuda12\]", device="cuda:0")


def test_without_a_driver_or_a_device_the_real_cupy_says_so():
    program = "import envserver; envserver.make_vec('CartPole-v1', 2, device='cuda:0')"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", program], env=hidden, capture_output=True)
    assert b"InvalidRequest: device='cuda:0' needs an NVIDIA GPU" in done.stderr
    assert b"cudaError" in done.stderr


def test_a_wrong_name_is_refused(embedded, rig):
    assert_refused(embedded, InvalidRequest, "there is no cuda:99", device="cuda:99")
    for device in ("gpu", "cuda:-1", "cuda:", "cuda:0\n", "mps", 0, ""):
        assert_refused(embedded, InvalidRequest, "device must be", device=device)
    assert_refused(embedded, InvalidRequest, "'copier'", device=rig.device, staging="copyer")


@pytest.mark.parametrize(
    "failure, staging, error, message",
    [
        ("Memory:2", "copier", OutOfCapacity, "cuda:1 ran out of memory while allocating 2"),
        ("hostRegister:2", "copier", OutOfCapacity, "could not start.* pinning"),
        ("hostRegister:1", "trainer", EnvServerError, "pinning .*cudaErrorInvalidValue"),
        ("ipcOpenMemHandle:46", "copier", EnvServerError, 'Unavailable.*staging="trainer"'),
    ],
)
def test_a_failure_at_open_is_named(
    embedded, simulated, monkeypatch, failure, staging, error, message
):
    monkeypatch.setenv("SIMULATED_FAILURE", failure)
    assert_refused(embedded, error, message, device=simulated.device, staging=staging)


@pytest.mark.gpu
@pytest.mark.alone
def test_a_really_full_device_is_named(embedded, real):
    free = real.cupy.cuda.runtime.memGetInfo()[0]
    hog = real.cupy.cuda.Memory(free - (128 << 20))
    try:
        with pytest.raises(OutOfCapacity, match="cuda:0 ran out of memory"):
            embedded.open("Catch-v0", 16384, device=real.device)
    finally:
        del hog


def test_a_batch_that_did_not_fit_can_be_received_again(embedded, simulated, monkeypatch):
    with open_faulty(embedded, simulated, staging="trainer") as pool:
        monkeypatch.setenv("SIMULATED_FAILURE", "malloc:2")
        with pytest.raises(OutOfCapacity, match="ran out of memory"):
            pool.step([FINE] * 4)
        monkeypatch.delenv("SIMULATED_FAILURE")
        assert steps_taken(pool.recv()) == [1] * 4


def test_a_dead_copier_is_named_spares_views_and_reset_replaces_it(embedded, rig):
    with open_faulty(embedded, rig, copy=False, buffers=2) as pool:
        pool.send(1, [FINE] * 2)
        held = pool.recv()
        os.kill(pool._stager.uploads.copier.pid, signal.SIGKILL)
        eventually(lambda: is_gone(pool._stager.uploads.copier.pid))
        start = time.monotonic()
        pool.send(0, [FINE] * 2)
        for call in (pool.recv, lambda: pool.step([FINE] * 4), pool.log):
            with pytest.raises(WorkerCrashed, match=r"(?s)copier .* SIGKILL.*reset\(\)"):
                call()
        assert time.monotonic() - start < 2
        assert steps_taken(held) == [1, 1]
        assert steps_taken(pool.reset()) == [0] * 4
        assert steps_taken(pool.step([FINE] * 4)) == [1] * 4


def test_a_cuda_error_in_the_copier_reaches_the_trainer(embedded, simulated, monkeypatch):
    monkeypatch.setenv("SIMULATED_FAILURE", "memcpyAsync:700:10")
    with (
        open_faulty(embedded, simulated, copy=False) as pool,
        pytest.raises(WorkerCrashed, match=r"copying a batch: cudaErrorIllegalAddress"),
    ):
        for _ in range(20):
            pool.step([FINE] * 4)


def test_a_stuck_copier_times_out_and_is_killed(embedded, rig):
    with open_faulty(embedded, rig, step_timeout=2) as pool:
        os.kill(stuck := pool._stager.uploads.copier.pid, signal.SIGSTOP)
        with pytest.raises(StepTimeout, match=r"the copier .* step_timeout=2 s"):
            pool.step([FINE] * 4)
        assert is_gone(stuck)
        assert steps_taken(pool.reset()) == [0] * 4


def test_many_calls_do_not_wait_for_a_slow_copier(embedded, rig):
    with open_faulty(embedded, rig) as pool:
        os.kill(pool._stager.uploads.copier.pid, signal.SIGSTOP)
        threading.Timer(0.5, os.kill, (pool._stager.uploads.copier.pid, signal.SIGCONT)).start()
        pool.send(0, [FINE] * 4)
        for _ in range(70):
            pool.log()
        assert steps_taken(pool.recv()) == [1] * 4


@pytest.mark.parametrize("staging", ["copier", "trainer"])
def test_a_crashed_or_stuck_worker_is_blamed_and_revived(embedded, rig, staging):
    with open_faulty(embedded, rig, staging=staging, step_timeout=2) as pool:
        for fault, error in [(SEGFAULT, WorkerCrashed), (HANG, StepTimeout)]:
            with pytest.raises(error, match="envs 2-3 of"):
                pool.step([FINE, FINE, FINE, fault])
            assert steps_taken(pool.reset()) == [0] * 4
            assert steps_taken(pool.step([FINE] * 4)) == [1] * 4


def test_a_restart_shows_on_the_device(embedded, rig):
    with open_faulty(embedded, rig, on_crash="restart") as pool:
        batch = pool.step([FINE, FINE, SEGFAULT, FINE])
        pool.step([FINE] * 4)
        assert batch.restarted.tolist() == batch.truncated.get().tolist() == [0, 0, 1, 1]
        assert steps_taken(batch) == [1, 1, 0, 0]


@pytest.mark.parametrize("staging", ["copier", "trainer"])
def test_ctrl_c_loses_nothing_and_close_ends_a_wait(embedded, rig, staging):
    pool = open_faulty(embedded, rig, staging=staging)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        pool.step([SLOW] * 4)
    assert [steps_taken(batch) for batch in pool.drain()] == [[1] * 4]
    closer = threading.Timer(0.2, pool.close)
    closer.start()
    with pytest.raises(CallOrderError, match="closed"):
        pool.step([HANG] * 4)
    closer.join()


def test_closing_or_dropping_a_pool_ends_its_copier_and_unpins(embedded, simulated):
    for end in (lambda pool: pool.close(), lambda pool: None):
        pools = [open_faulty(embedded, simulated, staging=each) for each in ("copier", "trainer")]
        process = pools[0]._stager.uploads.copier._process
        assert simulated.cupy.registered
        while pools:
            end(pools.pop())
        gc.collect()
        assert process.returncode == 0 and not simulated.cupy.registered


_TRAINER = """
import ctypes, os, sys, time, envserver

pool = envserver.connect().open("CartPole-v1", 4, device=sys.argv[1])
pool.reset()
if not (child := os.fork()):
    try:
        pool.step([0] * 4)
    except envserver.CallOrderError:
        pool.close()
        os._exit(0)
    os._exit(1)
assert os.waitpid(child, 0)[1] == 0
pool.step([0] * 4)
if not (child := ctypes.PyDLL(None).fork()):  # No hook runs, so it keeps every descriptor.
    time.sleep(60)
    os._exit(0)
print(pool._stager.uploads.copier.pid, child, flush=True)
time.sleep(60)
"""


def test_a_killed_trainer_leaves_no_copier_whatever_it_forked(rig):
    command = [sys.executable, "-c", _TRAINER, rig.device]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
        try:
            copier, child = map(int, trainer.stdout.readline().split())
        finally:
            trainer.kill()
    try:
        eventually(lambda: is_gone(copier), 10)
    finally:
        os.kill(child, signal.SIGKILL)
