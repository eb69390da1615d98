"""The Atari games through `make_vec`, against ale-py's vector env and EnvPool.

Either peer takes a good tenth of a second to open each env, so opening them at every size would
take hours. By default, the peers' rate with many envs is therefore estimated: it is ale-py's rate
on that game with a few envs, times what the better peer gains over that on Pong with 64 (and
never less). `--full-peers` opens both peers, in both modes, at the true size every time.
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
from benchmarks.harness import Measure, Report, interleave, random_actions, timed
from envserver.envs import atari

CORES = len(os.sched_getaffinity(0))
FEW = 2 * CORES
ALL_GAMES = [name.removeprefix("ALE/").removesuffix("-v5") for name in atari.GAMES]
FIVE_GAMES = ["Pong", "Breakout", "SpaceInvaders", "MsPacman", "Seaquest"]
OURS, STAND_IN = "envserver", f"ale-py, async, {FEW} envs"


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


def peer_modes(game: str, num_envs: int, modes: int = 2) -> dict[str, Any]:
    batches = [("sync", num_envs), ("async", num_envs // 2)][: min(modes, num_envs)]
    return {
        f"{peer}, {mode}": stepping(opener, game, num_envs, batch_size)
        for peer, opener in PEERS.items()
        for mode, batch_size in batches
    }


def rates_of(contenders: dict[str, Any], seconds: float) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        measures = {name: stack.enter_context(each) for name, each in contenders.items()}
        samples = interleave(measures, rounds=3, seconds=seconds)
    return {name: statistics.median(row) for name, row in samples.items()}


def stand_in(game: str) -> dict[str, Any]:
    return {STAND_IN: stepping(open_ale, game, FEW, FEW // 2)}


def peers_gain(report: Report) -> float:
    """How much faster than the stand-in the better peer is with 64 envs."""
    rates = rates_of(stand_in("Pong") | peer_modes("Pong", 64, modes=1), 0.5)
    for name, rate in rates.items():
        report.record("The peers on Pong, 64 envs", name, rate, unit="steps/s")
    return max(rates.values()) / rates[STAND_IN]


def speedup(report: Report, game: str, num_envs: int, gain: float | None) -> float:
    """With no `gain`, the peers are opened at this size."""
    peers = stand_in(game) if gain else peer_modes(game, num_envs)
    ours = {OURS: stepping(open_ours, game, num_envs, num_envs)}
    rates = rates_of(ours | peers, 0.12 if num_envs < 1024 else 0.4)
    for name, rate in rates.items():
        report.record(f"{num_envs:,} envs", f"{game}: {name}", rate, unit="steps/s")
    return rates.pop(OURS) / (max(rates.values()) * (gain or 1))


def all_games(report: Report, games: list[str], gain: float | None) -> None:
    ratios = {game: speedup(report, game, 64, gain) for game in games}
    slowest = min(ratios, key=ratios.__getitem__)
    mean = statistics.geometric_mean(ratios.values())
    report.at_least(f"64 envs, geometric mean of {len(games)} games", mean, 4)
    report.at_least(f"64 envs, the slowest game: {slowest}", ratios[slowest], 2.5)


def sizes(report: Report, games: list[str], gain: float | None) -> None:
    for num_envs in (1, 8, 1024):
        for game in games:
            ratio = speedup(report, game, num_envs, gain if num_envs > 8 else None)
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
        for _ in range(5):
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
    """Only a run of everything replaces build/benchmarks/atari.json."""
    parser = argparse.ArgumentParser("python -m benchmarks.atari", description=__doc__)
    every_case = ["games", "sizes", "opening"]
    parser.add_argument("--cases", nargs="+", choices=every_case, default=every_case)
    parser.add_argument("--games", nargs="+", choices=ALL_GAMES, metavar="GAME", help="as in Pong")
    parser.add_argument("--full-peers", action="store_true")
    args = parser.parse_args()
    report = Report("atari" if args.cases == every_case and not args.games else "atari-part")
    gain = None if args.full_peers or args.cases == ["opening"] else peers_gain(report)
    if "games" in args.cases:
        all_games(report, args.games or ALL_GAMES, gain)
    if "sizes" in args.cases:
        sizes(report, args.games or FIVE_GAMES, gain)
    if "opening" in args.cases:
        opening(report)
    report.finish()


if __name__ == "__main__":
    main()
