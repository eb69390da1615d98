"""The replay beside cpprb, with a million CartPole rows: `python -m benchmarks.replay`.

envserver's replay is in another process, as it always is, and its figures include the round trips
and every check. Both sides hold the same fields, are full, and get new random errors each time.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import cpprb
import numpy as np
import psutil
from numpy.typing import NDArray

import envserver
from benchmarks.harness import Report, timed
from benchmarks.serving import Server, running_server
from envserver._native.replay import overhead

CAPACITY = 1_000_000
BATCH = 512
NUM_ENVS = 8192
ADDED = 4096  # Rows in one add: as many as one of the pool's two buffers makes in a step.
FIELDS: dict[str, dict[str, Any]] = {
    "obs": {"shape": 4},
    "action": {"dtype": np.int64},
    "reward": {},
    "next_obs": {"shape": 4},
    "discount": {},
}
OURS, SINGLE, SHARED = "envserver", "cpprb, in process", "cpprb, multiprocess"


def random_rows(count: int) -> dict[str, NDArray[Any]]:
    rng = np.random.default_rng(0)
    return {
        "obs": rng.random((count, 4), np.float32),
        "action": rng.integers(2, size=count),
        "reward": rng.random(count, np.float32),
        "next_obs": rng.random((count, 4), np.float32),
        "discount": rng.random(count, np.float32),
    }


def random_errors() -> Iterator[NDArray[np.float32]]:
    return itertools.cycle(np.random.default_rng(0).lognormal(size=(997, BATCH)).astype("f"))


def our_learner(replay: envserver.Replay) -> Callable[[], object]:
    errors = random_errors()
    return lambda: replay.update(replay.sample(BATCH).ids, next(errors))


def peer_learner(buffer: Any) -> Callable[[], object]:
    errors = random_errors()
    return lambda: buffer.update_priorities(buffer.sample(BATCH)["indexes"], next(errors))


def learning(report: Report, server: Server) -> None:
    rows, errors = random_rows(CAPACITY), np.random.default_rng(1).lognormal(size=CAPACITY)
    replay = server.client.create_replay("learning", CAPACITY)
    replay.add(**rows, errors=errors)
    contenders = {OURS: timed(our_learner(replay), BATCH)}
    for name, kind in (
        (SINGLE, cpprb.PrioritizedReplayBuffer),
        (SHARED, cpprb.MPPrioritizedReplayBuffer),
    ):
        buffer = kind(CAPACITY, FIELDS)
        buffer.add(**rows, priorities=errors)
        contenders[name] = timed(peer_learner(buffer), BATCH)
    rates = report.compare(f"Sample and update, {BATCH} rows", contenders, unit="rows/s")
    report.at_least(f"sample and update / {SINGLE}", rates[OURS] / rates[SINGLE], 2)
    report.at_least(f"sample and update / {SHARED}", rates[OURS] / rates[SHARED], 10)
    replay.delete()


def recording(report: Report, server: Server) -> None:
    replay = server.client.create_replay("recording", CAPACITY, n_step=3)
    rows, stepping = random_rows(ADDED), "envserver: step CartPole and record, n=3"
    peers = {
        "cpprb: add, prioritized": cpprb.PrioritizedReplayBuffer(CAPACITY, FIELDS),
        "cpprb: add, no priorities": cpprb.ReplayBuffer(CAPACITY, FIELDS),
    }
    with server.pool("CartPole-v1", NUM_ENVS, replay=replay) as pool:
        contenders = {stepping: pool, "envserver: add": timed(lambda: replay.add(**rows), ADDED)}
        for name, buffer in peers.items():
            contenders[name] = timed(functools.partial(buffer.add, **rows), ADDED)
        rates = report.compare("Writing", contenders, unit="rows/s")
    ratio = rates[stepping] / max(rates[name] for name in peers)
    report.at_least("step and record / cpprb's fastest add", ratio, 0.6)
    memory(report, server, replay)


def memory(report: Report, server: Server, replay: envserver.Replay) -> None:
    """The segment, and what the replay's process has to itself, after it has served samples."""
    timed(our_learner(replay))(0.1)
    (status,) = server.client.status()["replays"]
    assert status["size"] == CAPACITY
    maps = psutil.Process(status["pid"]).memory_maps()
    least = sum(each.nbytes for each in random_rows(CAPACITY).values()) + overhead(CAPACITY)
    sizes = {
        "the rows and the tree": least,
        "the segment": status["shared_bytes"],
        "the replay's process": sum(each.anonymous for each in maps),
    }
    for name, size in sizes.items():
        report.record("Memory", name, size, unit="B")
    report.under("memory / the rows and the tree", (sum(sizes.values()) - least) / least, 1.3)


def main() -> None:
    report = Report("replay")
    with running_server() as server:
        learning(report, server)
        recording(report, server)
    report.finish()


if __name__ == "__main__":
    main()
