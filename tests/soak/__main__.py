"""Trainers under random kills: `python -m tests.soak --seconds N`.

Warm up under kills -> rest and take a census -> more kills -> rest and compare -> SIGHUP.
It fails on a wrong result, a hang, an error that no kill explains, an unclosed env, or growth.
"""

import argparse
import ctypes
import math
import random
import signal
import sys
import time

import psutil

from tests.soak.census import steady_census
from tests.soak.kills import DECK, Killer
from tests.soak.roles import ROLES
from tests.soak.team import Fault, running_team

_PR_SET_CHILD_SUBREAPER = 36
_WARM_UP_SHARE = 0.2
_LEAST_KILLS_PER_SECOND = 200 / 900
_NEWS_SECONDS = 60
_MOST_OVERTIME_SECONDS = 180


def soak(seconds, pause, seed):
    rng = random.Random(seed)
    with running_team(ROLES, rng) as team:
        killer = Killer(team, rng)
        team.await_progress()
        censuses = []
        least_kills = max(len(DECK), seconds * _LEAST_KILLS_PER_SECOND)
        for share, kills in ((_WARM_UP_SHARE, 1), (1 - _WARM_UP_SHARE, least_kills)):
            _keep_killing(team, killer, seconds * share, kills, lambda: rng.uniform(0, 2 * pause))
            team.await_progress()
            with team.resting():
                _reap_orphans(team)
                censuses.append(steady_census(psutil.Process()))
                print(f"At rest: {censuses[-1]}", flush=True)
        if growth := censuses[1].growth_since(censuses[0]):
            raise Fault("\n".join(growth))
        if spared := set(DECK) - set(killer.tally):
            raise Fault(f"there was never a {spared.pop()} to kill")
        team.tally["replay locks repaired"] = team.client.status()["replays"][0]["repairs"]
        team.await_progress()
        team.hang_up()
    print(f"Passed. {_news(team, killer)}")


def _keep_killing(team, killer, seconds, least_kills, draw_pause):
    """On a slow machine it runs over its time, until it has made its kills."""
    now = told_at = time.monotonic()
    deadline = now + seconds
    while now < deadline or killer.tally.total() < least_kills:
        if now > deadline + _MOST_OVERTIME_SECONDS:
            raise Fault(f"too few kills to prove anything: {dict(killer.tally)}")
        team.watch(draw_pause())
        if not team.has_straggler():  # Another kill could cure a hang, and so hide it.
            killer.strike()
        if (now := time.monotonic()) > told_at + _NEWS_SECONDS:
            told_at = now
            print(_news(team, killer), flush=True)


def _reap_orphans(team):
    """As init would. A killed trainer's keepalive process ends, or else the census counts it."""
    started = {each.process.pid for each in (team.server, *team.members)}
    for child in psutil.Process().children():
        if child.pid not in started and child.status() == psutil.STATUS_ZOMBIE:
            child.wait()


def _news(team, killer):
    kills, seen = (
        ", ".join(f"{count:,} {name}" for name, count in tally.most_common())
        for tally in (killer.tally, team.tally)
    )
    return f"{killer.tally.total()} kills ({kills}); {seen}"


def _seconds(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("give a number of seconds above 0")
    return float(text)


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=_seconds, default=900, help="of kills (default: 900)")
    parser.add_argument("--pause", type=_seconds, default=1, help="mean between kills (default: 1)")
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    arguments = parser.parse_args()
    print(f"Soaking for {arguments.seconds:g} s with --seed {arguments.seed}", flush=True)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))  # Orphans stay countable.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    soak(arguments.seconds, arguments.pause, arguments.seed)


if __name__ == "__main__":
    main()
