"""The replay beside cpprb, SB3 and TorchRL: `python -m benchmarks.replay [CASE ...]`.

envserver's figures include every check, and on a shared server the round trips to the replay's
process. Every buffer is full, and those with priorities get new random errors each time. The peers'
Atari buffers are far smaller than envserver's million, since they would not fit in memory.
"""

import functools
import os
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import psutil
from numpy.typing import NDArray

import envserver
from benchmarks import replay_peers as peers
from benchmarks.harness import Measure, Report, chosen_cases, lowest, timed
from benchmarks.serving import running_server
from envserver.cli._bench_loop import PoolLoop, random_policy
from envserver.server.settings import DEFAULT_SAVE_SECONDS

CAPACITY = 1_000_000
SMALLER = 100_000  # For the replays whose size is not under test.
PEER_STEPS = 15_000  # For SB3 and TorchRL, which take 56 kB for each.
ATARI, CHEETAH, N_STEP = "ALE/Pong-v5", "HalfCheetah-v5", 3
BATCH, RUNS, LENGTH = 512, 64, 80
NUM_ENVS = 8192
ADDED = 4096  # Rows in one add: as many as one of the pool's two buffers makes in a step.
FIELDS: dict[str, dict[str, Any]] = {
    "obs": {"shape": 4},
    "action": {"dtype": np.int64},
    "reward": {},
    "next_obs": {"shape": 4},
    "discount": {},
}
OWN, SHARED = "envserver, embedded", "envserver, shared server"
SINGLE, MULTIPLE = "cpprb, in process", "cpprb, multiprocess"


def random_rows(count: int) -> dict[str, NDArray[Any]]:
    rng = np.random.default_rng(0)
    return {
        "obs": rng.random((count, 4), np.float32),
        "action": rng.integers(2, size=count),
        "reward": rng.random(count, np.float32),
        "next_obs": rng.random((count, 4), np.float32),
        "discount": rng.random(count, np.float32),
    }


def learner(replay: envserver.Replay, count: int, length: int = 0) -> Measure:
    errors = peers.random_errors(count)
    draw = functools.partial(replay.sample_sequences, length=length) if length else replay.sample
    return timed(lambda: replay.update(draw(count).ids, next(errors)), count)


def loop(pool: envserver.Pool) -> PoolLoop:
    return PoolLoop(pool, random_policy(pool))


def filled(client: envserver.Client, env: str, capacity: int) -> envserver.Replay:
    replay = client.create_replay(env.replace("/", "-"), capacity, N_STEP)
    with client.open(env, 64, replay=replay) as pool:
        playing = loop(pool)
        while len(replay) < capacity:
            playing.rate(0.5)
    return replay


def status_of(client: envserver.Client, replay: envserver.Replay) -> dict[str, Any]:
    return next(each for each in client.status()["replays"] if each["name"] == replay.name)


def judge(report: Report, target: float, peers: str = "") -> None:
    """Each of envserver's latest figures against the best peer's. The lower is published."""
    report.publish(lowest(report.each_versus(peers=peers, target=target)))


def cartpole_learning(report: Report, clients: dict[str, envserver.Client]) -> None:
    rows, errors = random_rows(CAPACITY), np.random.default_rng(1).lognormal(size=CAPACITY)
    replays = {name: client.create_replay("learning", CAPACITY) for name, client in clients.items()}
    for replay in replays.values():
        replay.add(**rows, errors=errors)
    contenders = {name: learner(replay, BATCH) for name, replay in replays.items()}
    for name, kind in (
        (SINGLE, cpprb.PrioritizedReplayBuffer),
        (MULTIPLE, cpprb.MPPrioritizedReplayBuffer),
    ):
        buffer = kind(CAPACITY, FIELDS)
        buffer.add(**rows, priorities=errors)
        contenders[name] = timed(peers.cpprb_learner(buffer, BATCH), BATCH)
    rates = report.compare(f"CartPole: sample and update {BATCH} rows", contenders, unit="rows/s")
    judge(report, 2)
    report.at_least(f"CartPole rows: {SHARED} / {MULTIPLE}", rates[SHARED] / rates[MULTIPLE], 10)
    for replay in replays.values():
        replay.delete()


def cartpole_writing(report: Report, clients: dict[str, envserver.Client]) -> None:
    rows, stepping, plain = random_rows(ADDED), "step CartPole and record", "cpprb, no priorities"
    buffers = {
        name: client.create_replay("adding", CAPACITY) for name, client in clients.items()
    } | {SINGLE: cpprb.PrioritizedReplayBuffer(CAPACITY, FIELDS)}
    row = random_rows(1)
    contenders = {name: timed(functools.partial(x.add, **row)) for name, x in buffers.items()}
    report.compare("CartPole: add one row", contenders, unit="rows/s")
    judge(report, 1.5)

    adders = buffers | {plain: cpprb.ReplayBuffer(CAPACITY, FIELDS)}
    contenders = {
        name: timed(functools.partial(each.add, **rows), ADDED) for name, each in adders.items()
    }
    replay = clients[SHARED].create_replay("recording", CAPACITY, N_STEP)
    with clients[SHARED].open("CartPole-v1", NUM_ENVS, replay=replay) as pool:
        contenders[stepping] = loop(pool).rate
        report.compare(f"CartPole: add {ADDED} rows", contenders, unit="rows/s")
    judge(report, 1.5, SINGLE)
    report.row("CartPole: step and record, beside `add` alone", ours=stepping, target=0.6)

    learner(replay, BATCH)(0.1)
    # Plain rows, and a tree of the priorities' sums, minima and maxima with eight to a node.
    least = sum(each.nbytes for each in random_rows(CAPACITY).values()) + CAPACITY * 80 / 7
    used = memory(report, "CartPole", clients[SHARED], replay)
    report.under("CartPole memory / plain rows and a tree", used / least, 1.3)
    for each in (replay, buffers[OWN], buffers[SHARED]):
        each.delete()


def memory(report: Report, env: str, client: envserver.Client, replay: envserver.Replay) -> float:
    """The segment, and what the replay's process has to itself."""
    status = status_of(client, replay)
    assert status["size"] == CAPACITY
    lines = Path(f"/proc/{status['pid']}/status").read_text().splitlines()
    sizes = {
        "the segment": status["shared_bytes"],
        "the replay's process": sum(
            x.anonymous for x in psutil.Process(status["pid"]).memory_maps()
        ),
        "its page tables": next(int(x.split()[1]) << 10 for x in lines if x.startswith("VmPTE")),
    }
    return sum(report.record(f"{env}: memory", *each, unit="B") for each in sizes.items())


def atari_learning(report: Report, clients: dict[str, envserver.Client]) -> None:
    sizes = {OWN: CAPACITY, SHARED: SMALLER}
    replays = {name: filled(clients[name], ATARI, size) for name, size in sizes.items()}
    steps = peers.play(clients[OWN], ATARI, PEER_STEPS)
    shared, sb3 = peers.cpprb_frames(steps, SMALLER), peers.sb3_buffer(steps, N_STEP)
    torchrl = peers.torchrl_rows(steps, N_STEP)
    for count in (32, BATCH):
        contenders = {name: learner(replay, count) for name, replay in replays.items()} | {
            "cpprb, frames shared, n=1": timed(peers.cpprb_learner(shared, count), count),
            "SB3, no priorities": timed(functools.partial(sb3.sample, count), count),
            "TorchRL, no priorities": timed(functools.partial(torchrl.sample, count), count),
        }
        report.compare(f"Atari: sample and update {count} rows", contenders, unit="rows/s")
        judge(report, 2)
    del shared, sb3, torchrl, contenders
    sequences(report, "Atari", replays, steps)
    used = memory(report, "Atari", clients[OWN], replays[OWN])
    report.record(f"Atari: memory for {CAPACITY:,} steps", OWN, used / 2**30, unit="GiB")
    report.row()
    report.under(f"{CAPACITY:,} Atari steps", used / 2**30, 7.5, " GiB")
    for replay in replays.values():
        replay.delete()


def cheetah_learning(report: Report, clients: dict[str, envserver.Client]) -> None:
    replays = {name: filled(client, CHEETAH, SMALLER) for name, client in clients.items()}
    sequences(report, "HalfCheetah", replays, peers.play(clients[OWN], CHEETAH, SMALLER))
    for replay in replays.values():
        replay.delete()


def sequences(
    report: Report, env: str, replays: dict[str, envserver.Replay], steps: peers.Steps
) -> None:
    slices = functools.partial(peers.torchrl_slices(steps, LENGTH).sample, RUNS * LENGTH)
    contenders = {name: learner(replay, RUNS, LENGTH) for name, replay in replays.items()}
    contenders["TorchRL, no priorities"] = timed(slices, RUNS)
    report.compare(f"{env}: {RUNS} sequences of {LENGTH}", contenders, unit="sequences/s")
    judge(report, 2)


def recording(report: Report, clients: dict[str, envserver.Client]) -> None:
    """A turn is too short to hold a save, so saves are timed apart, and their share is added."""
    client, cores = clients[SHARED], len(os.sched_getaffinity(0))
    for env, num_envs, capacity in ((ATARI, 64, SMALLER), (CHEETAH, 1024, CAPACITY)):
        replay = client.create_replay("recording", capacity, N_STEP)
        with (
            client.open(env, num_envs, workers=cores) as plain,
            client.open(env, num_envs, workers=cores, replay=replay) as recorded,
        ):
            contenders = {"not recorded": loop(plain).rate, "recorded": loop(recorded).rate}
            while len(replay) < capacity:
                contenders["recorded"](0.5)
            without, rate = report.compare(f"{env}: recording", contenders, seconds=0.5).values()
            samples = [save_seconds(client, replay, contenders["recorded"]) for _ in range(3)]
        each_row = report.record(f"{env}: recording", "CPU time to save a row", *samples, unit="s")
        saved = min(rate, CAPACITY / DEFAULT_SAVE_SECONDS)  # A second; one save has a ring at most.
        cost = 1 - rate * (1 - saved * each_row / cores) / without
        report.under(f"{env}: recording and saves cost", 100 * cost, 15, "%")
        replay.delete()


def save_seconds(client: envserver.Client, replay: envserver.Replay, play: Measure) -> float:
    """For each new row, by the whole machine, so that the kernel's own writing counts."""

    def busy() -> float:
        times = psutil.cpu_times()
        return float(times.user + times.nice + times.system + times.irq + times.softirq)

    replay.save()
    added = status_of(client, replay)["added"]
    play(1.5)
    count, before = min(status_of(client, replay)["added"] - added, replay.capacity), busy()
    replay.save()
    return float((busy() - before) / count)


CASES = {
    "cartpole": cartpole_learning,
    "add": cartpole_writing,
    "atari": atari_learning,
    "cheetah": cheetah_learning,
    "recording": recording,
}


def main() -> None:
    names = chosen_cases("replay", CASES)
    report = Report("replay", *names)
    with running_server("--save-interval=3600") as server, envserver.connect() as own:
        for name in names or CASES:
            CASES[name](report, {OWN: own, SHARED: server.client})
    report.finish()


if __name__ == "__main__":
    main()
