"""Remote pools on loopback, beside the network alone: `python -m benchmarks.remote [CASE...]`.

The pool runs under its defaults, double-buffered. The echo moves the same bytes each way, with the
same encryption and two requests in flight, and does nothing else: no envs, no checks, no copies.
A pool compresses pictures, and sends a column that is the same for every env as one row. So there
are two echoes: of the arrays that the trainer gets, and of the bytes that cross the wire.
Trainer, gateway, worker and both ends' network threads share this machine's cores.
"""

import contextlib
import statistics

import ale_py
import gymnasium

import envserver
from benchmarks import peers
from benchmarks.echo import echo
from benchmarks.harness import Report, chosen_cases
from benchmarks.serving import remote_client
from benchmarks.timing import random_actions
from benchmarks.trainer import random_loop
from envserver.shm.results import Packer, frame_bytes

OURS, ECHO, WIRE_ECHO = "envserver", "echo of its arrays", "echo of its wire bytes"
PONG = "ALE/Pong-v5"
CASES = {"cartpole": (peers.CARTPOLE, 8192), "catch": ("Catch-v0", 256)}


def bytes_per_buffer(pool: envserver.Pool) -> tuple[int, int, int]:
    """One step of one buffer, on average: the actions, the results, and those as they travel."""
    link, buffers = pool._dispatcher.transport, len(pool.buffer_slices)
    layout, packer = link.layout, Packer(link.memory, link.layout, 0, network=True)
    actions = random_actions(int(pool.action_space.n), pool.num_envs)  # type: ignore[attr-defined]
    pool.reset(seed=0)
    whole, packed = [], []
    for _ in range(200):
        pool.step(next(actions))
        ended = link.queue.ended_counts(0)
        whole.append(frame_bytes(layout, pool.num_envs // buffers, sum(ended)))
        packed.append(len(packer.pack(ended)[1]))
    sent = pool.num_envs // buffers * layout.columns["action"].row_bytes
    return sent, round(statistics.mean(whole)), round(statistics.mean(packed))


def compare(report: Report, env: str, num_envs: int, encrypted: bool) -> None:
    name = f"{env}, {num_envs:,} envs, {'encrypted' if encrypted else 'plaintext'}"
    with remote_client(encrypted) as client, contextlib.ExitStack() as stack:
        pool = client.open(env, num_envs)
        sent, whole, received = bytes_per_buffer(pool)
        contenders = {
            OURS: random_loop(pool).rate,
            ECHO: stack.enter_context(echo(sent, whole, num_envs // 2, encrypted)),
            WIRE_ECHO: stack.enter_context(echo(sent, received, num_envs // 2, encrypted)),
        }
        with_envpool = encrypted and env == peers.CARTPOLE
        for size in (num_envs, num_envs // 8) if with_envpool else ():
            modes = stack.enter_context(peers.envpool_modes(size))
            contenders |= {f"{mode}, {size:,} envs": each for mode, each in modes.items()}
        report.compare(name, contenders, rounds=7)
        report.record(name, "on the wire", 2 * (sent + received) / num_envs, unit="bytes/step")
    for peer in (ECHO, WIRE_ECHO) if encrypted else ():
        report.row(peers=peer, target=0.7)
    if with_envpool:
        report.row(peers="EnvPool", target=10)


def pong(report: Report) -> None:
    """Encrypted, against ale-py's vector env in the trainer's own process."""
    gymnasium.register_envs(ale_py)
    with remote_client(encrypted=True) as client, contextlib.ExitStack() as stack:
        pool = client.open(PONG, 64)
        sent, _, received = bytes_per_buffer(pool)
        theirs = stack.enter_context(peers.vector_env(gymnasium.make_vec(PONG, 64)))
        name = "Pong, 64 envs, encrypted"
        report.compare(name, {OURS: random_loop(pool).rate, "ale-py": theirs}, seconds=1)
        size = report.record(name, "on the wire", 2 * (sent + received) / 64, unit="bytes/step")
    report.under(f"{name}, on the wire", size, 1000, " bytes a step")
    report.row(target=2.5)


def main() -> None:
    cases = [*CASES, "plaintext", "pong"]
    named = chosen_cases("remote", cases)
    report, chosen = Report("remote", *named), named or cases
    if "pong" in chosen:
        pong(report)
    for case in (each for each in chosen if each != "pong"):
        for env, num_envs in CASES.values() if case == "plaintext" else [CASES[case]]:
            compare(report, env, num_envs, encrypted=case != "plaintext")
    report.finish()


if __name__ == "__main__":
    main()
