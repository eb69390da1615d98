"""Remote pools on loopback, beside the network alone: `python -m benchmarks.remote [CASE...]`.

A pool runs under its defaults, double-buffered. An echo has the same encryption and as many
requests in flight, and does nothing else: no envs, no headers, no checks, no copies. Its request
is as long as the actions, a byte for each env. Its reply has one of two lengths:

- the arrays that the trainer gets, with the ended episodes, which a plain transport would send;
- the wire's bytes, once pictures are cut to their changes and compressed, and a column that is the
  same for every env to one row. This echo builds no arrays, so it is a ceiling.

In the case `step`, each step waits for the one before it, so the round trip sets the pace. A small
pool can beat the echo there: its worker polls, while all of the echo's threads sleep.
Trainer, gateway, worker and both ends' network threads share this machine's cores.
"""

import contextlib
import statistics

import ale_py
import gymnasium

import envserver
from benchmarks import peers
from benchmarks.echo import echo
from benchmarks.harness import OURS, Report, chosen_cases
from benchmarks.serving import remote_client, remote_server
from benchmarks.timing import random_actions, timed
from benchmarks.trainer import random_loop
from envserver.shm.results import frame_bytes, packer

ECHO, WIRE_ECHO = "echo of its arrays", "echo of its wire bytes"
MAKE_VEC = "make_vec"
PONG = "ALE/Pong-v5"
CASES = {"cartpole": (peers.CARTPOLE, 8192), "catch": ("Catch-v0", 256)}


def bytes_per_buffer(pool: envserver.Pool) -> tuple[int, int, int]:
    """One step of one buffer, on average: the actions, the results, and those as they travel."""
    mirror, buffers = pool._dispatcher.transport, len(pool.buffer_slices)
    layout, pack = mirror.layout, packer(mirror.memory, mirror.layout, network=True).pack
    actions = random_actions(int(pool.action_space.n), pool.num_envs)  # type: ignore[attr-defined]
    pool.reset(seed=0)
    whole, packed = [], []
    for _ in range(200):
        pool.step(next(actions))
        [(ended, *_)], [frame] = pack([0])
        whole.append(frame_bytes(layout, pool.num_envs // buffers, ended))
        packed.append(len(frame))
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


def one_at_a_time(report: Report) -> None:
    """`Pool.step` and `make_vec`, encrypted, against an echo with one request in flight."""
    with remote_server(encrypted=True) as (address, key), envserver.connect(address, key) as client:
        for num_envs in (1, 16, 8192):
            with contextlib.ExitStack() as stack:
                pool = stack.enter_context(client.open(peers.CARTPOLE, num_envs))
                sent, _, received = (len(pool.buffer_slices) * x for x in bytes_per_buffer(pool))
                actions = random_actions(2, num_envs)
                vector = envserver.make_vec(peers.CARTPOLE, num_envs, address=address, key=key)
                contenders = {
                    OURS: timed(lambda p=pool, a=actions: p.step(next(a)), num_envs),
                    MAKE_VEC: stack.enter_context(peers.vector_env(vector)),
                    WIRE_ECHO: stack.enter_context(echo(sent, received, num_envs, True, 1)),
                }
                name = f"{peers.CARTPOLE}, {num_envs:,} env{'s' * (num_envs > 1)}, encrypted"
                report.compare(f"{name}, step()", contenders, seconds=0.1)
            if num_envs == 16:
                report.row(peers=WIRE_ECHO)
            elif num_envs == 8192:
                report.row(f"{name}, make_vec", ours=MAKE_VEC, peers=WIRE_ECHO)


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
    cases = [*CASES, "plaintext", "pong", "step"]
    named = chosen_cases("remote", cases)
    report, chosen = Report("remote", *named), named or cases
    if "pong" in chosen:
        pong(report)
    if "step" in chosen:
        one_at_a_time(report)
    for case in (each for each in chosen if each not in ("pong", "step")):
        for env, num_envs in CASES.values() if case == "plaintext" else [CASES[case]]:
            compare(report, env, num_envs, encrypted=case != "plaintext")
    report.finish()


if __name__ == "__main__":
    main()
