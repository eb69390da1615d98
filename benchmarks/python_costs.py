"""What envserver itself costs around a Python env, in CPU time: a worker's loop, and opening."""

import mmap
import subprocess
import sys
import time
from collections.abc import Callable

import gymnasium
import numpy as np

from benchmarks.harness import ROOT, Measure, Report
from envserver._native.runner import Runner
from envserver.pool.seeds import RESEED
from envserver.protocol import values
from envserver.protocol.spec import Plan, Source
from envserver.shm.arrays import column_arrays
from envserver.shm.layout import Layout
from envserver.worker.hosts.python_host import PythonHost

LAKE, LAKE_ENVS = "FrozenLake-v1", 64
PICTURE, PICTURE_ENVS = (2160, 3840, 3), 2

_OPENING = """
import time, gymnasium, numpy as np, envserver
from envserver import connect, make_vec

class Screen(gymnasium.Env):
    def __init__(self):
        self.observation_space = gymnasium.spaces.Box(0, 255, {shape}, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(2)

start = time.process_time()
with {call}:
    seconds = time.process_time() - start
    status = open("/proc/self/status").read().split()  # getrusage has the parent's peak too.
    print(seconds, int(status[status.index("VmHWM:") + 1]) / 1024)
"""


def worker_share(report: Report) -> None:
    """A worker's own loop, in this process, beside a loop that only calls the envs."""
    contenders = {"a worker's loop": _worker_loop(), "the envs alone": _bare_loop()}
    section = f"Python {LAKE}, {LAKE_ENVS} envs, CPU time"
    cost = report.compare(section, contenders, rounds=15, seconds=0.1, unit="ns/step")
    share = 1 - cost["the envs alone"] / cost["a worker's loop"]
    report.under(f"envserver's share of a worker's time on {LAKE}", 100 * share, 10, "%")


def opening(report: Report) -> None:
    """Each in a new process. Its memory includes the pool's shared memory, which is mapped."""
    section = f"Opening {PICTURE_ENVS} envs of 4K images, in the trainer"
    for language, env in (("Python", "Screen"), ("C", repr(str(ROOT / "benchmarks/screen.c")))):
        for function in ("connect().open", "make_vec"):
            code = _OPENING.format(shape=PICTURE, call=f"{function}({env}, {PICTURE_ENVS})")
            output = subprocess.check_output([sys.executable, "-c", code], text=True)
            seconds, memory = map(float, output.split())
            name = f"{function}, {language} env"
            report.record(section, f"{name}: peak memory", memory, unit="MiB")
            report.record(section, f"{name}: CPU", seconds, unit="s")
            report.under(f"opening 4K images by {name}", seconds, 0.5, "s")


def _cpu_per_step(step_all: Callable[[np.ndarray], None]) -> Measure:
    actions = np.random.default_rng(0).integers(4, size=(61, LAKE_ENVS))

    def measure(seconds: float) -> float:
        start, steps = time.process_time(), 0
        while (spent := time.process_time() - start) < seconds:
            for row in actions:
                step_all(row)
            steps += actions.size
        return spent / steps * 1e9

    return measure


def _bare_loop() -> Measure:
    envs = [gymnasium.make(LAKE, disable_env_checker=True) for _ in range(LAKE_ENVS)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step_all(actions: np.ndarray) -> None:
        for env, action in zip(envs, actions, strict=True):
            result = env.step(action)
            if result[2] or result[3]:
                env.reset()

    return _cpu_per_step(step_all)


def _worker_loop() -> Measure:
    host = PythonHost(Source("gym", LAKE, trusted=True), values.pack({}), functions=())
    layout = Layout(Plan(env=LAKE, spec=host.spec, runs=((LAKE_ENVS,),), first_ids=(0,)))
    memory = mmap.mmap(-1, layout.size)
    runner = Runner(memory, layout, 0, host.driver(memory, layout), 0)
    columns = column_arrays(memory, layout)
    columns["reset"][:], columns["seed"][:] = RESEED, range(LAKE_ENVS)
    runner.execute("reset")

    def step_all(actions: np.ndarray, owner: object = host) -> None:  # The host owns the driver.
        columns["action"][:] = actions
        runner.execute("step")

    return _cpu_per_step(step_all)
