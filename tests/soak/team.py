"""Trainer processes, and the watch over them: for wrong results, hangs and unexplained errors."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import envserver
from tests.remote_support import listening_server
from tests.soak.blame import Excuses
from tests.soak.roles import CAPACITY, GAMMA, N_STEP, REPLAY, ROLES, SERVED

ROOT = Path(__file__).parents[2]
GRACE_SECONDS = 6
HANG_SECONDS = 60
_STRAGGLE_SECONDS = 3


class Fault(AssertionError):
    pass


class Member:
    """One trainer process."""

    def __init__(self, name, seed, lease, server):
        self.name, self.role, self.excuses = name, ROLES[name], Excuses()
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tests.soak.trainer",
                name,
                str(seed),
                str(lease),
                server.address,
                server.tcp,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=ROOT,
            env=os.environ | {"ENVSERVER_KEY": server.key, "OPENBLAS_NUM_THREADS": "1"},
        )
        self.label = f"{name} {self.process.pid}"
        self.heard_at = time.monotonic()
        self.worked_at = 0.0  # When its latest stretch of checked results began.
        self.resting = False
        self._unread = b""

    def fileno(self):
        return self.process.stdout.fileno()

    def read(self):
        if not (chunk := os.read(self.fileno(), 1 << 16)):
            raise Fault(f"{self.label} exited with {self.process.wait()}; see standard error")
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        return map(json.loads, lines)

    def kill(self):
        with self.process:
            self.process.kill()


class Team:
    """`tally` counts what the trainers checked and met with."""

    def __init__(self, server, client, rng, lease, unclosed):
        self.killed = set()  # The pids that got SIGKILL, and so could close no env.
        self._unclosed = Path(unclosed)
        self.server, self.client = server, client
        self.members, self.tally = [], Counter()
        self._rng, self._lease = rng, lease

    def hire(self, name):
        self.members.append(Member(name, self._rng.getrandbits(32), self._lease, self.server))

    def replace(self, member):
        self.watch(0)
        self.members.remove(member)
        member.kill()
        self.hire(member.name)

    def watch(self, seconds):
        """Raises Fault."""
        deadline = time.monotonic() + seconds
        while True:
            left = max(deadline - time.monotonic(), 0)
            for member in select.select(self.members, [], [], left)[0]:
                for event in member.read():
                    self._hear(member, event)
            self._check_pulses()
            if not left:
                return

    def watch_until(self, condition, what):
        deadline = time.monotonic() + 2 * HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise Fault(f"waited {2 * HANG_SECONDS} s for {what}")
            self.watch(0.1)

    def has_straggler(self):
        return min(x.heard_at for x in self.members) < time.monotonic() - _STRAGGLE_SECONDS

    def await_progress(self):
        """Until every trainer has checked results that it asked for after this call began."""
        now = time.monotonic()
        self.watch_until(lambda: all(x.worked_at > now for x in self.members), "progress")

    @contextlib.contextmanager
    def resting(self):
        """The trainers close their clients, but for a spared one, which only pauses."""
        for member in self.members:
            member.process.stdin.write(b".")
        self.watch_until(lambda: all(x.resting for x in self.members), "the trainers to rest")
        kept = {member.label for member in self.members if member.role.spared}
        self.watch_until(
            lambda: {pool["label"] for pool in self.client.status()["pools"]} == kept,
            "the server to free the pools",
        )
        self.require_closed_envs()
        yield
        for member in self.members:
            member.resting, member.heard_at = False, time.monotonic()
            member.process.stdin.write(b".")

    def require_closed_envs(self):
        """Call it when no Python pool is open."""
        if pids := {int(x.name.split("-")[0]) for x in self._unclosed.iterdir()} - self.killed:
            raise Fault(f"the workers {sorted(pids)} ended with envs that had not closed")

    def hang_up(self):
        """Stop the server under its trainers, as a closing terminal would."""
        self.server.process.send_signal(signal.SIGHUP)
        if code := self.server.process.wait(HANG_SECONDS):
            raise Fault(f"after SIGHUP the server exited with {code}")
        self.require_closed_envs()
        with envserver.connect(state_dir=self.server.directory) as client:
            if not len(client.replay(REPLAY)):
                raise Fault("SIGHUP lost the replay")

    def _hear(self, member, event):
        if event["kind"] == "progress":
            member.heard_at, member.worked_at = time.monotonic(), event["began"]
            self.tally.update(batches=event["batches"], samples=event["samples"])
        elif event["kind"] == "resting":
            member.resting = True
        elif member.excuses.covers(event):
            self.tally[event.get("name", "restarted")] += 1
        else:
            raise Fault(f"no kill explains what {member.label} met with: {event}")

    def _check_pulses(self):
        if self.server.process.poll() is not None:
            raise Fault("the server exited")
        for member in self.members:
            if not member.resting and time.monotonic() > member.heard_at + HANG_SECONDS:
                member.process.send_signal(signal.SIGUSR1)
                time.sleep(1)
                raise Fault(f"{member.label} hangs; its stack is on standard error")


@contextlib.contextmanager
def running_team(names, rng, lease=20):
    """A server with the shared replay, and a trainer for each of these names of roles."""
    flags = *(f"--env={name}={x}" for name, x in SERVED.items()), f"--grace={GRACE_SECONDS}"
    with (
        tempfile.TemporaryDirectory(prefix="es-") as unclosed,
        listening_server(
            *flags, prefix=("env", "--default-signal=HUP", "-C", ROOT, f"UNCLOSED={unclosed}")
        ) as server,
        envserver.connect(server.address, timeout=HANG_SECONDS) as client,
    ):
        client.create_replay(REPLAY, CAPACITY, N_STEP, GAMMA)
        team = Team(server, client, rng, lease, unclosed)
        try:
            for name in names:
                team.hire(name)
            yield team
        except AssertionError as fault:
            fault.add_note("The server's log ends:\n" + "\n".join(server.log().splitlines()[-30:]))
            raise
        finally:
            for member in team.members:
                member.kill()
