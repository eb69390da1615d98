"""Costs measured with one worker -> what one trainer could draw from 64 cores, 10 hosts or 100.

Four things work side by side, so the slowest sets the rate: the workers' cores, the trainer's
thread, the threads that receive and decrypt, and the link. `benchmarks.scaling` runs this.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import envserver
from benchmarks.harness import Report, short
from envserver.cli._bench_loop import action_windows
from envserver.shm.layout import Layout
from envserver.shm.results import frame_bytes

CORES = 64  # Of every host, the trainer's too.
_PAYLOAD_SHARE = 1448 / 1538  # Of Ethernet's bits, with TCP over IPv4 and a 1,500-byte MTU.
_LIMITS = ("workers", "trainer", "encryption", "link")
_SECONDS = 0.5
_BLOCK_SECONDS = 0.05


@dataclass(frozen=True)
class Subject:
    timed_envs: int  # In the buffer that is measured.
    batch: int  # The envs in a buffer of the deployments that are computed.


SUBJECTS = {
    "CartPole-v1": Subject(16_384, 65_536),
    "Acrobot-v1": Subject(16_384, 65_536),
    "Catch-v0": Subject(1024, 8192),
    "gym:CartPole-v1": Subject(512, 8192),
}


@dataclass(frozen=True)
class Cost:
    """Seconds of one thread."""

    call: float
    step: float

    @classmethod
    def through(cls, one_env: float, many_envs: float, count: int) -> "Cost":
        return cls(one_env, max(many_envs - one_env, 0) / (count - 1))

    def rate(self, batch: int, calls: int) -> float:
        return batch / (calls * self.call + batch * self.step)


@dataclass(frozen=True)
class Costs:
    worker: float  # Seconds a step.
    wire_bytes: float  # Toward the trainer, for each step.
    local: Cost  # The trainer's thread, on shared memory.
    remote: Cost  # The same over TCP, where a call is one server's part of a buffer.
    decrypting: Cost  # A connection's own thread.


@dataclass(frozen=True)
class Deployment:
    hosts: int = 0  # 0: the server is on the trainer's machine.
    gigabits: int = 0

    def __str__(self) -> str:
        return f"{self.hosts} hosts, {self.gigabits} Gbit/s" if self.hosts else f"{CORES} cores"


DEPLOYMENTS = [Deployment(), *(Deployment(h, g) for h in (10, 100) for g in (10, 100))]


def limits(costs: Costs, batch: int, where: Deployment) -> dict[str, float]:
    """The steps a second that each part would allow, were it the only limit."""
    if not where.hosts:
        return {"workers": (CORES - 1) / costs.worker, "trainer": costs.local.rate(batch, 1)}
    return {
        "workers": where.hosts * CORES / costs.worker,
        "trainer": costs.remote.rate(batch, where.hosts),
        "encryption": min(where.hosts, CORES - 1) * costs.decrypting.rate(batch, where.hosts),
        "link": where.gigabits * 1e9 / 8 * _PAYLOAD_SHARE / costs.wire_bytes,
    }


def measure(report: Report, local: envserver.Client, remote: envserver.Client, env: str) -> Costs:
    """Each thread's time for a buffer of one env and for one of many, and the line through them."""
    count = SUBJECTS[env].timed_envs
    (near_one, near), (far_one, far) = (
        [_time_pool(client, env, size) for size in (1, count)] for client in (local, remote)
    )
    costs = Costs(
        worker=near["waiting"] / count,
        wire_bytes=far["bytes"] / count,
        local=Cost.through(near_one["calling"], near["calling"], count),
        remote=Cost.through(far_one["thread"], far["thread"], count),
        decrypting=Cost.through(far_one["other threads"], far["other threads"], count),
    )
    section = f"{env}, costs with one worker and {count:,} envs"
    report.record(section, "a worker's step", costs.worker * 1e9, unit="ns")
    report.record(section, "a step on the wire", costs.wire_bytes, unit="bytes")
    for name in ("local", "remote", "decrypting"):
        report.record(section, f"{name}: a call", getattr(costs, name).call * 1e6, unit="us")
        report.record(section, f"{name}: a step", getattr(costs, name).step * 1e9, unit="ns")
    return costs


def _time_pool(client: envserver.Client, env: str, count: int) -> dict[str, float]:
    """For one step of the pool: the median over blocks of steps, each of which gives a mean."""
    with client.open(env, count, buffers=1, workers=1) as pool:
        pool.reset(seed=0)
        actions, layout = action_windows(pool.action_space, count), Layout(pool.plan)
        clock, cpu = time.perf_counter, time.thread_time

        def step() -> dict[str, float]:
            action, start, before = next(actions), clock(), cpu()
            pool.send(0, action)
            sending = cpu() - before
            if pool.transport == "shm":  # Its wait polls, which would count as the trainer's work.
                pool._dispatcher.wait(None)
            waiting, before = clock() - start - sending, cpu()
            ended = len(pool.recv().ended.rows)
            return {"waiting": waiting, "calling": sending + cpu() - before, "ended": ended}

        _block(step)
        deadline, blocks = time.monotonic() + _SECONDS, []
        while time.monotonic() < deadline:
            blocks.append(_block(step))
    ended = statistics.mean(block["ended"] for block in blocks)
    medians = {name: statistics.median(block[name] for block in blocks) for name in blocks[0]}
    return medians | {"bytes": frame_bytes(layout, count, round(ended))}


def _block(step: Callable[[], Mapping[str, float]]) -> dict[str, float]:
    deadline, rows = time.monotonic() + _BLOCK_SECONDS, []
    thread, process = time.thread_time(), time.process_time()
    while time.monotonic() < deadline:
        rows.append(step())
    thread, process = time.thread_time() - thread, time.process_time() - process
    totals = {name: sum(row[name] for row in rows) for name in rows[0]}
    totals |= {"thread": thread, "other threads": process - thread}
    return {name: total / len(rows) for name, total in totals.items()}


def measured_table(costs: Mapping[str, Costs]) -> str:
    """As Markdown."""
    head = ["Env", "Worker", "On the wire", "Trainer, shared memory", "Trainer, TCP", "Decrypting"]
    return table(
        head,
        (
            [f"`{env}`", _duration(each.worker), f"{each.wire_bytes:,.0f} bytes"]
            + [
                f"{_duration(cost.call)} + {_duration(cost.step)}"
                for cost in (each.local, each.remote, each.decrypting)
            ]
            for env, each in costs.items()
        ),
    )


def computed_table(costs: Mapping[str, Costs]) -> str:
    """As Markdown. The first limit is in bold."""
    rows = []
    for env, each in costs.items():
        batch = SUBJECTS[env].batch
        for where in DEPLOYMENTS:
            rates = limits(each, batch, where)
            cells = {name: _rate(rate) for name, rate in rates.items()}
            first = min(rates, key=rates.__getitem__)
            cells[first] = f"**{cells[first]}**"
            title = "" if where.hosts else f"`{env}`, {batch:,}"
            rows.append([title, str(where), *(cells.get(name, "") for name in _LIMITS)])
    return table(["Env, envs a buffer", "From", *map(str.capitalize, _LIMITS)], rows)


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _duration(seconds: float) -> str:
    return f"{short(seconds * 1e9)} ns" if seconds < 0.9995e-6 else f"{short(seconds * 1e6)} µs"


def _rate(rate: float) -> str:
    return short(rate) if rate < 0.9995e12 else f"{short(rate / 1e12)}T"
