"""The demo, run as a user runs it: real processes, judged by output and exit status."""

import os
import pty
import re
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import psutil
import pytest

import envserver
from envserver.demo.learner import Learner
from envserver.demo.trainer import collect

DEMO = [sys.executable, "-m", "envserver", "demo"]
TRAINER = [sys.executable, "-m", "envserver.demo"]
# From some seeds one update is enough. From 2 and 3 it scores about 190, in Gymnasium too.
CUT_SHORT = ["--max-updates", "1", "--seed", "2"]
VERDICT = re.compile(r"(\S+): learned CartPole-v1: mean return ([\d.]+) on 256 fresh episodes")


def run(command, **environment):
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )


def test_both_trainers_learn_on_the_demos_own_server(tmp_path):
    done = run(DEMO, ENVSERVER_ADDRESS=f"ipc://{tmp_path}/nobody-listens")
    assert done.returncode == 0, done.stderr
    scores = dict(VERDICT.findall(done.stdout))
    assert sorted(scores) == ["trainer-1", "trainer-2"]
    assert all(475 <= float(score) <= 500 for score in scores.values())
    first_returns = re.findall(r"mean return +([\d.]+) after 32,768 steps", done.stdout)
    assert [float(value) < 40 for value in first_returns] == [True, True]
    assert "\x1b" not in done.stdout


def test_demo_on_a_terminal_draws_bars_and_fails_if_training_is_cut_short():
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [*DEMO, *CUT_SHORT], stdout=terminal, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        output = b""
        with open(reader, "rb", buffering=0) as screen, pytest.raises(OSError, match="Input/out"):
            while chunk := screen.read(4096):
                output += chunk
    assert process.returncode == 1
    assert "━" in output.decode()
    assert "trainer-1 and trainer-2 did not learn" in output.decode()


def test_ctrl_c_leaves_no_process_and_no_socket():
    with subprocess.Popen(
        DEMO, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    ) as process:
        socket = process.stdout.readline().split("ipc://")[1].strip()
        assert "transport" in process.stdout.readline()
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == 130
    assert errors.strip() == ""
    assert len(family) >= 4  # The coordinator, two trainers, and a worker or more.
    assert psutil.wait_procs(family, timeout=10)[1] == []
    assert not os.path.exists(socket)


def test_standalone_trainer_learns_on_the_server_in_the_environment():
    with envserver.connect() as client:
        done = run([*TRAINER, "--label", "solo", "--seed", "7"], ENVSERVER_ADDRESS=client.address)
        transport = client.open("CartPole-v1", num_envs=2).transport
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"solo: transport {transport}\n")
    assert VERDICT.search(done.stdout)[1] == "solo"


def test_standalone_trainer_that_does_not_learn_exits_non_zero():
    done = run([*TRAINER, *CUT_SHORT])
    assert done.returncode == 1
    assert "did not learn" in done.stdout


def test_standalone_trainer_reports_a_bad_address_without_a_traceback():
    done = run(TRAINER, ENVSERVER_ADDRESS="nonsense")
    assert done.returncode == 1
    assert "nonsense" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]
)
def test_policy_learned_here_balances_gymnasiums_own_cartpole(seed):
    learner = Learner(obs_size=4, rng=np.random.default_rng(seed))
    with envserver.connect() as client:
        rollouts = collect(client.open("CartPole-v1", num_envs=1024), learner, seed)
        for _ in range(30):
            learner.update(next(rollouts))
    envs = gymnasium.make_vec("CartPole-v1", 100)
    obs, _ = envs.reset(seed=seed)
    standing, returns = np.ones(100, bool), np.zeros(100)
    for _ in range(500):
        obs, reward, terminated, _, _ = envs.step(learner.best(obs).astype(np.int64))
        returns += reward * standing
        standing &= ~terminated
    assert returns.mean() >= 475
