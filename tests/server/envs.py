"""Envs that are slow to close, loud or greedy. Their servers serve them by their class names."""

import ctypes
import mmap
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

ROOT = Path(__file__).parents[2]


def served(*names):
    return [f"--env={name}=tests.server.envs:{name}" for name in names]


class Plain(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.name = seed
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = self.act(int(action)) or 0.0
        return np.zeros(1, np.float32), reward, False, False, {}

    def act(self, action):
        pass


class SlowToClose(Plain):
    """Its close takes `seconds`, then makes a file in $CLOSED that is named after its seed."""

    FINE, SLOW, FAIL, TAKE_SIGTERM = range(4)
    name = None

    def __init__(self, seconds=0.0, crash=False):
        self.seconds, self.crash = seconds, crash

    def act(self, action):
        if action == self.SLOW:
            time.sleep(1.5)
        elif action == self.FAIL:
            return float("nan")
        elif action == self.TAKE_SIGTERM:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def close(self):
        if self.name:
            if self.crash:
                os.kill(os.getpid(), signal.SIGSEGV)
            time.sleep(self.seconds)
            Path(os.environ["CLOSED"], str(self.name)).touch()


class Loud(Plain):
    QUIET, HELLO, FLOOD, GARBAGE = range(4)

    def act(self, action):
        if action == self.HELLO:
            print("out \x1b[2J\nforged line")
            print("err\r", file=sys.stderr)
            ctypes.CDLL(None).puts(b"from C \xff")
        elif action == self.FLOOD:
            os.write(1, (b"x" * 99 + b"\n") * 100_000)
        elif action == self.GARBAGE:
            frame = sys._getframe()
            while not hasattr(frame.f_locals.get("self"), "_dealer"):
                frame = frame.f_back
            frame.f_locals["self"]._dealer.send_multipart([b"", b"\xc1"])


class Greedy(Plain):
    """It takes `mebibytes` as it is made, and 32 more at each step with action 1."""

    def __init__(self, mebibytes=0):
        self.kept = [b"x" * (mebibytes << 20)]

    def act(self, action):
        if action == 1:
            self.kept.append(b"x" * (32 << 20))
            time.sleep(0.1)
        elif action == 3:
            self.kept.append(mmap.mmap(-1, 32 << 20, mmap.MAP_SHARED | mmap.MAP_POPULATE))
        elif action == 2 and not os.fork():
            self.kept.append(b"x" * (64 << 20))
            time.sleep(60)
            os._exit(0)


class Parent(Plain):
    def act(self, action):
        script = "trap '' TERM HUP; sleep 60 & echo $!; wait"
        self.shell = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE)
        self.pids = [self.shell.pid, int(self.shell.stdout.readline())]
        # As a simulator's launcher: a session and an environment of its own, and then no parent.
        launcher = ["/bin/sh", "-c", "/bin/sleep 60 >/dev/null & echo $!"]
        self.pids.append(int(subprocess.check_output(launcher, start_new_session=True, env={})))
