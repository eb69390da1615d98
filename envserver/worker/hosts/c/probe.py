"""Times a C env in the runner's own loop, with no server and no trainer."""

import array
import mmap
import os
import random
import struct
import time

from envserver._native.runner import Runner
from envserver.protocol.spec import Plan
from envserver.shm.layout import Layout
from envserver.worker.forked import run_forked
from envserver.worker.host import Host

_PROBE_ENVS = 2048  # With fewer, the calls would cost as much as a fast env's steps.
_PROBE_BYTES = 1 << 22
_PROBE_SECONDS = 0.004
_TIMEOUT_SECONDS = 0.25
_UNKNOWN_COST_NS = 1e6  # An env that could not be timed so quickly is taken to be slow.
_TAPE_SLACK = 61


def bare_rate(host: Host, num_envs: int, seconds: float) -> float:
    """Env steps per second in this process, under random actions."""
    durations = _time_steps(host, num_envs, seconds)
    return num_envs * len(durations) / sum(durations)


def cost_ns(host: Host) -> float:
    """One env step's cost. It is timed in a fork, so that the worker's own state is untouched."""
    if host.assumed_cost_ns:
        return host.assumed_cost_ns
    row_bytes, unit = host.spec.observation.nbytes + host.spec.state_bytes, host.spec.row_multiple
    rows = unit * max(1, min(_PROBE_ENVS, _PROBE_BYTES // row_bytes) // unit)

    def measure(out: int) -> None:
        durations = sorted(_time_steps(host, rows, _PROBE_SECONDS))
        os.write(out, struct.pack("d", durations[len(durations) // 2] / rows * 1e9))

    result = run_forked(measure, _TIMEOUT_SECONDS).written
    return float(struct.unpack("d", result)[0]) if result else _UNKNOWN_COST_NS


def _time_steps(host: Host, num_envs: int, seconds: float) -> list[float]:
    spec, limit = host.spec, host.spec.max_episode_steps
    layout = Layout(
        Plan(env=spec.name, spec=spec, runs=((num_envs,),), first_ids=(0,), max_episode_steps=limit)
    )
    memory = mmap.mmap(-1, layout.size)
    runner = Runner(memory, layout, 0, host.driver(memory, layout), 0)
    actions, flags = layout.columns["action"], layout.columns["reset"].offset
    tape, size = _action_tape(layout, num_envs + _TAPE_SLACK), num_envs * actions.row_bytes
    memory[flags : flags + num_envs] = b"\1" * num_envs
    runner.execute("reset")
    durations: list[float] = []
    start = now = time.perf_counter()
    cpu_end = time.thread_time() + seconds
    # A pause of the process may have filled the time. The median of three steps outvotes it.
    while now < start + seconds or (len(durations) < 3 and time.thread_time() < cpu_end):
        first = random.randrange(_TAPE_SLACK) * actions.row_bytes
        memory[actions.offset : actions.offset + size] = tape[first : first + size]
        runner.execute("step")
        before, now = now, time.perf_counter()
        durations.append(now - before)
    runner.close()
    return durations


def _action_tape(layout: Layout, rows: int) -> memoryview:
    tape: array.array[int] | array.array[float]
    if layout.action_low:
        bounds = list(zip(layout.action_low, layout.action_high, strict=True)) * rows
        code = "B" if layout.columns["action"].dtype == "uint8" else "i"
        tape = array.array(code, (random.randint(low, high) for low, high in bounds))
    else:
        tape = array.array("f", (random.uniform(-1, 1) for _ in range(rows * layout.action_size)))
    return memoryview(tape).cast("B")
