"""SIGKILL or SIGHUP for a random process of a server or trainer, and who may suffer from it."""

import contextlib
import re
import signal
import time
from collections import Counter

import psutil

DECK = ["worker"] * 4 + ["trainer"] * 2 + ["gateway", "replay", "hangup"]


class Killer:
    """It deals from a shuffled deck, so that even a short run has every kind of kill."""

    def __init__(self, team, rng):
        self.tally = Counter()
        self._team, self._rng = team, rng
        self._server = psutil.Process(team.server.process.pid)
        self._deck = []

    def strike(self):
        """A kind that has no victim at the moment waits for a later turn."""
        self._deck = self._deck or self._rng.sample(DECK, len(DECK))
        kind = self._deck.pop()
        if getattr(self, f"_kill_{kind}")():
            self.tally[kind] += 1
        else:
            self._deck.insert(0, kind)

    def _kill_hangup(self):
        """A worker closes its envs and stops. A replay's process takes no notice."""
        [replay] = self._team.client.status()["replays"]
        self._kill(replay["pid"], signal.SIGHUP)
        return self._kill_worker(signal.SIGHUP)

    def _kill_worker(self, how=signal.SIGKILL):
        owners = {x.label: x for x in self._team.members if not x.role.spared}
        workers = [
            (owners[pool["label"]], worker)
            for pool in self._team.client.status()["pools"]
            for worker in pool["workers"]
            if pool["label"] in owners and worker["alive"]
        ]
        if not workers:
            return False
        owner, worker = self._rng.choice(workers)
        if at := self._kill(worker["pid"], how):
            runs = re.findall(r"(\d+)(?:-(\d+))?", worker["envs"])
            envs = sum(int(last or first) - int(first) + 1 for first, last in runs)
            owner.excuses.worker_killed(at, worker["pid"], envs)
        return at

    def _kill_trainer(self):
        self._team.replace(self._rng.choice([x for x in self._team.members if not x.role.spared]))
        return True

    def _kill_gateway(self):
        if at := self._kill(self._team.server.gateway_pid):
            for member in self._team.members:
                if "tcp" in member.role.transport:
                    member.excuses.gateway_killed(at)
        return at

    def _kill_replay(self):
        [replay] = self._team.client.status()["replays"]
        if at := self._kill(replay["pid"]):
            for member in self._team.members:
                if member.role.learns:
                    member.excuses.replay_killed(at)
        return at

    def _kill(self, pid, how=signal.SIGKILL):
        """Only a living child of the soak's server. Returns the time, or None."""
        for child in self._server.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.pid == pid and child.status() != psutil.STATUS_ZOMBIE:
                    at = time.monotonic()
                    child.send_signal(how)
                    if how == signal.SIGKILL:
                        self._team.killed.add(pid)
                    return at
        return None
