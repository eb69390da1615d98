"""The Atari games through `make_vec`, against ale-py's vector env and EnvPool.

Every ratio is measured at its own size. The peers are slow to open, about a minute for 1,024 envs.
So both play Pong in both modes at 1, 8 and 64 envs, and the winner there plays the other games; the
winner at 64 also plays at 1,024. The peers open side by side, in processes of their own.

Episodes end and reset as they will. Two things favour the peers: in equal time we meet more resets,
and an asynchronous peer steps on for a moment after its turn.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import ale_py
import envpool
import gymnasium
import numpy as np
import psutil

import envserver
from benchmarks.harness import (
    OURS,
    Measure,
    Report,
    Row,
    counted,
    geometric_mean,
    lowest,
    random_actions,
    timed,
)
from envserver.envs import atari

CORES = len(os.sched_getaffinity(0))
ALL_GAMES = [name.removeprefix("ALE/").removesuffix("-v5") for name in atari.GAMES]
FIVE_GAMES = ["Pong", "Breakout", "SpaceInvaders", "MsPacman", "Seaquest"]
HARDEST = "Solaris"  # For our emulator, so it is played whatever the sample.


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
    as_the_others = {"repeat_action_probability": 0.25, "reward_clip": True}
    return envpool.make_gymnasium(
        name, num_envs=num_envs, batch_size=batch_size, num_threads=threads, **as_the_others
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

        by_id = opener is open_envpool and batch_size < num_envs
        step = step_ready_envs if by_id else lambda: envs.step(next(actions))
        step()  # An asynchronous reset returns after one batch. This waits for the other.
        yield timed(step, batch_size)


Mode = tuple[str, str]  # A peer, and "sync" or "async".
_held = contextlib.ExitStack()
_measures: list[Measure] = []


def _open_here(game: str, num_envs: int, mode: Mode) -> None:
    batch_size = num_envs // 2 if mode[1] == "async" else num_envs
    _measures.append(_held.enter_context(stepping(PEERS[mode[0]], game, num_envs, batch_size)))


def _measure_here(seconds: float) -> float:
    return _measures[0](seconds)


def _measure_in(home: ProcessPoolExecutor, seconds: float) -> float:
    return home.submit(_measure_here, seconds).result()


@contextlib.contextmanager
def opened_together(num_envs: int, peers: Sequence[tuple[str, Mode]]) -> Iterator[list[Measure]]:
    """A process for each game and mode."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ale_py", "envpool", "benchmarks.harness"])
    with contextlib.ExitStack() as stack:
        homes = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in peers]
        for opening in [
            home.submit(_open_here, game, num_envs, mode)
            for home, (game, mode) in zip(homes, peers, strict=True)
        ]:
            opening.result()
        yield [functools.partial(_measure_in, home) for home in homes]


@functools.cache
def best_mode(report: Report, num_envs: int) -> Mode:
    modes = [(peer, way) for peer in PEERS for way in ["sync", *["async"] * (num_envs > 1)]]
    with opened_together(num_envs, [("Pong", mode) for mode in modes]) as measures:
        contenders = dict(zip(map(", ".join, modes), measures, strict=True))
        section = f"The peers on Pong, {counted(num_envs)}"
        rates = report.compare(section, contenders, seconds=0.1 + num_envs / 200)
    return max(modes, key=lambda mode: rates[", ".join(mode)])


def play(report: Report, games: list[str], num_envs: int, seconds: float) -> list[Row]:
    """A row for each game, under its name."""
    mode, rows = best_mode(report, min(num_envs, 64)), []
    for start in range(0, len(games), CORES):
        group = games[start : start + CORES]
        with opened_together(num_envs, [(game, mode) for game in group]) as peers:
            for game, theirs in zip(group, peers, strict=True):
                with stepping(open_ours, game, num_envs, num_envs) as ours:
                    contenders = {OURS: ours, ", ".join(mode): theirs}
                    section = f"{game}, {counted(num_envs)}"
                    report.compare(section, contenders, rounds=3, seconds=seconds)
                rows.append(report.versus(game))
    return rows


def all_games(report: Report, games: list[str]) -> None:
    rows = play(report, games + [HARDEST] * (HARDEST not in games), 64, 0.3)
    of = f"{'all' if games == ALL_GAMES else f'{len(games)} of the'} {len(ALL_GAMES)} games"
    mean, worst = geometric_mean(f"64 envs, mean of {of}", rows[: len(games)]), lowest(rows)
    report.publish(mean, headline=f"Atari, {of}")
    report.publish(worst, case=f"64 envs, the lowest: {worst.case}", headline=worst.case)
    report.at_least(mean.case, mean.ratio, 4)
    report.at_least(f"64 envs, the lowest: {worst.case}", worst.ratio, 2.5)


def sizes(report: Report, large: int) -> None:
    for num_envs, count, seconds in ((1, 5, 0.15), (8, 5, 0.15), (1024, large, 1.5)):
        rows = play(report, FIVE_GAMES[:count], num_envs, seconds)
        report.publish(
            geometric_mean(f"{counted(num_envs)}, mean of {counted(count, 'game')}", rows)
        )
        for row in rows:
            report.at_least(f"{counted(num_envs)}, {row.case}", row.ratio, 2.5)


def resident_bytes() -> int:
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family)


def cost_of_opening(opener: Opener, num_envs: int) -> tuple[float, float]:
    """Seconds to open and reset; and the MiB held after some steps, servers included."""
    before, start = resident_bytes(), time.perf_counter()
    with contextlib.closing(opener("Pong", num_envs, num_envs)) as envs:
        envs.reset()
        seconds = time.perf_counter() - start
        for _ in range(20):
            envs.step(np.zeros(num_envs, np.int32))
        return seconds, (resident_bytes() - before) / 2**20


def opening(report: Report) -> None:
    costs: dict[str, list[tuple[float, float]]] = {}
    for _ in range(3):
        for name, opener in ({OURS: open_ours} | PEERS).items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                costs.setdefault(name, []).append(
                    fresh.submit(cost_of_opening, opener, 256).result()
                )
    claims = [("Opening and resetting 256 envs", "s"), ("Their memory", "MiB")]
    for place, (claim, unit) in enumerate(claims):
        for name, runs in costs.items():
            report.record(claim, name, *(run[place] for run in runs), unit=unit)
        report.row(target=2)


def main() -> None:
    """Only a run of every case replaces build/benchmarks/atari.json."""
    parser = argparse.ArgumentParser("python -m benchmarks.atari", description=__doc__)
    every_case = ["games", "sizes", "opening"]
    parser.add_argument("--cases", nargs="+", choices=every_case, default=[])
    parser.add_argument("--games", nargs="+", choices=ALL_GAMES, metavar="GAME", help="as in Pong")
    parser.add_argument("--sample", type=int, default=6, metavar="N", help="play every Nth game")
    parser.add_argument(
        "--large", type=int, default=2, choices=range(1, 6), help="how many games at 1,024 envs"
    )
    args = parser.parse_args()
    report, cases = Report("atari", *args.cases), args.cases or every_case
    if "games" in cases:
        all_games(report, args.games or ALL_GAMES[:: args.sample])
    if "sizes" in cases:
        sizes(report, args.large)
    if "opening" in cases:
        opening(report)
    report.finish()


if __name__ == "__main__":
    main()
