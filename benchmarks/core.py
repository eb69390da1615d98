"""Local stepping, beside the peers and the targets: `python -m benchmarks.core [CASE...]`.

Every contender is driven from Python and gets different random actions on every step, from one
source: a window at a newly drawn offset on a tape of random actions (`timing.random_actions`).
envserver runs under its defaults: int64 actions, checks and episode statistics on, results copied.
The peers run with their optional checks and copies off, in every mode that could be their best,
and a ratio is always to the peer's best median. Contenders take turns, round after round.
"""

import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

import envserver
from benchmarks import peers
from benchmarks.harness import Measure, Report, chosen_cases, counted, cpu_seconds, lowest
from benchmarks.peers import CARTPOLE
from benchmarks.pufferlib_peer import pufferlib_modes
from benchmarks.serving import Server, confined_to, doublings, running_server, running_trainers
from envserver.envs import registry
from envserver.worker.hosts.c.host import CHost
from envserver.worker.hosts.c.probe import bare_rate

ACROBOT = "Acrobot-v1"
NUM_ENVS = 8192
NUMPY = "Gymnasium NumPy"


def double_buffered(report: Report) -> None:
    """CartPole against each peer, at our size and at one that suits it.

    PufferLib's cartpole has physics of its own, so it has a target but is left out of the row.
    """
    with running_server() as server, ExitStack() as stack:
        enter = stack.enter_context
        contenders = _sized({"envserver": enter(server.pool(CARTPOLE, NUM_ENVS))}, NUM_ENVS)
        for size in (NUM_ENVS, 4 * NUM_ENVS):
            modes = enter(pufferlib_modes(size)) | {NUMPY: enter(peers.gymnasium_numpy(size))}
            contenders |= _sized(modes, size)
        for size in (NUM_ENVS, NUM_ENVS // 8):
            contenders |= _sized(enter(peers.envpool_modes(size)), size)
        report.compare("CartPole, 8,192 envs, double-buffered", contenders)
    for peer, target in (("PufferLib", 4), (NUMPY, 8), ("EnvPool", 150)):
        report.versus(peers=peer, target=target)
    report.row(peers=(NUMPY, "EnvPool"))


def vector(report: Report) -> None:
    """The Gymnasium interface, where the trainer waits for every step."""
    with (
        running_server() as server,
        _make_vec(server, 4096) as ours,
        peers.gymnasium_numpy(4096) as theirs,
    ):
        contenders = {"envserver": ours, NUMPY: theirs}
        report.compare("CartPole, `make_vec`, 4,096 envs", contenders, rounds=9)
    report.row(target=5)


def small(report: Report) -> None:
    """Few envs, where the cost of a call outweighs the envs' own."""
    rows = []
    with running_server() as server:
        for size in (256, 16, 1):
            with ExitStack() as stack:
                enter = stack.enter_context
                contenders = {
                    "SyncVectorEnv": enter(peers.gymnasium_looped(size, "sync")),
                    NUMPY: enter(peers.gymnasium_numpy(size)),
                    **enter(peers.envpool_modes(size)),
                    "envserver": enter(_make_vec(server, size)),
                }
                if size <= 16:  # It takes a process for each env.
                    contenders["AsyncVectorEnv"] = enter(peers.gymnasium_looped(size, "async"))
                report.compare(f"CartPole, `make_vec`, {counted(size)}", contenders, seconds=0.1)
            rows.append(report.versus(target=1))
    report.publish(lowest(rows))


def overhead(report: Report) -> None:
    """What the server costs a heavier env, and what a second worker gains."""
    with (
        running_server() as server,
        server.pool(ACROBOT, NUM_ENVS, workers=1) as one,
        server.pool(ACROBOT, NUM_ENVS, workers=2) as two,
    ):
        bare = functools.partial(bare_rate, CHost(registry.find(ACROBOT), {}), NUM_ENVS)
        contenders = {"C loop with no server": bare, "workers=1": one, "workers=2": two}
        rates = report.compare("Acrobot, 8,192 envs", contenders, rounds=9)
    report.row("Acrobot, 8,192 envs, one worker", ours="workers=1", peers="C loop", target=0.85)
    report.at_least("Acrobot, 2 workers / 1 worker", rates["workers=2"] / rates["workers=1"], 1.5)


def crowded(report: Report) -> None:
    """More processes than cores: four workers, then four trainers, on two cores."""
    for env in (CARTPOLE, ACROBOT):
        with confined_to(2), running_server() as server, ExitStack() as stack:
            trainers = stack.enter_context(running_trainers(server, 4, env, NUM_ENVS))
            contenders = stack.enter_context(_by_workers(server, env, [1, 2, 4]))
            contenders["4 trainers"] = trainers.rate
            rates = report.compare(f"{env}, 8,192 envs a pool, on two cores", contenders)
        best = max(rates.values())
        report.at_least(f"{env}, 4 workers / best case", 100 * rates["workers=4"] / best, 40, "%")
        report.at_least(f"{env}, 4 trainers / best case", 100 * rates["4 trainers"] / best, 40, "%")
        share = 100 * trainers.slowest_share()
        report.at_least(f"{env}, slowest of 4 trainers / their total", share, 15, "%")


def default_workers(report: Report) -> None:
    """The number of workers that the server picks, against the best picked by hand."""
    counts = doublings(len(os.sched_getaffinity(0)))
    for env in (CARTPOLE, ACROBOT):
        with (
            running_server() as server,
            server.pool(env, NUM_ENVS) as default,  # First, while it has the server to itself.
            _by_workers(server, env, counts) as picked,
        ):
            rates = report.compare(f"{env}, 8,192 envs, by workers", {"default": default} | picked)
        share = 100 * rates["default"] / _best(rates, "workers=")
        report.at_least(f"{env}, workers=None / best by hand", share, 60, "%")


def idle(report: Report) -> None:
    """What an open pool costs while nobody steps it, and how long opening one takes."""
    with running_server() as server:
        with server.pool(CARTPOLE, NUM_ENVS) as step:
            step(0.1)
            pids = [os.getpid(), *(process.pid for process in server.processes())]
            start, before = time.monotonic(), sum(map(cpu_seconds, pids))
            time.sleep(2)
            load = 100 * (sum(map(cpu_seconds, pids)) - before) / (time.monotonic() - start)
        report.record("Idle pool", "trainer, coordinator and workers", load, unit="% of a core")
        for env in (CARTPOLE, ACROBOT):
            times = [_seconds_to_open(server, env) for _ in range(5)]
            seconds = report.record("open() on a running server", env, *times, unit="s")
            report.under(f"{env}, open() on a running server", seconds, 0.5, " s")
        report.row("`open` on a running server", ours=ACROBOT, peers=())
    report.under("Idle pool, share of a core", load, 1, "%")


def million(report: Report) -> None:
    """A million CartPoles against a tenth of that; a pool of a thousand gives the fixed cost."""
    base, sizes = 1000, {"100k envs": 100_000, "1M envs": 1_000_000}
    held, contenders, per_env = {}, {}, {}
    with ExitStack() as stack:
        for name, size in ({"fixed": base} | sizes).items():
            server = stack.enter_context(running_server())
            contenders[name] = stack.enter_context(server.pool(CARTPOLE, size, workers=2))
            contenders[name](0.3)
            held[name] = _bytes_held(server)
        rates = report.compare("Large CartPole pools", {name: contenders[name] for name in sizes})
    report.row("CartPole, 1M envs, double-buffered", ours="1M", peers=())
    section = "Memory in the server, CartPole"
    report.record(section, "fixed, with two workers", held["fixed"], unit="bytes")
    for name, size in sizes.items():
        extra = (held[name] - held["fixed"]) / (size - base)
        per_env[name] = report.record(section, name, extra, unit="bytes an env")
    report.under("1M CartPoles, memory an env", per_env["1M envs"], 200, " B")
    # Linear growth is 1x. Time gets more room, as the larger pool falls out of the caches.
    report.under("Memory an env, 1M / 100k", per_env["1M envs"] / per_env["100k envs"], 1.2)
    report.under("Time a step, 1M / 100k", rates["100k envs"] / rates["1M envs"], 2)


def _sized(modes: Mapping[str, Measure], num_envs: int) -> dict[str, Measure]:
    return {f"{name}, {num_envs:,} envs": measure for name, measure in modes.items()}


def _best(rates: Mapping[str, float], prefix: str | tuple[str, ...]) -> float:
    return max(rate for name, rate in rates.items() if name.startswith(prefix))


@contextmanager
def _make_vec(server: Server, num_envs: int) -> Iterator[Measure]:
    envs = envserver.make_vec(CARTPOLE, num_envs=num_envs, address=server.address)
    with peers.vector_env(envs) as measure:
        yield measure


@contextmanager
def _by_workers(server: Server, env: str, counts: list[int]) -> Iterator[dict[str, Measure]]:
    with ExitStack() as stack:
        yield {
            f"workers={count}": stack.enter_context(server.pool(env, NUM_ENVS, workers=count))
            for count in counts
        }


def _seconds_to_open(server: Server, env: str) -> float:
    start = time.perf_counter()
    with closing(server.client.open(env, num_envs=NUM_ENVS)):
        return time.perf_counter() - start


def _bytes_held(server: Server) -> int:
    """Each process's own memory, and each shared segment once, in full, touched or not."""
    private, segments = 0, {}
    for process in server.processes():
        for mapping in process.memory_maps(grouped=True):
            private += mapping.anonymous
            if mapping.path.startswith("/dev/shm/"):
                segments[mapping.path] = mapping.size
    assert segments, "the pool's segment was not counted"
    return private + int(sum(segments.values()))


CASES: dict[str, Callable[[Report], None]] = {
    case.__name__: case
    for case in (double_buffered, vector, small, million, overhead, crowded, default_workers, idle)
}


def main() -> None:
    """Run the named cases, or all. Only a whole run replaces build/benchmarks/core.json."""
    names = chosen_cases("core", CASES)
    report = Report("core", *names)
    for name in names or CASES:
        CASES[name](report)
    report.finish()


if __name__ == "__main__":
    main()
