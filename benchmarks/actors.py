"""Masked play and the actor loop, beside their targets: `python -m benchmarks.actors`.

Every ConnectFour contender reads its masks and draws each move with `sample_legal`. `Actors` and
the hand-written loop take turns on one pool, with one policy.
"""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import envpool
import numpy as np

import envserver
from benchmarks.harness import Measure, Report, lowest, random_actions, timed
from benchmarks.serving import Server, running_server
from envserver import sample_legal

CONNECT_FOUR = "ConnectFour-v0"
NUM_ENVS = 4096

Policy = Callable[[envserver.Batch], Any]


def by_hand(pool: envserver.Pool, policy: Policy, seconds: float) -> float:
    """The plain double-buffered loop, which looks at the clock only now and then."""
    start, steps = time.perf_counter(), 0
    pool.async_reset()
    while time.perf_counter() < start + seconds:
        for _ in range(32 * len(pool.buffer_slices)):
            batch = pool.recv()
            pool.send(batch.buffer, policy(batch))
        steps += 32 * pool.num_envs
    pool.drain()
    return steps / (time.perf_counter() - start)


def by_actors(pool: envserver.Pool, policy: Policy, seconds: float, **keywords: Any) -> float:
    """Starting and stopping the thread are timed too."""
    start = time.perf_counter()
    pool.async_reset()
    with envserver.Actors(pool, policy, **keywords) as actors:
        time.sleep(seconds)
    return actors.steps / (time.perf_counter() - start)


def legal_moves(form: str) -> Policy:
    rng = np.random.default_rng(0)
    return lambda batch: sample_legal(getattr(batch, form), rng=rng)[0]


@contextlib.contextmanager
def envpool_connect_four(batch_size: int, threads: int) -> Iterator[Measure]:
    with warnings.catch_warnings(action="ignore"):  # About the precision of its Box's bounds.
        envs = envpool.make_gymnasium(
            "ConnectFour-v1", num_envs=NUM_ENVS, batch_size=batch_size, num_threads=threads
        )
    rng = np.random.default_rng(0)

    def step() -> None:
        info = envs.recv()[-1]
        masks = info["legal_action_mask"]
        envs.send(sample_legal(masks, rng=rng)[0].astype(np.int32), info["env_id"])

    with contextlib.closing(envs):
        envs.async_reset()
        yield timed(step, batch_size)


def connect_four(report: Report, server: Server) -> None:
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Measure] = {}
        for masks, form in (("dense", "mask"), ("packed", "mask_bits")):
            pool = stack.enter_context(server.client.open(CONNECT_FOUR, NUM_ENVS, masks=masks))
            contenders[f"envserver, {masks}"] = functools.partial(by_hand, pool, legal_moves(form))
        for mode, size in (("sync", NUM_ENVS), ("async", NUM_ENVS // 2)):
            for threads in sorted({1, len(os.sched_getaffinity(0))}):
                peer = stack.enter_context(envpool_connect_four(size, threads))
                contenders[f"EnvPool, {mode}, threads={threads}"] = peer
        report.compare("ConnectFour with masks", contenders)
    report.row(ours="envserver, dense", target=50)


def actor_loop(report: Report, server: Server) -> None:
    tape = random_actions(2, NUM_ENVS // 2)
    policies: dict[str, Policy] = {
        CONNECT_FOUR: legal_moves("mask"),
        "CartPole-v1": lambda batch: next(tape),
    }
    for env, policy in policies.items():
        with server.client.open(env, NUM_ENVS) as pool:
            contenders = {
                "a plain loop": functools.partial(by_hand, pool, policy),
                "Actors": functools.partial(by_actors, pool, policy),
                "Actors, with experience": functools.partial(
                    by_actors, pool, policy, on_experience=id
                ),
            }
            report.compare(f"`Actors` on `{env}`", contenders, rounds=11, seconds=0.1)
        report.row(ours="Actors", peers="a plain loop", target=0.9)


def sampling(report: Report) -> None:
    """Against the same draws in NumPy, which give no log-probabilities. The lowest is shown."""
    rng, rows = np.random.default_rng(0), []
    for size in (7, 527):
        masks = rng.random((NUM_ENVS, size)) < 0.5
        masks[:, 0] = True
        logits = rng.normal(size=masks.shape).astype(np.float32)

        def noise(masks: Any = masks) -> Any:
            return (masks + rng.random(masks.shape, np.float32)).argmax(axis=1)

        def cumulative(masks: Any = masks, logits: Any = logits) -> Any:
            sums = (masks * np.exp(logits - logits.max(axis=1, keepdims=True))).cumsum(axis=1)
            return (sums > sums[:, -1:] * rng.random((len(sums), 1), np.float32)).argmax(axis=1)

        for kind, given, theirs in (("uniform", None, noise), ("softmax", logits, cumulative)):
            ours = functools.partial(sample_legal, masks, given, rng=rng)
            contenders = {"envserver": timed(ours, NUM_ENVS), "NumPy": timed(theirs, NUM_ENVS)}
            case = f"`sample_legal`, {kind} among {size}"
            report.compare(case, contenders, seconds=0.05, unit="rows/s")
            rows.append(report.versus())
    report.publish(lowest(rows))


def main() -> None:
    report = Report("actors")
    with running_server() as server:
        connect_four(report, server)
        actor_loop(report, server)
    sampling(report)
    report.finish()


if __name__ == "__main__":
    main()
