"""The Atari games through `make_vec`, against ale-py's vector env and EnvPool.

Every ratio is measured at its own size. At each size the first game meets both peers in both modes,
and the others meet the one that won there. Either peer takes a good tenth of a second to open each
env, so by default it runs every 13th game and leaves out 1,024 envs. `--sample 1 --sizes 1 8 1024`
runs everything, in over an hour.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import ale_py
import envpool
import gymnasium
import numpy as np
import psutil

import envserver
from benchmarks.harness import Measure, Report, random_actions, timed
from envserver.envs import atari

CORES = len(os.sched_getaffinity(0))
ALL_GAMES = [name.removeprefix("ALE/").removesuffix("-v5") for name in atari.GAMES]
FIVE_GAMES = ["Pong", "Breakout", "SpaceInvaders", "MsPacman", "Seaquest"]
OURS = "envserver"


def open_ours(game: str, num_envs: int, batch_size: int) -> Any:
    return envserver.make_vec(f"ALE/{game}-v5", num_envs)


def open_ale(game: str, num_envs: int, batch_size: int) -> Any:
    gymnasium.register_envs(ale_py)
    threads = min(CORES, num_envs)
    return gymnasium.make_vec(
        f"ALE/{game}-v5", num_envs, batch_size=batch_size, num_threads=threads
    )


def open_envpool(game: str, num_envs: int, batch_size: int) -> Any:
    name, threads = f"{game.replace('3D', '3d')}-v5", min(CORES, num_envs)
    return envpool.make_gymnasium(
        name, num_envs=num_envs, batch_size=batch_size, num_threads=threads
    )


Opener = Callable[[str, int, int], Any]
PEERS: dict[str, Opener] = {"ale-py": open_ale, "EnvPool": open_envpool}


@contextlib.contextmanager
def stepping(opener: Opener, game: str, num_envs: int, batch_size: int) -> Iterator[Measure]:
    """With a smaller batch, each call steps whichever envs are ready."""
    with contextlib.closing(opener(game, num_envs, batch_size)) as envs:
        actions = random_actions(envs.single_action_space.n, batch_size, np.int32)
        ids = envs.reset()[1]["env_id"]

        def step_ready_envs() -> None:
            nonlocal ids
            ids = envs.step(next(actions), ids)[-1]["env_id"]

        if opener is open_envpool and batch_size < num_envs:
            yield timed(step_ready_envs, batch_size)
        else:
            yield timed(lambda: envs.step(next(actions)), batch_size)


def speedups(report: Report, games: list[str], num_envs: int, seconds: float) -> dict[str, float]:
    """Episodes end and reset as they will. In equal time we meet more resets than the peers do."""
    batches = {"sync": num_envs} | ({"async": num_envs // 2} if num_envs > 1 else {})
    peers = {
        f"{peer}, {mode}": (opener, batch_size)
        for peer, opener in PEERS.items()
        for mode, batch_size in batches.items()
    }
    ratios = {}
    for game in games:
        with contextlib.ExitStack() as stack:
            contenders = {
                name: stack.enter_context(stepping(opener, game, num_envs, batch_size))
                for name, (opener, batch_size) in ({OURS: (open_ours, num_envs)} | peers).items()
            }
            section = f"{game}, {num_envs:,} envs"
            rates = report.compare(section, contenders, rounds=3, seconds=seconds)
        best = max(peers, key=rates.__getitem__)
        peers, ratios[game] = {best: peers[best]}, rates[OURS] / rates[best]
    return ratios


def all_games(report: Report, games: list[str]) -> None:
    ratios = speedups(report, games, 64, 1)
    slowest = min(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    report.at_least(f"64 envs, geometric mean of {len(games)} games", mean, 4)
    report.at_least(f"64 envs, the slowest of them: {slowest}", ratios[slowest], 2.5)


def sizes(report: Report, games: list[str], counts: list[int]) -> None:
    for num_envs in counts:
        for game, ratio in speedups(report, games, num_envs, 0.3 if num_envs < 64 else 3).items():
            report.at_least(f"{num_envs:,} envs, {game}", ratio, 2.5)


def resident_bytes() -> int:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family)


def cost_of_opening(opener: Opener, num_envs: int) -> tuple[float, float]:
    """Seconds to open and reset; and the KiB for each env after some steps, servers included."""
    before, start = resident_bytes(), time.perf_counter()
    with contextlib.closing(opener("Pong", num_envs, num_envs)) as envs:
        envs.reset()
        seconds = time.perf_counter() - start
        for _ in range(20):
            envs.step(np.zeros(num_envs, np.int32))
        return seconds, (resident_bytes() - before) / num_envs / 1024


def opening(report: Report) -> None:
    costs, context = {}, multiprocessing.get_context("spawn")
    for name, opener in ({OURS: open_ours} | PEERS).items():
        with ProcessPoolExecutor(1, context) as fresh:
            costs[name] = fresh.submit(cost_of_opening, opener, 256).result()
    claims = [("opening and resetting 256 envs", "s"), ("memory for each env", "KiB")]
    for place, (claim, unit) in enumerate(claims):
        figures = {
            name: report.record(claim, name, costs[name][place], unit=unit) for name in costs
        }
        report.under(f"{claim} / best peer", figures.pop(OURS) / min(figures.values()), 0.5)


def main() -> None:
    """Only a run with no arguments replaces build/benchmarks/atari.json."""
    parser = argparse.ArgumentParser("python -m benchmarks.atari", description=__doc__)
    every_case = ["games", "sizes", "opening"]
    parser.add_argument("--cases", nargs="+", choices=every_case, default=every_case)
    parser.add_argument("--games", nargs="+", choices=ALL_GAMES, metavar="GAME", help="as in Pong")
    parser.add_argument("--sample", type=int, default=13, metavar="N", help="every Nth game")
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 8], metavar="ENVS")
    args = parser.parse_args()
    report = Report("atari" if args == parser.parse_args([]) else "atari-part")
    if "games" in args.cases:
        all_games(report, args.games or ALL_GAMES[:: args.sample])
    if "sizes" in args.cases:
        sizes(report, args.games or FIVE_GAMES, args.sizes)
    if "opening" in args.cases:
        opening(report)
    report.finish()


if __name__ == "__main__":
    main()
